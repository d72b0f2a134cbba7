"""The values that multilabel.html and regression.html show."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from onward.engine.report.page import Axis
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.objectives import Multilabel, Regression
from onward.tasks.images.report.predictions import ClassScore, outputs_of, sample
from onward.tasks.images.report.sections import MISTAKES, augmented, thumbnail


def dense_sections(model: LightningModule, data: ImageData, device: torch.device) -> dict[str, Any]:
    index, val = sample(data), data.picture_sets["val"]
    batches = zip(*outputs_of(model, data, device, index), strict=True)
    outputs, targets = (torch.cat(part).float().cpu().view(len(index), -1) for part in batches)
    objective: Any = getattr(model, "objective", data.objective)  # the model's has the thresholds
    describe = _labels if isinstance(objective, Multilabel) else _values
    values, errors = describe(objective, outputs.nan_to_num(), targets)
    worst = errors.argsort(descending=True, stable=True)[:MISTAKES]
    worst = worst[errors[worst] > 0]
    mistakes = [
        {
            "picture": thumbnail(val.plain(index[row])),
            "path": val.describe(index[row]),
            "label": val.label_texts[index[row]],
            "answer": answer,
        }
        for row, answer in zip(worst.tolist(), objective.decode(outputs[worst]), strict=True)
    ]
    return values | {
        "template": f"tasks/images/report/{objective.problem}.html",
        "scored": len(index),
        "validation_size": len(val),
        "mistakes": mistakes,
        "augmented": augmented(data.picture_sets["train"]),
    }


def _labels(
    objective: Multilabel, outputs: Tensor, targets: Tensor
) -> tuple[dict[str, Any], Tensor]:
    actual, given = targets.bool(), objective.given(outputs)
    scores, wrong = objective.scores(outputs, targets), (actual != given).any(1)
    counts = torch.stack([actual.sum(0), given.sum(0), (actual & given).sum(0)], dim=1)
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "score": ClassScore(index, *counts[index].tolist()),
            "ap": scores[f"ap/{name}"].item() if actual[:, index].any() else None,
            "threshold": objective.percent[index].item() / 100,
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
        "scatter": {"x": x, "y": y, "points": pairs.tolist()},
    }
    return values, (outputs - targets).abs()[:, 0]
