"""All that differs between the problems: targets, loss, scores and decoding."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn

from onward.config.settings import Recall
from onward.inference.answers import Answer, Prediction
from onward.tasks.images.config import Problem
from onward.tasks.images.operating_point import Decision, wanted, with_recall

if TYPE_CHECKING:
    from torchmetrics import Metric


class Objective(nn.Module, ABC):
    """A `label` is the text that `Image.label` holds. The network has an output for each class.

    It is a module so that what it learns, such as thresholds, is saved with the weights.
    """

    problem: ClassVar[Problem]
    monitor: ClassVar[str]
    """The main score."""
    answer: ClassVar[type[Answer]] = Prediction
    output: ClassVar[str]
    """How to read the network's output. It is written beside every export."""
    scale: tuple[float, float] | None = None
    """A mean and a deviation, which turn the output of the head into the unit of the labels."""

    def __init__(self, classes: list[str]) -> None:
        super().__init__()
        self.classes = classes
        self.decision: Decision | None = None
        self.recall: dict[str, float] = {}
        self.independent: dict[str, int] = {}
        """What the held-out images of each class are worth, where they come in groups."""

    @staticmethod
    @abstractmethod
    def classes_in(label: str) -> list[str]:
        """The classes that an image with this label has."""

    @classmethod
    @abstractmethod
    def strata(cls, labels: list[str]) -> list[str]:
        """For each image, the group whose share every split should keep."""

    @classmethod
    @abstractmethod
    def for_training_on(cls, labels: list[str]) -> Self:
        """Refuses labels from which there is nothing to learn."""

    @abstractmethod
    def targets(self, labels: list[str]) -> Sequence[Any] | Tensor:
        """What a batch holds for each image."""

    @abstractmethod
    def losses(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0
    ) -> Tensor:
        """One loss an image."""

    @abstractmethod
    def metric(self, top_k: int | None = None, training: bool = False) -> "Metric":
        """It is updated with outputs, targets and losses, and computes a dict of scores.

        Import it here, not at the top: torchmetrics takes seconds, and `predict` needs none.
        """

    @abstractmethod
    def decode(self, outputs: Tensor, top_k: int = 1) -> Sequence[Answer]: ...

    @abstractmethod
    def summary(self) -> str:
        """What there is to predict, for the `Data:` line."""

    def score(self, outputs: Tensor, targets: Tensor, top_k: int | None) -> dict[str, float]:
        """The scores of these outputs, in this process alone."""
        metric = self.metric(top_k)
        metric.distributed_available_fn = lambda: False
        metric.update(outputs, targets, self.losses(outputs, targets))
        return {name: float(value) for name, value in metric.compute().items()}

    @abstractmethod
    def quick_score(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        """A score that `monitor_for` names, without the others, for a bootstrap."""

    def monitor_for(self, class_counts: list[int], has_recall: bool) -> str:
        """The score that chooses the best checkpoint and the model."""
        return self.monitor

    def tune(self, validation: Any) -> None:
        """Learn from a validation's metric, if that keeps the outputs."""
        if hasattr(validation, "gathered"):
            with validation.sync_context():
                outputs, targets = validation.gathered()
            self.learn(outputs, targets)

    def learn(self, outputs: Tensor, targets: Tensor) -> None:
        """From the outputs for held-out images, how to decode them."""

    def aim_at(self, recall: Recall) -> None:
        """Take the setting `recall`, for the decisions from here on."""
        self.recall = wanted(recall, self.classes, self.problem)

    def decide(self, decision: Decision | None) -> None:
        """Go by a stored decision, with the thresholds for the recall that is aimed at."""
        self.decision = with_recall(decision, self.recall)

    @abstractmethod
    def evidence(self, outputs: Tensor) -> Tensor:
        """A weight for each output, such that their sum grows as the answer gets firmer."""

    def description(self) -> dict[str, Any]:
        """For checkpoints and exports. `stored_objective` reads it."""
        return {"objective": {"problem": self.problem}}

    def counts(self, labels: list[str]) -> list[int]:
        """How many of the images have each class."""
        counts = Counter(name for label in labels for name in self.classes_in(label))
        return [counts[name] for name in self.classes]

    def balancing_odds(self, labels: list[str]) -> list[float]:
        """For each image, odds by which every stratum is drawn equally often."""
        sizes = Counter(strata := self.strata(labels))
        return [1 / sizes[stratum] for stratum in strata]
