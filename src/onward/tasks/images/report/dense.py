"""The values that multilabel.html and regression.html show."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from onward.engine.report.page import Axis
from onward.tasks.images.data.datamodule import PictureSet
from onward.tasks.images.objectives import Multilabel, Regression
from onward.tasks.images.report.predictions import MOST_PICTURES, ClassScore, Outputs
from onward.tasks.images.report.sections import MISTAKES, Heat, gallery

RESAMPLES = 200
MOST_RESAMPLED_LABELS = 20_000  # labels times resamples, each of which is a sort


def dense_sections(
    answers: Outputs, objective: Any, pictures: PictureSet, heat: Heat | None
) -> dict[str, Any]:
    places, outputs, targets = answers
    describe = _labels if isinstance(objective, Multilabel) else _values
    values, errors = describe(objective, outputs, targets.float())
    worst = errors.argsort(descending=True, stable=True)[:MISTAKES]
    worst = worst[errors[worst] > 0]
    index = [places[row] for row in worst.tolist()]
    rows = zip(index, gallery(pictures, index, heat), objective.decode(outputs[worst]), strict=True)
    return values | {
        "problem": objective.problem,
        "scored": len(places),
        "validation_size": len(pictures),
        "mistakes": [
            shown | {"label": pictures.label_texts[place], "answer": answer}
            for place, shown, answer in rows
        ],
    }


def standard_error(answers: Outputs, objective: Any, pictures: int) -> float:
    """Of the monitored score on `pictures`, by the bootstrap. `answers` may be a sample of them."""
    count, generator = len(answers.places), torch.Generator().manual_seed(0)
    resamples = min(RESAMPLES, max(20, MOST_RESAMPLED_LABELS // len(objective.classes)))
    scores = [
        objective.scores(answers.outputs[rows], answers.targets[rows].float())[objective.monitor]
        for rows in torch.randint(count, (resamples, count), generator=generator)
    ]
    finite = [score.item() for score in scores if score.isfinite()]
    return statistics.pstdev(finite or [0.0]) * math.sqrt(count / pictures)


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
        "scatter": {"x": x, "y": y, "points": pairs[:MOST_PICTURES].tolist()},
    }
    return values, (outputs - targets).abs()[:, 0]
