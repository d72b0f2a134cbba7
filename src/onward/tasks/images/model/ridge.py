"""Ridge regression on a backbone's features.

One linear solve does what dozens of epochs would. Its leave-one-out predictions are nearly free
and choose the penalty, the weight of the taps and the confidence, from the training set alone.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from onward.tasks.images.objectives.classification import average_precision

PENALTIES = (0.01, 0.03, 0.15, 0.75, 3.0)  # many fine classes want the lowest
DENSE_PENALTIES = (*PENALTIES[1:], 12.0)  # such targets are often noisier
TAP_SHARES = (0.2, 0.8)
JUDGED = 1024  # how many images' leave-one-out predictions are scored
TEMPERATURES = [2 ** (step / 4) for step in range(4, 33)]
NEWTON_STEPS = 12


class Calibration(NamedTuple):
    """The head gives `gain * prediction + offset`."""

    gain: float | Tensor
    offset: Tensor
    loss: float
    score: float


@dataclass
class HeadFit:
    weight: Tensor
    bias: Tensor
    loss: float
    accuracy: float
    """Both by leave-one-out. Without one class an image, `accuracy` is mAP or R²."""
    penalties: Tensor | None = None
    calibration: Calibration | None = None


Calibrate = Callable[[Tensor, Tensor], Calibration]
"""From leave-one-out predictions, which are centred, and their targets."""


def fit_head(
    batches: Iterable[Tensor],
    labels: Tensor,
    log_prior: Tensor,
    widths: list[int],
) -> HeadFit:
    """Fit to `batches` of features, in the order of `labels`, in memory that does not grow.

    Every class counts alike in the fit; `log_prior` then says how likely each is beforehand.
    `widths` are those of the taps and, last, of the backbone's own output.
    """
    problem = Ridge(batches, labels, len(log_prior), sum(widths))
    return problem.best(PENALTIES, widths, partial(as_classes, log_prior=log_prior))


def fit_dense_head(
    batches: Iterable[Tensor], targets: Tensor, widths: list[int], calibrate: Calibrate
) -> HeadFit:
    """`fit_head` for `targets` that have a number for each output."""
    problem = Ridge(batches, targets, targets.shape[1], sum(widths))
    return problem.best(DENSE_PENALTIES, widths, calibrate)


class Ridge:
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
        self.labels, self.weights = labels, weights.float()
        self.judged, self.judged_rows = judged, self._standardised(torch.cat(kept))

    def best(self, penalties: Iterable[float], widths: list[int], calibrate: Calibrate) -> HeadFit:
        tapped, own = sum(widths[:-1]), widths[-1]
        fits = []
        for penalty, share in product(penalties, TAP_SHARES if tapped else (0.0,)):
            spread = [tapped / share] * tapped if tapped else []
            spread += [own / (1 - share)] * own
            fits.append(self.solve(penalty * torch.tensor(spread), calibrate))
        return min(fits, key=lambda fit: fit.loss)

    def solve(self, penalties: Tensor, calibrate: Calibrate) -> HeadFit:
        factor, solution = self._solved(penalties)
        left_out = self._left_out(factor, solution, self.judged_rows, self.judged)
        gain, offset, loss, score = calibration = calibrate(left_out, self.labels[self.judged])
        weight = gain * solution.T.double() / self.scale
        bias = offset - weight @ self.mean
        return HeadFit(weight.float(), bias.float(), loss, score, penalties, calibration)

    def out_of_sample(self, fit: HeadFit, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """For the same features again: each image's output from a head fitted without it."""
        assert fit.penalties is not None and fit.calibration is not None
        (factor, solution), done = self._solved(fit.penalties), 0
        gain, offset = torch.as_tensor(fit.calibration.gain).flatten(), fit.calibration.offset
        for batch in batches:
            rows, here = self._standardised(batch), slice(done, done + len(batch))
            yield gain * self._left_out(factor, solution, rows, here) + offset
            done += len(batch)

    def _standardised(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.scale).float()

    def _solved(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        # The floor keeps the system solvable in single precision however many images there are.
        factor = torch.linalg.cholesky(self.gram + penalties.clamp(min=1e-3 * self.count).diag())
        return factor, torch.cholesky_solve(self.moments, factor)

    def _left_out(
        self, factor: Tensor, solution: Tensor, rows: Tensor, places: Tensor | slice
    ) -> Tensor:
        labels = self.labels[places]
        dense = labels if labels.ndim == 2 else one_hot(labels, len(self.target_mean))
        whitened = torch.linalg.solve_triangular(factor, rows.T, upper=False)
        leverage = self.weights[places] * (whitened.square().sum(0) + 1 / self.count)
        leverage = leverage.clamp(max=0.999)[:, None]
        return (rows @ solution - leverage * (dense - self.target_mean.float())) / (1 - leverage)


def as_classes(predictions: Tensor, labels: Tensor, log_prior: Tensor) -> Calibration:
    # A little smoothing bounds the confidence where no prediction is wrong.
    loss, temperature = min(
        (cross_entropy(predictions * t + log_prior, labels, label_smoothing=0.002).item(), t)
        for t in TEMPERATURES
    )
    right = (predictions * temperature + log_prior).argmax(1) == labels
    return Calibration(temperature, log_prior, loss, right.float().mean().item())


def as_labels(predictions: Tensor, targets: Tensor, weights: Tensor | None = None) -> Calibration:
    """Platt scaling of each label. `weights` are those that the loss gives to the positives."""
    positives = targets.sum(0)
    yes, no = (positives + 1) / (positives + 2), 1 / (len(targets) - positives + 2)
    soft, gains = torch.where(targets > 0, yes, no), torch.tensor(TEMPERATURES[::2])
    offset, offsets, losses = soft.mean(0).logit(), [], []
    for gain in gains:
        for _ in range(NEWTON_STEPS):
            chances = (gain * predictions + offset).sigmoid()
            slope = (chances * (1 - chances)).sum(0).clamp(min=1e-6)
            offset = offset - ((chances - soft).sum(0) / slope).clamp(-2, 2)
        logits = gain * predictions + offset
        losses.append(binary_cross_entropy_with_logits(logits, soft, reduction="none").mean(0))
        offsets.append(offset)
    loss, best = torch.stack(losses).min(0)
    offset = torch.stack(offsets).gather(0, best[None])[0]
    offset = offset if weights is None else offset + weights.cpu().log()
    precisions = torch.stack(list(map(average_precision, predictions.T, targets.bool().T)))
    score = precisions[positives > 0].mean().item()
    return Calibration(gains[best, None], offset, loss.mean().item(), score)


def as_values(predictions: Tensor, targets: Tensor) -> Calibration:
    """For targets that have a mean of 0 and a deviation of 1."""
    loss = (predictions - targets).square().mean().item()
    return Calibration(1.0, torch.zeros(targets.shape[1]), loss, 1 - loss)
