"""The values that the report's templates show, for each kind of problem."""

import base64
import io
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchmetrics.functional.classification import binary_precision_recall_curve, binary_roc

from onward.engine.report.page import Axis, Chart
from onward.engine.resume.seeding import seeded
from onward.tasks.images.data.datasets import ImageDataset
from onward.tasks.images.heat_maps import overlaid
from onward.tasks.images.objectives import (
    Classification,
    Multiclass,
    Multilabel,
    Objective,
    Regression,
)
from onward.tasks.images.objectives.classification import (
    as_places,
    average_precision,
    calibration_error,
)
from onward.tasks.images.report import predictions
from onward.tasks.images.report.predictions import (
    MOST_IMAGES,
    ClassScore,
    Confusions,
    Outputs,
    Predictions,
)

TEMPLATE = "tasks/images/report/sections.html"

_MATRIX_CLASSES = 20
MISTAKES = 24
_AUGMENTED_IMAGES = 6
_VIEWS = 3
_CURVES = 4
_THUMBNAIL = 160
_LARGEST_MAP = 500
Heat = Callable[[list[Tensor]], Iterator[Tensor]]
"""From uint8 images to their heat maps."""
RESAMPLES = 200
MOST_RESAMPLED_LABELS = 20_000  # labels times resamples, each of which is a sort


def sections_of(
    answers: Outputs, objective: Objective, images: ImageDataset, heat: Heat | None
) -> dict[str, Any]:
    """The values that the problem's template shows."""
    if isinstance(objective, Multiclass):
        values = class_sections(answers.as_predictions(objective), objective.classes, images, heat)
    else:
        values = dense_sections(answers, objective, images, heat)
    if isinstance(objective, Classification):
        values |= curve_sections(answers, objective) | calibration_sections(answers, objective)
    return values | {"problem": objective.problem, "scored": len(answers.places)}


def curve_sections(answers: Outputs, objective: Classification) -> dict[str, Any]:
    """ROC and precision-recall curves, for the classes that matter most."""
    ranks, actual = objective.ranks(answers.outputs).T, objective.actual(answers.targets).T
    precisions = {
        index: average_precision(ranks[index], has).item()
        for index, has in enumerate(actual)
        if has.any() and not has.all()
    }
    shown = sorted(precisions, key=lambda i: (i not in objective.thresholds, precisions[i]))
    roc, precision_recall = {}, {}
    for index in shown[:_CURVES]:
        scores, name = as_places(ranks[index]), objective.classes[index]
        has = actual[index].long()
        alarms, recalls, _ = map(Tensor.tolist, binary_roc(scores, has))
        roc[name] = list(zip(alarms, recalls, strict=True))
        precise, recalls, _ = map(Tensor.tolist, binary_precision_recall_curve(scores, has))
        precision_recall[name] = list(zip(recalls, precise, strict=True))[-2::-1]
    return {
        "roc": Chart("ROC curve: recall", roc, "share of false alarms", 1.0),
        "precision_recall": Chart(
            "Precision-recall curve: precision", precision_recall, "recall", 1.0
        ),
        "curve_classes": len(roc),
        "class_count": len(precisions),
    }


def calibration_sections(answers: Outputs, objective: Classification) -> dict[str, Any]:
    raw, bins = (
        objective.bins(answers.outputs, answers.targets, t) for t in (1, objective.temperature)
    )
    lines = {
        "ideal": [(0.0, 0.0), (1.0, 1.0)],
        "this model": [(b.confidence, b.accuracy) for b in bins],
    }
    if objective.temperature != 1:
        lines["before calibration"] = [(b.confidence, b.accuracy) for b in raw]
    return {
        "bins": bins,
        "calibration_error": calibration_error(bins),
        "raw_calibration_error": calibration_error(raw),
        "temperature": objective.temperature,
        "reliability": Chart("Accuracy", lines, "confidence", 1.0),
    }


def class_sections(
    answers: Predictions, classes: list[str], images: ImageDataset, heat: Heat | None
) -> dict[str, Any]:
    counts = predictions.confusions(answers)
    many = len(classes) > _MATRIX_CLASSES
    return {
        "classes": classes,
        "wrong": int((answers.label != answers.predicted).sum()),
        "confusions": counts,
        "matrix_classes": predictions.most_confused(counts, len(classes), _MATRIX_CLASSES),
        "confusion_map": confusion_map(counts, len(classes)) if many else None,
        "class_scores": predictions.class_scores(answers, len(classes)),
        "mistakes": _mistakes(answers, classes, images, heat),
    }


def _mistakes(
    scored: Predictions, classes: list[str], images: ImageDataset, heat: Heat | None
) -> list[dict[str, Any]]:
    rows = predictions.confident_mistakes(scored, MISTAKES)
    return [
        shown
        | {
            "label": classes[scored.label[row]],
            "predicted": classes[scored.predicted[row]],
            "confidence": float(scored.confidence[row]),
        }
        for row, shown in zip(rows, gallery(images, scored.index[rows].tolist(), heat), strict=True)
    ]


