"""The run's own data, on which a fresh export is compared with its checkpoint, and scored."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from onward.config.request import Request
from onward.config.settings import Settings
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.console import silenced
from onward.engine.errors import OnwardError, UserError
from onward.inference.example_inputs import Example
from onward.launch.host import host_unchanged

if TYPE_CHECKING:  # Lightning is imported late, as exports of tensors do without it
    from onward.launch.parts import Parts
    from onward.task import Holdout

COMPARED_SAMPLES = 64
COMPARED_BATCHES = 4  # of the user's loader, each cut to its share of the samples
STEPS = {"val": "validation_step", "train": "training_step"}


class ExportData:
    """Nothing is read until it is asked for."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        """`request` has the `data.*` settings that were typed."""
        self.checkpoint, self.request = checkpoint, request
        self.problem = ""
        """Why the data cannot be had."""
        self.samples = 0
        """How many have been handed out for the comparison."""

    @cached_property
    def holdout(self) -> "Holdout | None":
        from onward.launch.tasks import bare_task

        with self._if_possible(UserError):
            return bare_task(self._settings(), self.checkpoint).holdout()
        return None

    def batches(self) -> Iterator[Tensor]:
        """For a Predictor's `forward`."""
        for batch in self.holdout.training_inputs(COMPARED_SAMPLES) if self.holdout else ():
            self.samples += len(batch)
            yield batch

    def examples(self, module: nn.Module, example: Example) -> list[Example]:
        """For the `forward` of the user's module: `example`, with the values of real batches."""
        from onward.launch.rebuilding import ON_THE_CPU
        from onward.launch.tasks import scoring_parts

        found: list[Example] = []
        with self._if_possible(Exception), host_unchanged(), silenced():  # it runs the user's code
            parts = scoring_parts(self._settings().updated(ON_THE_CPU), self.checkpoint)
            parts.load(self.checkpoint)
            for given in _real_inputs(parts):
                filled = (_filled(example, module, tensors) for tensors in given)
                found += islice((one for one in filled if one and not one.failure(module)), 1)
            if not found:
                self.problem = "No tensor of its batches has the shape of the example's."
        self.samples = sum(one.batch_size or 1 for one in found)
        return found

    def coverage(self) -> str:
        """What the comparison has rested on, to end a sentence with."""
        if self.samples:
            count = f"{self.samples} sample{'s' * (self.samples > 1)}"
            return f"on made-up inputs and on {count} of the run's data."
        problem = self.problem or "It has no training or validation samples."
        return f"on made-up inputs. It was not compared on the run's data: {problem}"

    def _settings(self) -> Settings:
        from onward.launch.tasks import scoring_settings

        with silenced():  # a precision for this machine, say, which no export uses
            return scoring_settings(self.checkpoint, self.request)

    @contextmanager
    def _if_possible(self, failure: type[Exception]) -> Iterator[None]:
        try:
            yield
        except failure as error:
            self.problem = error.cause if isinstance(error, OnwardError) else f"{error!r:.300}"
            if self.request.paths:  # the user has named the data
                fix = error.fix if isinstance(error, OnwardError) else "Check the data.* settings."
                raise UserError(self.problem, fix) from error


class _AtForward(BaseException):
    """Ends a step when it calls `forward`, past any `except Exception` of the user's."""


def _real_inputs(parts: "Parts") -> Iterator[list[dict[str, Tensor]]]:
    """For each batch: what its step gives `forward`, and the batch's own tensors."""
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.model_helpers import is_overridden

    data, model = parts.data, parts.model.eval()
    has_val = is_overridden("val_dataloader", data) and is_overridden(STEPS["val"], model)
    split = "val" if has_val and parts.description.get("counts", {}).get("val") != 0 else "train"
    loaders = getattr(data, f"{split}_dataloader")()
    if not isinstance(loaders, CombinedLoader):
        loaders = CombinedLoader(loaders, "sequential" if split == "val" else "max_size_cycle")
    for batch, number, loader in islice(loaders, COMPARED_BATCHES):
        for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
            batch = getattr(data if is_overridden(hook, data) else model, hook)(batch, loader)
        called = _given_to_forward(model, getattr(model, STEPS[split]), (batch, number, loader))
        yield [called, dict(tensors_in(batch))]


def _given_to_forward(model: nn.Module, step: Any, arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """Empty if the step does not get there. Many call the module's layers directly."""
    forward, given = model.forward, {}

    def stop(*args: Any, **kwargs: Any) -> None:
        given.update(Example(args, kwargs).named_tensors(forward))
        raise _AtForward

    vars(model)["forward"] = stop
    with torch.no_grad(), suppress(_AtForward, Exception):
        step(*arguments[: len(inspect.signature(step).parameters)])
    vars(model)["forward"] = forward
    return given


def _filled(example: Example, module: nn.Module, real: dict[str, Tensor]) -> Example | None:
    """Each of its tensors is exchanged for a real one that fits, one of the same name first."""
    rows = next((len(tensor) for tensor in real.values() if tensor.ndim), 1)
    example = example.resized(min(rows, COMPARED_SAMPLES // COMPARED_BATCHES))
    own, unused = example.named_tensors(module.forward), dict(real)
    for name in sorted(own, key=lambda name: name not in real):
        for other in sorted(unused, key=name.__ne__):
            if (fitted := _fitted(unused[other], own[name])) is not None:
                own[name] = fitted
                del unused[other]
                break
    values = iter(own.values())
    filled = replace(example.mapped(lambda _: next(values)), is_real=True)
    return filled if len(unused) < len(real) else None


def _fitted(real: Tensor, wanted: Tensor) -> Tensor | None:
    """The first rows of `real`, or its first sample, if they have the shape of `wanted`."""
    if real.is_floating_point() != wanted.is_floating_point():
        return None
    parts = [real[: len(wanted)], real[0]] if real.ndim and wanted.ndim and len(real) else [real]
    for part in parts:
        is_flattened = wanted.ndim <= 2 < part.ndim and part.numel() == wanted.numel()
        if part.shape == wanted.shape or is_flattened:
            return part.reshape(wanted.shape).to(wanted.dtype).contiguous()
    return None
