"""Scoring a fresh export beside its checkpoint, and choosing how to quantize it."""

import logging
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from onward.config.request import Request
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.console import silenced
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import digest
from onward.engine.text import table
from onward.inference.exports import as_predictor
from onward.inference.manifests import ExportManifest, find_export
from onward.inference.predictor import Predictor

if TYPE_CHECKING:
    from onward.task import Holdout

log = logging.getLogger(__name__)
MOST_SCORED = 2000
CALIBRATION_SAMPLES = 256
POINT = 0.01 + 1e-6  # with room for rounding: one sample of a hundred is no more than a point
TIMED_CALLS = 15


@dataclass(frozen=True)
class Row:
    name: str
    size: int
    scores: dict[str, float]
    seconds: float
    """For one sample."""


class ExportScores:
    """`finish` works on the export before it is put in place. `report` then speaks of it."""

    def __init__(
        self, checkpoint: Checkpoint, request: Request, quantize: str | None, score: bool
    ) -> None:
        """`request` has the `data.*` settings that were typed."""
        self.checkpoint, self.trusted, self.quantize = checkpoint, request.trusted, quantize
        self.holdout = _holdout(checkpoint, request) if score else None
        self.rows: list[Row] = []
        self.kept: Row | None = None

    def finish(self, model: Path, original: Predictor) -> None:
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
        replace(manifest, scores=self.kept.scores or None).write_beside(model)

    def report(self) -> None:
        if not self.kept:
            return
        shown = [self.holdout.headline] if self.holdout else []
        lines = [
            (
                row.name + " (kept)" * (row is self.kept and len(self.rows) > 2),
                f"{row.size / 1e6:.1f} MB",
                *(f"{row.scores[name]:.4f}" for name in shown),
                f"{row.seconds * 1000:.1f} ms",
            )
            for row in self.rows
        ]
        log.info("%s", table(("model", "size", *shown, "latency"), lines))
        log.info("Latency is for one sample, on %d CPU threads.", torch.get_num_threads())
        if not self.holdout:
            log.warning("What quantize=%s costs in accuracy is not known.", self.quantize)
            return
        count = min(self.holdout.counts["val"], MOST_SCORED)
        log.info("Both are scored on the same %d validation samples.", count)
        if (loss := self._loss(self.kept)) > POINT:
            others = {"int8": "quantize=fp16, or no quantize=", "fp16": "no quantize="}
            log.warning(
                "The export loses %.1f points of %s. To keep them, export with %s. For a smaller "
                "file, train a smaller model.",
                100 * loss,
                self.holdout.headline,
                others.get(str(self.quantize), "format=safetensors"),
            )

    def _quantize(self, model: Path, manifest: ExportManifest) -> ExportManifest:
        """Keeps the first method that loses at most a point, or else the one that loses least."""
        import onnx

        from onward.inference.quantizing import methods

        whole, tried = model.read_bytes(), {}
        inputs = self.holdout.training_inputs(CALIBRATION_SAMPLES) if self.holdout else ()
        batches = [batch.contiguous().numpy() for batch in inputs]
        for name, method in methods(onnx.load(model), str(self.quantize), batches).items():
            tried[name] = method(onnx.load_from_string(whole)).SerializeToString()
            model.write_bytes(tried[name])
            if self._loss(self._measure(name, model, self._opened(model, manifest))) <= POINT:
                break
        self.kept = min(self.rows[1:], key=self._loss)
        model.write_bytes(tried[self.kept.name])
        if self.holdout and manifest.references:
            references = self.holdout.references(self._opened(model, manifest), MOST_SCORED)
            manifest = replace(manifest, references=references)
        return replace(manifest, sha256=digest(model), quantization=self.kept.name)

    def _opened(self, model: Path, manifest: ExportManifest) -> Predictor:
        return as_predictor((model, manifest), torch.device("cpu"), self.trusted)

    def _measure(self, name: str, path: Path, predictor: Predictor) -> Row:
        scores = self.holdout.score(predictor, "val", MOST_SCORED) if self.holdout else {}
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        self.rows.append(Row(name, size, scores, _latency(predictor, name)))
        return self.rows[-1]

    def _loss(self, row: Row) -> float:
        if not self.holdout:
            return 0
        return self.rows[0].scores[self.holdout.headline] - row.scores[self.holdout.headline]


def _holdout(checkpoint: Checkpoint, request: Request) -> "Holdout | None":
    from onward.launch.tasks import bare_task, scoring_settings  # it imports Lightning

    try:
        with silenced():  # a precision for this machine, say, which no export uses
            config = scoring_settings(checkpoint, request)
        holdout = bare_task(config, checkpoint).holdout()
        if not holdout.counts.get("val"):
            raise UserError("The data has no validation split.", "Give other data.")
    except UserError as error:
        if request.paths:  # the user has named the data
            raise
        log.warning(
            "The export is not scored: %s\nAdd data.root=FOLDER if the data has moved, or "
            "score=false.",
            error.cause,
        )
        return None
    return holdout


@torch.inference_mode()
def _latency(predictor: Predictor, name: str) -> float:
    sample, times = predictor.example(1), []
    for _ in range(TIMED_CALLS):
        started = time.perf_counter()
        output: Any = predictor.forward(sample)
        times.append(time.perf_counter() - started)
    if not output.isfinite().all():
        raise OnwardError(
            f"The {name} model answers NaN, so it was not kept.", "Export it without quantize=."
        )
    return statistics.median(times)
