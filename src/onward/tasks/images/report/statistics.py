"""Confusions, per-class scores and calibration, from the answers."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from onward.tasks.images.report.answers import Answers

Confusions = Counter[tuple[int, int]]
"""Pictures by (true class, predicted class). Sparse, because there may be 20,000 classes."""


@dataclass(frozen=True)
class ClassScore:
    index: int
    pictures: int
    predicted: int
    right: int

    @property
    def precision(self) -> float | None:
        return self.right / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.right / self.pictures if self.pictures else None

    @property
    def f1(self) -> float | None:
        return 2 * self.right / (self.pictures + self.predicted) if self.pictures else None


@dataclass(frozen=True)
class Bin:
    """The answers given with about the same confidence."""

    pictures: int
    confidence: float
    accuracy: float


def confusions(answers: Answers) -> Confusions:
    return Counter(zip(answers.label.tolist(), answers.predicted.tolist(), strict=True))


def class_scores(answers: Answers, class_count: int) -> list[ClassScore]:
    """The weakest class first, and classes without pictures last."""
    right = answers.label[answers.label == answers.predicted]
    counts = [
        np.bincount(x, minlength=class_count) for x in (answers.label, answers.predicted, right)
    ]
    scores = [ClassScore(index, *row) for index, row in enumerate(np.array(counts).T.tolist())]
    return sorted(scores, key=lambda score: 2 if score.f1 is None else score.f1)


def most_confused(counts: Confusions, class_count: int, limit: int) -> list[int]:
    """Up to `limit` classes, in their order. Both sides of the commonest mix-ups come first."""
    mixed = [index for pair, _ in counts.most_common() if pair[0] != pair[1] for index in pair]
    return sorted(list(dict.fromkeys([*mixed, *range(class_count)]))[:limit])


def calibration(answers: Answers, bins: int = 10) -> list[Bin]:
    place = np.minimum((answers.confidence * bins).astype(int), bins - 1)
    right = answers.label == answers.predicted
    members = [place == number for number in np.unique(place)]
    return [
        Bin(
            int(inside.sum()), float(answers.confidence[inside].mean()), float(right[inside].mean())
        )
        for inside in members
    ]


def calibration_error(bins: list[Bin]) -> float:
    """The gap between confidence and accuracy, averaged over the pictures."""
    gaps = sum(b.pictures * abs(b.confidence - b.accuracy) for b in bins)
    return gaps / sum(b.pictures for b in bins)


def confident_mistakes(answers: Answers, limit: int) -> list[int]:
    """Rows of `answers`."""
    wrong = np.flatnonzero(answers.label != answers.predicted)
    return wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:limit]].tolist()
