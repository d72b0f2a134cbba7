"""The model's outputs for a split, and their confusions and scores."""

from collections import Counter
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward.tasks.images.objectives import Multiclass

MOST_IMAGES = 2000
"""The most that are scored for the report alone, when no validation's predictions were kept."""
Confusions = Counter[tuple[int, int]]
"""Images by (true class, predicted class). Sparse, because there may be 20,000 classes."""


@dataclass(frozen=True)
class Predictions:
    index: np.ndarray
    """Positions in the split."""
    label: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray


class Outputs(NamedTuple):
    """A model's whole answer to some images of a split."""

    split: str
    places: list[int]
    outputs: Tensor
    targets: Tensor

    @classmethod
    def of(
        cls, split: str, batches: Iterable[tuple[Tensor, Tensor]], places: list[int] | None = None
    ) -> "Outputs":
        outputs, targets = (torch.cat(part).cpu() for part in zip(*batches, strict=True))
        outputs = outputs.float().view(len(targets), -1).nan_to_num()
        return cls(split, places or list(range(len(targets))), outputs, targets)

    def as_predictions(self, objective: Multiclass) -> Predictions:
        predicted = objective.predicted(self.outputs)
        confidence = objective.chances(self.outputs).gather(1, predicted[:, None])[:, 0]
        columns = (column.numpy() for column in (self.targets, predicted, confidence))
        return Predictions(np.array(self.places), *columns)


def sample(images: Sized, most: int | None = MOST_IMAGES) -> list[int]:
    """Positions in a split: all of them, or a fixed random sample of a large one."""
    return sorted(np.random.default_rng(0).permutation(len(images))[:most].tolist())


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


def confident_mistakes(answers: Predictions, limit: int) -> list[int]:
    """Rows of `answers`."""
    wrong = np.flatnonzero(answers.label != answers.predicted)
    return wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:limit]].tolist()
