"""What a task gives `predict`, `export` and `onward.load`, and predicting for many files."""

from __future__ import annotations

import csv
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TextIO, TypeVar

from PIL.Image import Image

from onward.engine.errors import UserError
from onward.engine.text import as_text, printable
from onward.inference.answers import Answer
from onward.inference.answers import Prediction as Prediction

if TYPE_CHECKING:  # an ONNX export is opened without torch
    import torch
    from torch import Tensor, nn

    from onward.config.settings import Recall
    from onward.engine.hardware.world import World

Forward = Callable[["Tensor"], "Tensor"]
"""A network, or an exported program that stands for it."""
Item = TypeVar("Item")
NETWORK_ONLY = "network_only"
"""In a description. None if the module's `forward` is more than its network, and otherwise the
digest of the module's source file, for which that was found."""


Outcome = Answer | Exception
"""An exception says why that one input could not be used."""


class TooLarge(Exception):
    """An input is past a limit on its size."""


class Predictor(ABC):
    """A trained model without its Task, so that using one does not import Lightning.

    A `description` has the plain values `classes`, `preprocessing` and `architecture`, from
    `Task.describe`. The LightningModule keeps what is exported in its attribute `network`.
    """

    STEPS: ClassVar[tuple[str, ...]] = ()
    """How to prepare an input without Onward. They are written beside every export."""
    SCRIPT: ClassVar[Path] = Path(__file__).with_name("standalone.py")
    """It becomes the predict.py of an ONNX export."""
    forward: Forward
    classes: list[str]

    @property
    def answer(self) -> type[Answer]:
        return Prediction

    @property
    def decision(self) -> dict[str, Any] | None:
        """Its calibration and thresholds, as an export stores them."""
        return None

    @classmethod
    def steps(cls, description: dict[str, Any]) -> tuple[str, ...]:
        return cls.STEPS

    @classmethod
    def as_trained(
        cls, description: dict[str, Any], state_dict: dict[str, Tensor]
    ) -> dict[str, Any]:
        """`description`, with what training has learnt beside the network, such as thresholds."""
        return description

    @staticmethod
    @abstractmethod
    def restore(description: dict[str, Any], state_dict: dict[str, Tensor]) -> nn.Module:
        """The network, ready for inference. Its attribute `architecture` describes it.

        If the task's description has the key `network_only`, the architecture may be given the
        `model` settings as `module`. See `loading.trained_network`.
        """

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
    def predict(self, inputs: Any, /) -> list[Any]:
        """One `answer` an input, for callers of `onward.load`."""

    def checked_forward(self, batch: Tensor) -> Tensor:
        """The logits of a batch that `forward` takes, or an error if it gives none."""
        try:
            outputs = self.forward(batch)
        except NotImplementedError:  # a LightningModule without `forward`
            outputs = None
        return self.logits_in(outputs, len(batch))

    def logits_in(self, outputs: Any, count: int) -> Tensor:
        if getattr(logits := first_output(outputs), "shape", None) != (count, len(self.classes)):
            raise UserError(
                f"The model gives no logits of shape (batch, {len(self.classes)}).",
                "Return those from its `forward`, alone or as the first of several tensors. Or "
                "call the module yourself: onward.load(path).",
            )
        return logits

    def prepare(self, content: bytes, most_pixels: int) -> Any:
        """A request's file as `classify` takes it, or else the exception that says why not.

        `serve` calls it for each file apart, so that a slow or bad one holds up no batch.
        """
        return content

    def rejecting(self, share: float) -> Self:
        """The same, with answers that say `known`. It rejects about `share` of familiar inputs."""
        raise UserError(f"{type(self).__name__} cannot reject inputs.", "Leave reject= out.")

    def with_recall(self, recall: Recall) -> Self:
        """The same, with the thresholds for the setting `recall`. None keeps those that it has."""
        if recall:
            raise UserError(f"{type(self).__name__} sets no thresholds.", "Leave recall= out.")
        return self

    def operating_point(self) -> list[str]:
        """A sentence for each recall that it promises."""
        return []

    def overlay(self, file: str) -> Image:
        """The input under a heat map of what its answer rests on."""
        raise UserError(f"{type(self).__name__} draws no heat maps.", "Leave explain= out.")


def first_output(outputs: Any) -> Any:
    """The logits, where a `forward` returns several tensors."""
    while isinstance(outputs, tuple | list | dict) and outputs:
        outputs = next(iter(outputs.values() if isinstance(outputs, dict) else outputs))
    return outputs


def classify_together(
    classifier: Predictor, files: Iterable[str], world: World, batch_size: int, top_k: int
) -> Iterator[tuple[str, Outcome]]:
    """Each of the first rank's `files` once, in order. Every rank must consume this.

    Whole batches are dealt out, so a file has the same neighbours on any number of ranks.
    """
    rounds = in_batches(in_batches(files if world.is_rank_zero else (), batch_size), world.size)

    def own_batches() -> Iterator[list[Any]]:
        while batches := world.broadcast(next(rounds, None)):
            yield batches[world.rank] if world.rank < len(batches) else []

    for own in classifier.classify(own_batches(), top_k):
        for batch, outcomes in world.all_gather(own):
            yield from zip(map(str, batch), outcomes, strict=True)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


@dataclass
class Tally:
    named: int = 0
    unreadable: int = 0
    rejected: int = 0


def write_table(
    outcomes: Iterable[tuple[str, Outcome]],
    top_k: int,
    output: TextIO,
    escape: bool = False,
    answer: type[Answer] = Prediction,
    known: bool = False,
) -> Tally:
    """Columns `path`, then those of `answer`, `known` if asked for, and `error` if there is any.

    Rows wait in a temporary file, not in memory, until the header is known. `escape` is for rows
    that may reach a terminal.
    """
    header = ["path", *answer.columns(top_k), *["known"] * known]
    tally = Tally()
    with tempfile.TemporaryFile(
        "w+", encoding="utf-8", errors="backslashreplace", newline=""
    ) as spool:
        waiting = csv.writer(spool)
        for path, outcome in outcomes:
            if not isinstance(outcome, Exception):
                verdict = [str(outcome.known).lower()] if known else []
                waiting.writerow([as_text(path), *outcome.cells(), *verdict, ""])
                tally.rejected += known and not outcome.known
                tally.named += 1
            else:
                waiting.writerow([as_text(path), *[""] * len(header[1:]), as_text(str(outcome))])
                tally.unreadable += 1
        if tally.unreadable:
            header.append("error")
        spool.seek(0)
        for row in chain([header], csv.reader(spool)):
            row = list(map(printable, row)) if escape else row
            # With this line end, older Pythons leave a carriage return unquoted.
            quoting: Any = csv.QUOTE_ALL if "\r" in "".join(row) else csv.QUOTE_MINIMAL
            csv.writer(output, lineterminator="\n", quoting=quoting).writerow(row[: len(header)])
    return tally
