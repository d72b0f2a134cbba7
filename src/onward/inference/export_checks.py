"""Comparing a fresh export with its checkpoint on the run's data, scoring it, and quantizing it."""

import inspect
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from onward.config.request import Request
from onward.config.settings import Settings
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.console import silenced
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import digest
from onward.engine.global_state import global_state_kept
from onward.engine.text import table
from onward.inference.example_inputs import Example
from onward.inference.loading import as_predictor
from onward.inference.manifests import ExportManifest, data_digest, files_of, find_export
from onward.inference.onnx_program import save
from onward.inference.predictor import Predictor, first_output

if TYPE_CHECKING:  # Lightning is imported late, as exports of tensors do without it
    from onward.building import ModelAndData
    from onward.task import Holdout

COMPARED_SAMPLES = 64
COMPARED_BATCHES = 4  # of the user's loader, each cut to its share of the samples
STEPS = {"val": "validation_step", "train": "training_step"}

log = logging.getLogger(__name__)
MOST_SCORED = 2000
CALIBRATION_SAMPLES = 256
POINT = 0.01 + 1e-6  # with room for rounding: one sample of a hundred is no more than a point
TIMED_CALLS = 15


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
        from onward.building import bare_task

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
        from onward.building import scoring_parts
        from onward.inference.rebuilding import ON_THE_CPU

        found: list[Example] = []
        with (
            self._if_possible(Exception),
            global_state_kept(),
            silenced(),
        ):  # it runs the user's code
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
        from onward.config.checking import scoring_settings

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


def _real_inputs(parts: "ModelAndData") -> Iterator[list[dict[str, Tensor]]]:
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


@dataclass(frozen=True)
class Row:
    name: str
    size: int
    scores: dict[str, float]
    seconds: float
    """For one sample."""
    is_finite: bool


