"""The values that sections.html shows."""

from typing import Any

import numpy as np

from onward.engine.report.chart import Chart
from onward.engine.resume.seeding import seeded
from onward.tasks.images.data.dataset import PictureSet
from onward.tasks.images.report import drawing, statistics
from onward.tasks.images.report.answers import Answers

TEMPLATE = "tasks/images/report/sections.html"

_MATRIX_CLASSES = 20
_MISTAKES = 24
_AUGMENTED_PICTURES = 6
_VARIATIONS = 3


def picture_sections(
    answers: Answers, classes: list[str], splits: dict[str, PictureSet]
) -> dict[str, Any]:
    counts = statistics.confusions(answers)
    bins = statistics.calibration(answers)
    reliability = {
        "ideal": [(0.0, 0.0), (1.0, 1.0)],
        "this model": [(b.confidence, b.accuracy) for b in bins],
    }
    many = len(classes) > _MATRIX_CLASSES
    return {
        "classes": classes,
        "scored": len(answers.index),
        "validation_size": len(splits["val"]),
        "wrong": int((answers.label != answers.predicted).sum()),
        "confusions": counts,
        "matrix_classes": statistics.most_confused(counts, len(classes), _MATRIX_CLASSES),
        "confusion_map": drawing.confusion_map(counts, len(classes)) if many else None,
        "class_scores": statistics.class_scores(answers, len(classes)),
        "bins": bins,
        "calibration_error": statistics.calibration_error(bins),
        "reliability": Chart("Accuracy", reliability, "confidence", 1.0),
        "mistakes": _mistakes(answers, classes, splits["val"]),
        "augmented": _augmented(classes, splits["train"]),
    }


def _mistakes(answers: Answers, classes: list[str], pictures: PictureSet) -> list[dict[str, Any]]:
    return [
        {
            "picture": drawing.thumbnail(pictures.plain(int(answers.index[row]))),
            "path": pictures.describe(int(answers.index[row])),
            "label": classes[answers.label[row]],
            "predicted": classes[answers.predicted[row]],
            "confidence": float(answers.confidence[row]),
        }
        for row in statistics.confident_mistakes(answers, _MISTAKES)
    ]


def _augmented(classes: list[str], pictures: PictureSet) -> list[dict[str, Any]]:
    """A few training pictures, each as it is and then as augmentation may change it."""
    spread = np.linspace(0, len(pictures) - 1, _AUGMENTED_PICTURES).astype(int)
    samples = []
    with seeded("report"):
        for index in np.unique(spread).tolist():
            views = [pictures.plain(index), *(pictures[index][0] for _ in range(_VARIATIONS))]
            samples.append(
                {
                    "label": classes[pictures.labels[index]],
                    "path": pictures.describe(index),
                    "views": [drawing.thumbnail(view) for view in views],
                }
            )
    return samples
