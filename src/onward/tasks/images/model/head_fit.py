"""Starting a new head from ridge regression on the backbone's features.

One linear solve does what dozens of epochs would. Its leave-one-out answers come almost free, and
choose the penalty, the weight of the taps and the confidence, from the training set alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

PENALTIES = (0.03, 0.15, 0.75, 3.0)
TAP_SHARES = (0.2, 0.8)
TEMPERATURES = [2 ** (step / 4) for step in range(4, 33)]
JUDGED = 1024  # how many pictures' leave-one-out answers are looked at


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
        # A little smoothing bounds the confidence where no answer is wrong.
        loss, temperature = min(
            (cross_entropy(left_out * t + log_prior, self.labels, label_smoothing=0.002).item(), t)
            for t in TEMPERATURES
        )
        right = (left_out * temperature + log_prior).argmax(1) == self.labels
        weight = temperature * solution.T.double() / self.scale
        bias = log_prior - weight @ self.mean
        return HeadFit(weight.float(), bias.float(), loss, right.float().mean().item())