class ExportScores:
    """`finish` works on the export before it is put in place. `report` then speaks of it."""

    def __init__(self, data: ExportData, quantize: str | None, score: bool) -> None:
        self.checkpoint, self.trusted = data.checkpoint, data.request.trusted
        self.quantize, self.holdout = quantize, _scored_on(data, quantize) if score else None
        self.rows: list[Row] = []
        self.kept: Row | None = None
        self.model: Predictor | None = None
        """The one that was exported, or the quantized one that was tried last."""

    def finish(self, model: Path, original: Predictor) -> None:
        self.model = original
        if not (self.holdout or self.quantize):
            return
        _, manifest = find_export(model) or (None, None)
        assert isinstance(manifest, ExportManifest)
        self._measure("checkpoint", self.checkpoint.path, original)
        if self.quantize:
            manifest = self._quantize(model, manifest)
        else:
            self.kept = self._measure(manifest.format, model, self._opened(model, manifest))
        assert self.kept
        if not self.kept.is_finite:
            raise OnwardError(
                "The model answers NaN, so it was not kept.", "Export an earlier checkpoint."
            )
        replace(manifest, scores=self.kept.scores or None).write_beside(model)

    def report(self) -> None:
        for line in self.model.operating_point() if self.model else ():
            log.info("%s", line)
        if not self.kept:
            return
        log.info("%s", self._table())
        log.info("Latency is for one sample, on %d CPU threads.", torch.get_num_threads())
        if not self.holdout:
            log.warning(
                "It is not scored, so what quantize=%s costs in accuracy is not known.",
                self.quantize,
            )
            return
        count = min(self.holdout.counts["val"], MOST_SCORED)
        log.info("Both are scored on the same %d validation samples.", count)
        if self.quantize and not self.kept.name.startswith(self.quantize):
            log.warning(
                "Every %s method loses more than a point of %s, so the export has %s.",
                self.quantize,
                self.holdout.headline,
                self.kept.name,
            )
        elif (loss := self._loss(self.kept)) > POINT:
            log.warning(
                "The export loses %.1f points of %s. To keep them, export with format=safetensors.",
                100 * loss,
                self.holdout.headline,
            )

    def _quantize(self, model: Path, manifest: ExportManifest) -> ExportManifest:
        with tempfile.TemporaryDirectory(dir=model.parent) as aside:
            for file in files_of(model):
                file.rename(Path(aside, file.name))
            self.kept = self._first_within_a_point(Path(aside, model.name), model, manifest)
        if not self.kept:
            raise OnwardError(
                f"With quantize={self.quantize} no method comes within a point of the checkpoint, "
                f"so nothing was kept:\n{self._table()}",
                "Use format=onnx without quantize=. For a smaller file, train a smaller model.",
            )
        if self.holdout and manifest.references:
            references = self.holdout.references(self._opened(model, manifest), MOST_SCORED)
            manifest = replace(manifest, references=references)
        manifest = replace(manifest, sha256=digest(model), data_sha256=data_digest(model))
        assert self.model
        if self.model.operating_point() and self.model.decision == manifest.decision:
            raise UserError(
                "Quantizing moves the scores, and without the run's own validation images the "
                "thresholds for its recall cannot be set again.",
                "Leave quantize= out, or add recall=false to export it with no promise.",
            )
        return replace(manifest, quantization=self.kept.name, decision=self.model.decision)

    def _first_within_a_point(
        self, whole: Path, model: Path, manifest: ExportManifest
    ) -> Row | None:
        """Writes `whole` to `model` by one method after another."""
        import onnx

        from onward.inference.quantizing import methods

        inputs = self.holdout.training_inputs(CALIBRATION_SAMPLES) if self.holdout else ()
        batches = [batch.contiguous().numpy() for batch in inputs]
        layout = onnx.load(whole, load_external_data=False)
        for name, method in methods(layout, str(self.quantize), batches).items():
            save(method(onnx.load(whole)), model)
            opened = self._opened(model, manifest)
            self.model = quantized = self.holdout.recalibrated(opened) if self.holdout else opened
            row = self._measure(name, model, quantized)
            if row.is_finite and self._loss(row) <= POINT:
                return row
        return None

    def _table(self) -> str:
        shown = [self.holdout.headline] if self.holdout else []
        lines = [
            (
                row.name
                + " (kept)" * (row is self.kept and len(self.rows) > 2)
                + " (answers NaN)" * (not row.is_finite),
                f"{row.size / 1e6:.1f} MB",
                *(f"{row.scores[name]:.4f}" for name in shown),
                f"{row.seconds * 1000:.1f} ms",
            )
            for row in self.rows
        ]
        return table(("model", "size", *shown, "latency"), lines)

    def _opened(self, model: Path, manifest: ExportManifest) -> Predictor:
        return as_predictor((model, manifest), "cpu", self.trusted)

    def _measure(self, name: str, path: Path, predictor: Predictor) -> Row:
        scores = self.holdout.score(predictor, "val", MOST_SCORED) if self.holdout else {}
        size = sum(
            file.stat().st_size for file in (*files_of(path), *path.rglob("*")) if file.is_file()
        )
        self.rows.append(Row(name, size, scores, *_trial(predictor)))
        return self.rows[-1]

    def _loss(self, row: Row) -> float:
        if not self.holdout:
            return 0
        return self.rows[0].scores[self.holdout.headline] - row.scores[self.holdout.headline]


def _scored_on(data: ExportData, quantize: str | None) -> "Holdout | None":
    if data.holdout and data.holdout.counts.get("val"):
        return data.holdout
    problem = data.problem or "The data has no validation split."
    if quantize:
        raise UserError(
            f"quantize={quantize} can cost accuracy, and the export cannot be scored: {problem}",
            "Name validation data with data.root=FOLDER. score=false writes the file unscored.",
        )
    if data.holdout:  # as after a cross-validation
        log.info("The export is not scored, as its run has no validation images.")
        return None
    log.warning(
        "The export is not scored: %s\nAdd data.root=FOLDER if the data has moved, or score=false.",
        problem,
    )
    return None


@torch.inference_mode()
def _trial(predictor: Predictor) -> tuple[float, bool]:
    """The median time for one sample, and whether the answer is finite."""
    sample, times = predictor.example(1), []
    for _ in range(TIMED_CALLS):
        started = time.perf_counter()
        output = first_output(predictor.forward(sample))
        times.append(time.perf_counter() - started)
    return statistics.median(times), bool(output.isfinite().all())