def gallery(images: ImageDataset, index: list[int], heat: Heat | None) -> list[dict[str, Any]]:
    """What mistake.html shows of each of these images."""
    plain = list(map(images.plain, index))
    shown = [
        {"image": thumbnail(pixels), "path": images.describe(place)}
        for place, pixels in zip(index, plain, strict=True)
    ]
    for entry, pixels, grid in zip(shown, plain, heat(plain) if heat else (), strict=False):
        entry["heat"] = small(overlaid(_as_image(pixels), grid.numpy()))
    return shown


def augmented(images: ImageDataset) -> list[dict[str, Any]]:
    """A few training images, each as it is and then as augmentation may change it."""
    spread = np.linspace(0, len(images) - 1, _AUGMENTED_IMAGES).astype(int)
    samples = []
    with seeded("report"):
        for index in np.unique(spread).tolist():
            views = [images.plain(index), *(images[index][0] for _ in range(_VIEWS))]
            label, path = images.label_texts[index], images.describe(index)
            samples.append({"label": label, "path": path, "views": list(map(thumbnail, views))})
    return samples


def thumbnail(pixels: Tensor) -> str:
    return small(_as_image(pixels))


def small(image: Image.Image) -> str:
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _data_url(image, "png" if image.width <= 64 else "jpeg")


def confusion_map(counts: Confusions, class_count: int) -> str:
    """The whole matrix, a dot for each cell: blue for right predictions, red for wrong ones."""
    side = min(class_count, _LARGEST_MAP)
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    image = Image.new("RGBA", (side, side))
    for (true, predicted), count in reversed(counts.most_common()):  # the larger covers the smaller
        colour = (40, 110, 215) if true == predicted else (220, 50, 50)
        opacity = 90 + 165 * count // totals[true]  # a single mistake must still show
        spot = (predicted * side // class_count, true * side // class_count)
        image.putpixel(spot, (*colour, opacity))
    return _data_url(image, "png")


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def _data_url(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def dense_sections(
    answers: Outputs, objective: Any, images: ImageDataset, heat: Heat | None
) -> dict[str, Any]:
    _, places, outputs, targets = answers
    describe = _labels if isinstance(objective, Multilabel) else _values
    values, errors = describe(objective, outputs, targets.float())
    worst = errors.argsort(descending=True, stable=True)[:MISTAKES]
    worst = worst[errors[worst] > 0]
    index = [places[row] for row in worst.tolist()]
    rows = zip(index, gallery(images, index, heat), objective.decode(outputs[worst]), strict=True)
    return values | {
        "mistakes": [
            shown | {"label": images.label_texts[place], "answer": answer}
            for place, shown, answer in rows
        ],
    }


def standard_error(answers: Outputs, objective: Objective, name: str, images: int) -> float:
    """Of the score `name` on `images`, by the bootstrap. `answers` may be a sample of them."""
    count, generator = len(answers.places), torch.Generator().manual_seed(0)
    resamples = min(RESAMPLES, max(20, MOST_RESAMPLED_LABELS // len(objective.classes)))
    scores = [
        objective.quick_score(name, answers.outputs[rows], answers.targets[rows])
        for rows in torch.randint(count, (resamples, count), generator=generator)
    ]
    finite = [score.item() for score in scores if score.isfinite()]
    return statistics.pstdev(finite or [0.0]) * math.sqrt(count / images)


def _labels(
    objective: Multilabel, outputs: Tensor, targets: Tensor
) -> tuple[dict[str, Any], Tensor]:
    actual, given = targets.bool(), objective.given(outputs)
    scores, wrong = objective.scores(outputs, targets), (actual != given).any(1)
    counts = torch.stack([actual.sum(0), given.sum(0), (actual & given).sum(0)], dim=1)
    thresholds = objective.calibrated_thresholds()
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "score": ClassScore(index, *counts[index].tolist()),
            "ap": scores[f"ap/{name}"].item() if actual[:, index].any() else None,
            "threshold": thresholds[index],
        }
        for index, name in enumerate(objective.classes)
    ]
    rows.sort(key=lambda row: 2 if row["ap"] is None else row["ap"])
    return {"labels": rows, "wrong": int(wrong.sum())}, objective.losses(outputs, targets) * wrong


def _values(
    objective: Regression, outputs: Tensor, targets: Tensor
) -> tuple[dict[str, Any], Tensor]:
    scores = {name: score.item() for name, score in objective.scores(outputs, targets).items()}
    pairs = torch.cat([targets, outputs], dim=1)
    x, y = (Axis.covering(pairs.flatten().tolist(), *ends) for ends in ((52, 346), (304, 10)))
    values = {
        "scores": scores,
        "baseline": (targets - objective.scale[0]).abs().mean().item(),
        "scatter": {"x": x, "y": y, "points": pairs[:MOST_IMAGES].tolist()},
    }
    return values, (outputs - targets).abs()[:, 0]
