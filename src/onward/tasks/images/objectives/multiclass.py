"""One class an image."""

from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.inference.answers import Prediction
from onward.tasks.images.objectives.classification import Classification

if TYPE_CHECKING:
    from torchmetrics import Metric

IMBALANCE = 2  # the commonest class over the rarest
MOST_RANKED = 1000  # classes. With more, keeping every output of a validation would fill the memory


class Multiclass(Classification):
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
        from onward.tasks.images.model.metrics import GatheredScores, Scores

        if training or len(self.classes) > MOST_RANKED:
            return Scores(self.classes, top_k, per_class=not training)
        scores = partial(self.scores, top_k=top_k)
        return GatheredScores(scores, len(self.classes), has_class_numbers=True)

    def scores(
        self, outputs: Tensor, targets: Tensor, top_k: int | None = None
    ) -> dict[str, Tensor]:
        from onward.tasks.images.model.metrics import Scores

        counts = Scores(self.classes, top_k)
        counts.count(outputs, self.predicted(outputs), targets)
        return counts.from_counts() | self.ranking_scores(outputs, targets)

    def monitor_for(self, class_counts: list[int], has_recall: bool) -> str:
        """Choosing by a score at the threshold would favour lucky ones, and weaken the promise."""
        if has_recall:
            return "ap"
        return "balanced_acc" if max(class_counts) >= IMBALANCE * min(class_counts) else "acc"

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predicted(self, outputs: Tensor) -> Tensor:
        """The likeliest class. One with a threshold is given from there on, and not below it."""
        if not self.thresholds:
            return outputs.argmax(1)
        ((index, threshold),), standing = self.thresholds.items(), outputs.cpu().float().clone()
        standing[:, index] = torch.where(self.chances(outputs)[:, index] >= threshold, inf, -inf)
        return standing.argmax(1).to(outputs.device)

    def actual(self, targets: Tensor) -> Tensor:
        return targets[:, None] == torch.arange(len(self.classes), device=targets.device)

    def given(self, outputs: Tensor) -> Tensor:
        return self.actual(self.predicted(outputs))

    def claims(self, chances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        highest, likeliest = chances.max(1)
        return highest, likeliest == targets

    def decode(self, outputs: Tensor, top_k: int = 1) -> list[Prediction]:
        chances, answers = self.chances(outputs), []
        rows = zip(self.predicted(outputs).tolist(), self.likeliest(chances, top_k), strict=True)
        for row, (index, top) in enumerate(rows):
            first = self.classes[index], chances[row, index].item()
            others = [pair for pair in top if pair[0] != first[0]]
            answers.append(Prediction(*first, [first, *others][:top_k]))
        return answers

    def evidence(self, outputs: Tensor) -> Tensor:
        return self.given(outputs).float() - 1 / outputs.shape[1]

    def summary(self) -> str:
        return f"{len(self.classes)} classes ({some(self.classes, 5)})"

    def description(self) -> dict[str, Any]:
        return {}  # it is the default
