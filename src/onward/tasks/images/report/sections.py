"""The values that sections.html shows."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from PIL import Image
from torch import Tensor

from onward.engine.report.page import Chart
from onward.engine.resume.seeding import seeded
from onward.inference.predictor import in_batches
from onward.tasks.images.data.datamodule import ImageData, PictureSet
from onward.tasks.images.heat_maps import heat_maps, overlaid
from onward.tasks.images.model.classifier import ImageClassifier
from onward.tasks.images.objectives import Objective
from onward.tasks.images.report import predictions
from onward.tasks.images.report.predictions import Confusions, Predictions

TEMPLATE = "tasks/images/report/sections.html"

_MATRIX_CLASSES = 20
MISTAKES = 24
_AUGMENTED_PICTURES = 6
_VIEWS = 3
_THUMBNAIL = 160
_LARGEST_MAP = 500
_EXPLAINED_AT_ONCE = 4  # gradients take as much memory as training does
Heat = Callable[[list[Tensor]], Iterator[Tensor]]
"""From uint8 pictures to their heat maps."""


def picture_sections(
    answers: Predictions,
    classes: list[str],
    splits: dict[str, PictureSet],
    heat: Heat | None = None,
) -> dict[str, Any]:
    scored = class_sections(answers, classes, splits["val"], heat)
    return scored | {"split": "validation", "augmented": augmented(splits["train"])}


def class_sections(
    answers: Predictions, classes: list[str], pictures: PictureSet, heat: Heat | None
) -> dict[str, Any]:
    """The values that multiclass.html shows."""
    counts = predictions.confusions(answers)
    bins = predictions.calibration(answers)
    reliability = {
        "ideal": [(0.0, 0.0), (1.0, 1.0)],
        "this model": [(b.confidence, b.accuracy) for b in bins],
    }
    many = len(classes) > _MATRIX_CLASSES
    return {
        "problem": "multiclass",
        "classes": classes,
        "scored": len(answers.index),
        "validation_size": len(pictures),
        "wrong": int((answers.label != answers.predicted).sum()),
        "confusions": counts,
        "matrix_classes": predictions.most_confused(counts, len(classes), _MATRIX_CLASSES),
        "confusion_map": confusion_map(counts, len(classes)) if many else None,
        "class_scores": predictions.class_scores(answers, len(classes)),
        "bins": bins,
        "calibration_error": predictions.calibration_error(bins),
        "reliability": Chart("Accuracy", reliability, "confidence", 1.0),
        "mistakes": _mistakes(answers, classes, pictures, heat),
    }


def _mistakes(
    scored: Predictions, classes: list[str], pictures: PictureSet, heat: Heat | None
) -> list[dict[str, Any]]:
    rows = predictions.confident_mistakes(scored, MISTAKES)
    return [
        shown
        | {
            "label": classes[scored.label[row]],
            "predicted": classes[scored.predicted[row]],
            "confidence": float(scored.confidence[row]),
        }
        for row, shown in zip(
            rows, gallery(pictures, scored.index[rows].tolist(), heat), strict=True
        )
    ]


def gallery(pictures: PictureSet, index: list[int], heat: Heat | None) -> list[dict[str, Any]]:
    """What mistake.html shows of each of these pictures."""
    plain = list(map(pictures.plain, index))
    shown = [
        {"picture": thumbnail(pixels), "path": pictures.describe(place)}
        for place, pixels in zip(index, plain, strict=True)
    ]
    for entry, pixels, grid in zip(shown, plain, heat(plain) if heat else (), strict=False):
        entry["heat"] = small(overlaid(_as_image(pixels), grid.numpy()))
    return shown


def objective_of(model: LightningModule, data: ImageData) -> Objective:
    """The model's own has the thresholds."""
    return model.objective if isinstance(model, ImageClassifier) else data.objective


def heat_of(model: LightningModule, data: ImageData, device: torch.device) -> Heat:
    network: Any = model.network if isinstance(model, ImageClassifier) else model
    evidence = objective_of(model, data).evidence

    def heat(pictures: list[Tensor]) -> Iterator[Tensor]:
        model.to(device).eval()
        for batch in in_batches(pictures, _EXPLAINED_AT_ONCE):
            inputs = data.on_after_batch_transfer((torch.stack(batch).to(device), None), 0)[0]
            yield from heat_maps(network, inputs, evidence)

    return heat


def augmented(pictures: PictureSet) -> list[dict[str, Any]]:
    """A few training pictures, each as it is and then as augmentation may change it."""
    spread = np.linspace(0, len(pictures) - 1, _AUGMENTED_PICTURES).astype(int)
    samples = []
    with seeded("report"):
        for index in np.unique(spread).tolist():
            views = [pictures.plain(index), *(pictures[index][0] for _ in range(_VIEWS))]
            label, path = pictures.label_texts[index], pictures.describe(index)
            samples.append({"label": label, "path": path, "views": list(map(thumbnail, views))})
    return samples


def thumbnail(pixels: Tensor) -> str:
    return small(_as_image(pixels))


def small(picture: Image.Image) -> str:
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _data_url(picture, "png" if picture.width <= 64 else "jpeg")


def confusion_map(counts: Confusions, class_count: int) -> str:
    """The whole matrix, a dot for each cell: blue for right predictions, red for wrong ones."""
    side = min(class_count, _LARGEST_MAP)
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    picture = Image.new("RGBA", (side, side))
    for (true, predicted), count in reversed(counts.most_common()):  # the larger covers the smaller
        colour = (40, 110, 215) if true == predicted else (220, 50, 50)
        opacity = 90 + 165 * count // totals[true]  # a single mistake must still show
        spot = (predicted * side // class_count, true * side // class_count)
        picture.putpixel(spot, (*colour, opacity))
    return _data_url(picture, "png")


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def _data_url(picture: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
