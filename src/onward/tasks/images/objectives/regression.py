"""One number an image. The network gives it in the labels' own unit."""

from bisect import bisect_left
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from onward.engine.errors import UserError
from onward.inference.answers import Value
from onward.tasks.images.objectives.objective import Objective

if TYPE_CHECKING:
    from torchmetrics import Metric

MOST_STRATA = 10
STRATUM_SIZE = 10
FINEST = 1e-4  # of the values' size: float32 then still has a thousand steps to a deviation


class Regression(Objective):
    problem = "regression"
    monitor = "mae"
    answer = Value
    output = "The output is (batch, 1): the value, in the unit of the training labels."
    scale: tuple[float, float]

    def __init__(self, classes: list[str], mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__(classes)
        self.scale = mean, std

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return []

    @classmethod
    def strata(cls, labels: list[str]) -> list[str]:
        """Quantiles, so that every split spans the whole range."""
        ranked = sorted(map(float, labels))
        count = max(1, min(MOST_STRATA, len(labels) // STRATUM_SIZE))
        return [str(bisect_left(ranked, float(v)) * count // len(labels)) for v in labels]

    @classmethod
    def for_training_on(cls, labels: list[str]) -> Self:
        values = list(map(float, labels))
        if len(set(values)) < 2:
            raise UserError(
                f"A regression needs two values or more to train on, and found {values[:1]}.",
                "Check that data.columns.label names the right column.",
            )
        mean, std = fmean(values), pstdev(values)
        if not (FINEST * abs(mean) < std and 1e-15 < std < 1e15):
            raise UserError(
                f"The values, {min(values)!r} to {max(values)!r}, would be lost in float32.",
                "Subtract a constant from them, or give them in another unit.",
            )
        return cls(["value"], mean, std)

    def targets(self, labels: list[str]) -> Tensor:
        return torch.tensor(list(map(float, labels)))[:, None]

    def losses(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0
    ) -> Tensor:
        """Squared errors in deviations, so that one learning rate suits every unit."""
        return ((outputs - targets) / self.scale[1]).square().mean(1)

    def metric(self, top_k: int | None = None, training: bool = False) -> "Metric":
        from onward.tasks.images.model.metrics import GatheredScores, MeanLoss

        return MeanLoss() if training else GatheredScores(self.scores, len(self.classes))

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`r2` is left out where all targets are equal, as it then means nothing."""
        errors, variance = outputs.double() - targets, targets.double().var(correction=0)
        scores = {"mae": errors.abs().mean(), "rmse": errors.square().mean().sqrt()}
        if targets.min() < targets.max():
            scores["r2"] = 1 - errors.square().mean() / variance
        return {name: score.float() for name, score in scores.items()}

    def quick_score(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.scores(outputs, targets)[name]

    def decode(self, outputs: Tensor, top_k: int = 1) -> list[Value]:
        return list(map(Value, outputs[:, 0].tolist()))

    def evidence(self, outputs: Tensor) -> Tensor:
        """For the value's distance from the mean."""
        return (outputs - self.scale[0]).sign().float() / self.scale[1]

    def summary(self) -> str:
        return "one value an image (mean {:.4g}, deviation {:.4g})".format(*self.scale)

    def description(self) -> dict[str, Any]:
        return {"objective": {"problem": self.problem, "mean": self.scale[0], "std": self.scale[1]}}
