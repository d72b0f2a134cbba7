"""From a ridge regression's predictions to what a head should give: logits, or values."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from onward.tasks.images.objectives.multilabel import average_precision

TEMPERATURES = [2 ** (step / 4) for step in range(4, 33)]
NEWTON_STEPS = 12


class Calibration(NamedTuple):
    """The head gives `gain * prediction + offset`."""

    gain: float | Tensor
    offset: Tensor
    loss: float
    score: float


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
