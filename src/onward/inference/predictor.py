"""What `predict`, `export` and `onward.load` need of a task. It is named as `model._predictor_`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]
"""A network, or an exported program that stands for it."""


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    top: list[tuple[str, float]]
    """The `top_k` likeliest classes with their probabilities, `label` first."""


Outcome = Prediction | Exception
"""An exception says why that one input could not be used."""


class Predictor(ABC):
    """A trained model without its Task, so that using one does not import Lightning.

    A `description` has the plain values `classes`, `preprocessing` and `architecture`, from
    `Task.describe`. The LightningModule keeps what is exported in its attribute `network`.
    """

    STEPS: ClassVar[tuple[str, ...]] = ()
    """How to prepare an input without Onward. They are written beside every export."""
    forward: Forward
    classes: list[str]

    @staticmethod
    @abstractmethod
    def restore(description: dict[str, Any], state_dict: dict[str, Tensor]) -> nn.Module:
        """The network, ready for inference. Its attribute `architecture` describes it."""

    @classmethod
    @abstractmethod
    def around(
        cls, forward: Forward, description: dict[str, Any], device: torch.device
    ) -> Self: ...

    @abstractmethod
    def example(self, count: int) -> Tensor:
        """A batch that `forward` takes, always the same, to trace and to check an export with."""

    @abstractmethod
    def classify(
        self, batches: Iterable[list[Any]], top_k: int = 1
    ) -> Iterator[tuple[list[Any], list[Outcome]]]:
        """Each batch of files with its outcomes."""

    @abstractmethod
    def predict(self, inputs: Any, /) -> list[Prediction]:
        """For callers of `onward.load`."""
