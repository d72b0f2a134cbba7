"""Scoring a fresh export beside its checkpoint, and choosing how to quantize it."""

import logging
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from onward.engine.errors import OnwardError, UserError
from onward.engine.files import digest
from onward.engine.text import table
from onward.inference.exports import as_predictor
from onward.inference.manifests import ExportManifest, data_digest, files_of, find_export
from onward.inference.onnx_program import save
from onward.inference.predictor import Predictor
from onward.launch.export_data import ExportData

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
    is_finite: bool


class ExportScores:
    """`finish` works on the export before it is put in place. `report` then speaks of it."""

    def __init__(self, data: ExportData, quantize: str | None, score: bool) -> None:
        self.checkpoint, self.trusted = data.checkpoint, data.request.trusted
        self.quantize, self.holdout = quantize, _scored_on(data, quantize) if score else None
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
        if not self.kept.is_finite:
            raise OnwardError(
                "The model answers NaN, so it was not kept.", "Export an earlier checkpoint."
            )
        replace(manifest, scores=self.kept.scores or None).write_beside(model)

    def report(self) -> None:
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
        return replace(manifest, quantization=self.kept.name)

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
            row = self._measure(name, model, self._opened(model, manifest))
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
        return as_predictor((model, manifest), torch.device("cpu"), self.trusted)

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
        output: Any = predictor.forward(sample)
        times.append(time.perf_counter() - started)
    return statistics.median(times), bool(output.isfinite().all())
