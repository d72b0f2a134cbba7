"""Whether labels survive mirroring. Left against right does not, nor does a steering angle.

Take what changes in an image when it is mirrored. If that predicts the labels of other images,
the labels depend on the direction.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onward.tasks.images.data.augment import resized
from onward.tasks.images.data.datasets import ImageDataset

MOST_IMAGES = 1500
SIDE, DIRECTIONS = 32, 8
SURE = 3.5  # standard deviations above chance
# Correlations. Less is only a habit of the photographer, which shows most in single classes.
NOTABLE_IN_ALL, NOTABLE_IN_ONE = 0.2, 0.4


def survives_mirroring(images: ImageDataset, upside_down: bool = False) -> bool:
    places = range(0, len(images), math.ceil(len(images) / MOST_IMAGES))
    images.decode(places)
    batch = torch.stack([resized(images.plain(place), SIDE) for place in places]).float()
    changes = (_features(batch) - _features(batch.flip(2 if upside_down else 3))).double()
    changes /= changes.square().mean(0).sqrt() + 1e-3
    labels = torch.as_tensor(images.labels)[list(places)]
    targets = (functional.one_hot(labels) if labels.ndim == 1 else labels).double()
    predicted, first = torch.zeros_like(targets), _first_half(labels)
    for part in (first, ~first):
        changes[part] -= changes[part].mean(0)
        targets[part] -= targets[part].mean(0)
    for part in (first, ~first):  # ridge regression, fitted on the other half
        known = changes[~part]
        gram = known.T @ known + known.shape[1] * torch.eye(known.shape[1])
        predicted[part] = changes[part] @ torch.linalg.solve(gram, known.T @ targets[~part])
    alone = (
        _is_telling(*pair, NOTABLE_IN_ONE) for pair in zip(predicted.T, targets.T, strict=True)
    )
    return not (any(alone) or _is_telling(predicted, targets, NOTABLE_IN_ALL))


def _is_telling(guess: Tensor, truth: Tensor, notable: float) -> bool:
    hits = (guess * truth).reshape(len(guess), -1).sum(1)
    return bool(hits.sum() > max(SURE * hits.norm(), notable * guess.norm() * truth.norm()))


def _first_half(labels: Tensor) -> Tensor:
    """Of each class, in the order of the names, so that a series of shots stays in one half."""
    classes = labels if labels.ndim == 1 else torch.zeros(len(labels), dtype=torch.long)
    members = functional.one_hot(classes)
    return ((2 * members.cumsum(0) - members.sum(0)) * members).sum(1) <= 0


def _features(batch: Tensor) -> Tensor:
    """Coarse colours, and the directions of the edges in each region."""
    grey = batch.mean(1)
    down, across = torch.gradient(grey, dim=(1, 2))
    angles = torch.arange(DIRECTIONS)[:, None, None] * math.pi / DIRECTIONS
    closeness = (torch.atan2(down, across)[:, None] - angles).cos().square().square().square()
    edges = closeness * torch.hypot(down, across)[:, None]
    parts = [functional.adaptive_avg_pool2d(edges, cells).sqrt() for cells in (1, 2, 4)]
    parts.append(functional.adaptive_avg_pool2d(batch, 4) / 16)
    return torch.cat([part.flatten(1) for part in parts], dim=1)
