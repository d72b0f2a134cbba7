"""The model's validation predictions, and their confusions, scores and calibration."""

from collections import Counter
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MOST_IMAGES = 2000
"""The most that are scored for the report alone, when no validation's predictions were kept."""
Confusions = Counter[tuple[int, int]]
"""Images by (true class, predicted class). Sparse, because there may be 20,000 classes."""


@dataclass(frozen=True)
class Predictions:
    index: np.ndarray
    """Positions in the validation set."""
    label: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, batches: list[Tensor], index: Iterable[int] | None = None) -> "Predictions":
        label, predicted, confidence = torch.cat(batches).cpu().numpy().T
        positions = np.arange(len(label)) if index is None else np.array(index)
        return cls(positions, label.astype(np.int32), predicted.astype(np.int32), confidence.copy())


class Outputs(NamedTuple):
    """A model's whole answer to some images of a split."""

    places: list[int]
    outputs: Tensor
    targets: Tensor

    @classmethod
    def of(cls, batches: Iterable[tuple[Tensor, Tensor]], places: list[int]) -> "Outputs":
        outputs, targets = (torch.cat(part).cpu() for part in zip(*batches, strict=True))
        return cls(places, outputs.float().view(len(places), -1).nan_to_num(), targets)

    def as_predictions(self) -> Predictions:
        return Predictions.of([as_rows(self.outputs, self.targets)], self.places)


def sample(images: Sized, most: int | None = MOST_IMAGES) -> list[int]:
    """Positions in a split: all of them, or a fixed random sample of a large one."""
    return sorted(np.random.default_rng(0).permutation(len(images))[:most].tolist())


def as_rows(logits: Tensor, labels: Tensor) -> Tensor:
    confidence, predicted = logits.detach().float().softmax(1).max(1)
    return torch.stack([labels.float(), predicted.float(), confidence.nan_to_num()], dim=1)


@dataclass(frozen=True)
class ClassScore:
    index: int
    images: int
    predicted: int
    right: int

    @property
    def precision(self) -> float | None:
        return self.right / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.right / self.images if self.images else None

    @property
    def f1(self) -> float | None:
        return 2 * self.right / (self.images + self.predicted) if self.images else None


@dataclass(frozen=True)
class Bin:
    """The predictions made with about the same confidence."""

    images: int
    confidence: float
    accuracy: float


def confusions(answers: Predictions) -> Confusions:
    return Counter(zip(answers.label.tolist(), answers.predicted.tolist(), strict=True))


def class_scores(answers: Predictions, class_count: int) -> list[ClassScore]:
    """The weakest class first, and classes without images last."""
    right = answers.label[answers.label == answers.predicted]
    columns = (answers.label, answers.predicted, right)
    counts = [np.bincount(column, minlength=class_count) for column in columns]
    scores = [ClassScore(index, *row) for index, row in enumerate(np.array(counts).T.tolist())]
    return sorted(scores, key=lambda score: 2 if score.f1 is None else score.f1)


def most_confused(counts: Confusions, class_count: int, limit: int) -> list[int]:
    """Up to `limit` classes, in their order. Both sides of the commonest mix-ups come first."""
    mixed = [index for pair, _ in counts.most_common() if pair[0] != pair[1] for index in pair]
    return sorted(list(dict.fromkeys([*mixed, *range(class_count)]))[:limit])


def calibration(answers: Predictions, bins: int = 10) -> list[Bin]:
    place = np.minimum((answers.confidence * bins).astype(int), bins - 1)
    right = answers.label == answers.predicted
    members = [place == number for number in np.unique(place)]
    sure = answers.confidence
    return [Bin(int(m.sum()), float(sure[m].mean()), float(right[m].mean())) for m in members]


def calibration_error(bins: list[Bin]) -> float:
    """The gap between confidence and accuracy, averaged over the images."""
    gaps = sum(b.images * abs(b.confidence - b.accuracy) for b in bins)
    return gaps / sum(b.images for b in bins)


def confident_mistakes(answers: Predictions, limit: int) -> list[int]:
    """Rows of `answers`."""
    wrong = np.flatnonzero(answers.label != answers.predicted)
    return wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:limit]].tolist()
