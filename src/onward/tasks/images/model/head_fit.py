"""Starting a new head from ridge regression on the backbone's features.

One linear solve does what dozens of epochs would. Its leave-one-out predictions are nearly free
and choose the penalty, the weight of the taps and the confidence, from the training set alone.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from onward.engine.console import track
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.feature_cache import CHUNK, FeatureCache, as_input
from onward.tasks.images.model.network import Network

log = logging.getLogger(__name__)
PENALTIES = (0.03, 0.15, 0.75, 3.0)
TAP_SHARES = (0.2, 0.8)
TEMPERATURES = [2 ** (step / 4) for step in range(4, 33)]
JUDGED = 1024  # how many pictures' leave-one-out predictions are scored
MOST_PICTURES = 4096  # the limit when each picture needs a forward pass


@dataclass
class HeadFit:
    weight: Tensor
    bias: Tensor
    loss: float
    accuracy: float
    """Both by leave-one-out."""


def fit_head(
    batches: Iterable[Tensor], labels: Tensor, log_prior: Tensor, widths: list[int]
) -> HeadFit:
    """Fit to `batches` of features, in the order of `labels`, in memory that does not grow.

    Every class counts alike in the fit; `log_prior` then says how likely each is beforehand.
    `widths` are those of the taps and, last, of the backbone's own output.
    """
    problem = _Ridge(batches, labels, len(log_prior), sum(widths))
    tapped, own = sum(widths[:-1]), widths[-1]
    fits = []
    for penalty, share in product(PENALTIES, TAP_SHARES if tapped else (0.0,)):
        spread = [tapped / share] * tapped if tapped else []
        spread += [own / (1 - share)] * own
        fits.append(problem.solve(penalty * torch.tensor(spread), log_prior))
    return min(fits, key=lambda fit: fit.loss)


class _Ridge:
    """The weighted sums from which any penalty's solution follows."""

    def __init__(self, batches: Iterable[Tensor], labels: Tensor, classes: int, width: int) -> None:
        counts = labels.bincount(minlength=classes).double()
        weights = (len(labels) / (counts > 0).sum() / counts)[labels]
        judged = torch.zeros(len(labels), dtype=torch.bool)
        judged[labels.argsort(stable=True)[:: -(-len(labels) // JUDGED)]] = True
        gram = torch.zeros(width, width, dtype=torch.float64)
        sums = torch.zeros(classes, width, dtype=torch.float64)
        kept, done = [], 0
        for batch in batches:
            rows, here = batch.cpu().double(), slice(done, done + len(batch))
            gram.addmm_(rows.T, rows * weights[here, None])
            sums.index_add_(0, labels[here], rows * weights[here, None])
            kept.append(rows[judged[here]])
            done += len(batch)
        self.count, self.mean = done, sums.sum(0) / done
        self.target_mean = (counts > 0).double() / (counts > 0).sum()
        gram -= done * self.mean.outer(self.mean)
        deviation = (gram.diagonal() / done).clamp(min=0).sqrt()
        self.scale = deviation + 0.1 * deviation.mean() + 1e-6  # rare features stay small
        self.gram = (gram / self.scale.outer(self.scale)).float()
        self.moments = ((sums - done * self.target_mean.outer(self.mean)) / self.scale).T.float()
        self.rows = ((torch.cat(kept) - self.mean) / self.scale).float()
        self.labels, self.weights = labels[judged], weights[judged].float()

    def solve(self, penalties: Tensor, log_prior: Tensor) -> HeadFit:
        # The floor keeps the system solvable in single precision however many pictures there are.
        factor = torch.linalg.cholesky(self.gram + penalties.clamp(min=1e-3 * self.count).diag())
        solution = torch.cholesky_solve(self.moments, factor)
        whitened = torch.linalg.solve_triangular(factor, self.rows.T, upper=False)
        leverage = self.weights * (whitened.square().sum(0) + 1 / self.count)
        leverage = leverage.clamp(max=0.999)[:, None]
        targets = one_hot(self.labels, len(log_prior)) - self.target_mean.float()
        left_out = (self.rows @ solution - leverage * targets) / (1 - leverage)
        # A little smoothing bounds the confidence where no prediction is wrong.
        loss, temperature = min(
            (cross_entropy(left_out * t + log_prior, self.labels, label_smoothing=0.002).item(), t)
            for t in TEMPERATURES
        )
        right = (left_out * temperature + log_prior).argmax(1) == self.labels
        weight = temperature * solution.T.double() / self.scale
        bias = log_prior - weight @ self.mean
        return HeadFit(weight.float(), bias.float(), loss, right.float().mean().item())


class HeadStart(Callback):
    """Fits the head first, which saves epochs and spares the backbone large early gradients."""

    def __init__(self, data: ImageData, cache: FeatureCache | None) -> None:
        self.data, self.cache = data, cache

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """This hook comes before the model is wrapped, sharded or averaged."""
        if stage != "fit":
            return
        network: Network = pl_module.network.to(trainer.strategy.root_device)
        if self.cache:
            self.cache.fill(network, trainer.global_rank)
        labels = torch.tensor(self.data.picture_sets["train"].labels)
        free = self.cache is not None and self.cache.prefix.block is None
        chosen = torch.arange(len(labels)) if free else _evenly(labels, MOST_PICTURES)
        prior = self._log_prior(pl_module.class_weights)
        fit = fit_head(self._features(network, chosen), labels[chosen], prior, network.widths)
        network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        accuracy = f"leave-one-out accuracy {fit.accuracy:.3f}"
        log.info("Fitted the head to %d pictures: %s.", len(chosen), accuracy)

    def _features(self, network: Network, chosen: Tensor) -> Iterator[Tensor]:
        for indices in track(chosen.split(4 * CHUNK), "Fitting the head"):
            if self.cache:
                rows = self.cache.rows["train"][0]
                inputs = torch.stack([rows[i] for i in indices.tolist()])
            else:
                pictures = self.data.picture_sets["train"]
                inputs = as_input(self.data, [pictures.plain(i) for i in indices.tolist()], network)
            with network.evaluating():
                parts = inputs.to(network.head.weight.device).split(CHUNK)
                features = torch.cat([network.features(part) for part in parts])
            yield features

    def _log_prior(self, class_weights: Tensor | None) -> Tensor:
        """How much of the training loss each class will have."""
        shares = torch.tensor(self.data.class_counts, dtype=torch.float32)
        if self.data.balanced:
            shares = shares.clamp(max=1)
        if class_weights is not None:
            shares = shares * class_weights.cpu()
        return (shares / shares.sum()).clamp(min=1e-8).log()


def _evenly(labels: Tensor, most: int) -> Tensor:
    """Indices of about `most` pictures, with as many of each class as it has or as its share."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    by_class = labels.argsort(stable=True).split(labels.bincount().tolist())
    each = max(most // len(by_class), 4)
    return torch.cat([indices[:: max(len(indices) // each, 1)][:each] for indices in by_class])
