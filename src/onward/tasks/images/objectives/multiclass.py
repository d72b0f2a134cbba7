"""One class an image."""

from typing import TYPE_CHECKING, Any, Self

from torch import Tensor
from torch.nn.functional import cross_entropy

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.inference.answers import Prediction
from onward.tasks.images.objectives.objective import Objective

if TYPE_CHECKING:
    from torchmetrics import Metric


class Multiclass(Objective):
    problem = "multiclass"
    monitor = "acc"
    output = "The output is logits, in the order of `classes`."

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return [label]

    @classmethod
    def strata(cls, labels: list[str]) -> list[str]:
        return labels

    @classmethod
    def for_training_on(cls, labels: list[str]) -> Self:
        if len(classes := sorted(set(labels))) < 2:
            raise UserError(
                f"Training needs images of two classes or more, and found {classes or 'none'}.",
                "Set data.root to the folder that holds the class folders, or the train folder.",
            )
        return cls(classes)

    def targets(self, labels: list[str]) -> list[int]:
        number = {name: index for index, name in enumerate(self.classes)}
        return [number[label] for label in labels]

    def losses(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0
    ) -> Tensor:
        if targets.ndim != 1:
            raise UserError(
                "These images have a number or several labels each, and the model expects a class.",
                "Give the classifier objective=data.objective.",
            )
        return cross_entropy(outputs, targets, weights, label_smoothing=smoothing, reduction="none")

    def metric(self, top_k: int | None = None, training: bool = False) -> "Metric":
        from onward.tasks.images.model.metrics import Scores

        return Scores(self.classes, top_k, per_class=not training)

    def decode(self, outputs: Tensor, top_k: int = 1) -> list[Prediction]:
        return [Prediction(*top[0], top) for top in self.likeliest(outputs.softmax(1), top_k)]

    def summary(self) -> str:
        return f"{len(self.classes)} classes ({some(self.classes, 5)})"

    def description(self) -> dict[str, Any]:
        return {}  # it is the default
