"""A picture task's part of report.html, and the standard error of its headline score."""

from typing import Any

import torch

from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.report import predictions
from onward.tasks.images.report.dense import dense_sections, standard_error
from onward.tasks.images.report.predictions import Outputs, ValidationPredictions
from onward.tasks.images.report.sections import (
    TEMPLATE,
    augmented,
    heat_of,
    objective_of,
    picture_sections,
)


class Reporter:
    """`model` has the weights of `step`. It scores the validation pictures once at most."""

    def __init__(self, kept: ValidationPredictions, device: torch.device) -> None:
        self.kept, self.device = kept, device
        self._outputs: dict[int, Outputs] = {}

    def sections(self, data: ImageData, model: Any, step: int) -> dict[str, Any]:
        heat, splits = heat_of(model, data, self.device), data.picture_sets
        if data.objective.problem == "multiclass":
            answers = self.kept.by_step.get(step) or predictions.score(model, data, self.device)
            values = picture_sections(answers, data.classes, splits, heat)
        else:
            outputs, objective = self._answers(data, model, step), objective_of(model, data)
            values = dense_sections(outputs, objective, splits["val"], heat)
            values |= {"split": "validation", "augmented": augmented(splits["train"])}
        return values | {"template": TEMPLATE, "step": step}

    def standard_errors(self, data: ImageData, model: Any, step: int) -> dict[str, float]:
        if (objective := objective_of(model, data)).problem == "multiclass":
            return {}
        answers, count = self._answers(data, model, step), len(data.picture_sets["val"])
        error = standard_error(answers, objective, count)
        return {f"val/{objective.monitor}": error} if error else {}  # a perfect score never varies

    def _answers(self, data: ImageData, model: Any, step: int) -> Outputs:
        if step not in self._outputs:
            places = predictions.sample(data)
            batches = predictions.outputs_of(model, data, self.device, places)
            self._outputs[step] = Outputs.of(batches, places)
        return self._outputs[step]
