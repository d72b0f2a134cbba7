"""Starting a new head from ridge regression on the backbone's features.

One linear solve does what dozens of epochs would. Its leave-one-out predictions are nearly free
and choose the penalty, the weight of the taps and the confidence, from the training set alone.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import one_hot

from onward.engine.console import track
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.calibration import Calibration, as_classes, as_labels, as_values
from onward.tasks.images.model.feature_cache import CHUNK, FeatureCache, as_input
from onward.tasks.images.model.network import Network

log = logging.getLogger(__name__)
PENALTIES = (0.03, 0.15, 0.75, 3.0)
DENSE_PENALTIES = (*PENALTIES, 12.0)  # such targets are often noisier
TAP_SHARES = (0.2, 0.8)
JUDGED = 1024  # how many pictures' leave-one-out predictions are scored
MOST_PICTURES = 4096  # the limit when each picture needs a forward pass


@dataclass
class HeadFit:
    weight: Tensor
    bias: Tensor
    loss: float
    accuracy: float
    """Both by leave-one-out. Without one class a picture, `accuracy` is mAP or R²."""


Calibrate = Callable[[Tensor, Tensor], Calibration]
"""From leave-one-out predictions, which are centred, and their targets."""


def fit_head(
    batches: Iterable[Tensor], labels: Tensor, log_prior: Tensor, widths: list[int]
) -> HeadFit:
    """Fit to `batches` of features, in the order of `labels`, in memory that does not grow.

    Every class counts alike in the fit; `log_prior` then says how likely each is beforehand.
    `widths` are those of the taps and, last, of the backbone's own output.
    """
    problem = _Ridge(batches, labels, len(log_prior), sum(widths))
    return problem.best(PENALTIES, widths, partial(as_classes, log_prior=log_prior))


def fit_dense_head(
    batches: Iterable[Tensor], targets: Tensor, widths: list[int], calibrate: Calibrate
) -> HeadFit:
    """`fit_head` for `targets` that have a number for each output."""
    problem = _Ridge(batches, targets, targets.shape[1], sum(widths))
    return problem.best(DENSE_PENALTIES, widths, calibrate)


class _Ridge:
    """The weighted sums from which any penalty's solution follows."""

    def __init__(self, batches: Iterable[Tensor], labels: Tensor, outputs: int, width: int) -> None:
        """Class numbers stay numbers: one-hot rows of 20,000 classes would fill the memory."""
        is_dense, count = labels.ndim == 2, len(labels)
        if is_dense:
            weights, self.target_mean = torch.ones(count).double(), labels.double().mean(0)
        else:
            counts = labels.bincount(minlength=outputs).double()
            weights = (count / (counts > 0).sum() / counts)[labels]
            self.target_mean = (counts > 0).double() / (counts > 0).sum()
        judged = torch.zeros(count, dtype=torch.bool)
        order = (labels[:, 0] if is_dense else labels).argsort(stable=True)
        judged[order[:: -(-count // JUDGED)]] = True
        gram = torch.zeros(width, width, dtype=torch.float64)
        sums = torch.zeros(outputs, width, dtype=torch.float64)
        total, kept, done = torch.zeros(width, dtype=torch.float64), [], 0
        for batch in batches:
            rows, here = batch.cpu().double(), slice(done, done + len(batch))
            gram.addmm_(rows.T, rows * weights[here, None])
            if is_dense:
                sums.addmm_(labels[here].double().T, rows)
                total += rows.sum(0)
            else:
                sums.index_add_(0, labels[here], rows * weights[here, None])
            kept.append(rows[judged[here]])
            done += len(batch)
        self.count, self.mean = done, (total if is_dense else sums.sum(0)) / done
        gram -= done * self.mean.outer(self.mean)
        deviation = (gram.diagonal() / done).clamp(min=0).sqrt()
        self.scale = deviation + 0.1 * deviation.mean() + 1e-6  # rare features stay small
        self.gram = (gram / self.scale.outer(self.scale)).float()
        self.moments = ((sums - done * self.target_mean.outer(self.mean)) / self.scale).T.float()
        self.rows = ((torch.cat(kept) - self.mean) / self.scale).float()
        self.labels, self.weights = labels[judged], weights[judged].float()
        dense = self.labels if is_dense else one_hot(self.labels, outputs)
        self.targets = dense - self.target_mean.float()

    def best(self, penalties: Iterable[float], widths: list[int], calibrate: Calibrate) -> HeadFit:
        tapped, own = sum(widths[:-1]), widths[-1]
        fits = []
        for penalty, share in product(penalties, TAP_SHARES if tapped else (0.0,)):
            spread = [tapped / share] * tapped if tapped else []
            spread += [own / (1 - share)] * own
            fits.append(self.solve(penalty * torch.tensor(spread), calibrate))
        return min(fits, key=lambda fit: fit.loss)

    def solve(self, penalties: Tensor, calibrate: Calibrate) -> HeadFit:
        # The floor keeps the system solvable in single precision however many pictures there are.
        factor = torch.linalg.cholesky(self.gram + penalties.clamp(min=1e-3 * self.count).diag())
        solution = torch.cholesky_solve(self.moments, factor)
        whitened = torch.linalg.solve_triangular(factor, self.rows.T, upper=False)
        leverage = self.weights * (whitened.square().sum(0) + 1 / self.count)
        leverage = leverage.clamp(max=0.999)[:, None]
        left_out = (self.rows @ solution - leverage * self.targets) / (1 - leverage)
        gain, offset, loss, score = calibrate(left_out, self.labels)
        weight = gain * solution.T.double() / self.scale
        return HeadFit(weight.float(), (offset - weight @ self.mean).float(), loss, score)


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
        labels = torch.as_tensor(self.data.picture_sets["train"].labels)
        free = self.cache is not None and self.cache.prefix.block is None
        chosen = torch.arange(len(labels)) if free else _evenly(labels, MOST_PICTURES)
        features, weights = self._features(network, chosen), pl_module.class_weights
        name, fit = self._fit(features, labels[chosen], network.widths, weights)
        network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        score = f"leave-one-out {name} {fit.accuracy:.3f}"
        log.info("Fitted the head to %d pictures: %s.", len(chosen), score)

    def _fit(
        self, features: Iterable[Tensor], labels: Tensor, widths: list[int], weights: Tensor | None
    ) -> tuple[str, HeadFit]:
        if labels.ndim == 1:
            return "accuracy", fit_head(features, labels, self._log_prior(weights), widths)
        if scale := self.data.objective.scale:
            return "R²", fit_dense_head(features, (labels - scale[0]) / scale[1], widths, as_values)
        return "mAP", fit_dense_head(features, labels, widths, partial(as_labels, weights=weights))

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
    if labels.ndim == 2:  # no classes to share out
        return torch.linspace(0, len(labels) - 1, most).long()
    by_class = labels.argsort(stable=True).split(labels.bincount().tolist())
    each = max(most // len(by_class), 4)
    return torch.cat([indices[:: max(len(indices) // each, 1)][:each] for indices in by_class])
