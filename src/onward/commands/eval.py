"""`onward eval`: score a checkpoint or an export, on its own data or on other data."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from onward.building import scoring_parts
from onward.config.checking import scoring_settings
from onward.config.compose import split_options
from onward.config.hardware import claim_device
from onward.config.request import Request
from onward.config.settings import CheckpointOptions, Settings
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.world import World
from onward.engine.intervals import in_words, intervals_of
from onward.engine.outputs import check_output, paths_in, write_output, write_rows
from onward.engine.report.page import write_findings
from onward.engine.text import table
from onward.inference.export_origin import find_origin, task_for, with_exported_weights
from onward.inference.loading import as_predictor, open_model, reads_files, unmasked
from onward.inference.manifests import Export, files_of, manifest_of
from onward.task import Findings

log = logging.getLogger(__name__)
EXAMPLES = {"output": "scores.json", "report": "field.html", "predictions": "field.csv"}
Files = dict[str, Path]


class EvalOptions(CheckpointOptions):
    report: str | None = None
    predictions: str | None = None


def run(request: Request) -> None:
    options, rest = split_options(EvalOptions, request)
    saved, export = open_model(options.ckpt_path or "best", options.run_dir), None
    if not isinstance(saved, Checkpoint):
        export, origin = saved, find_origin(saved, options.run_dir)
        if reads_files(export, request.trusted):
            return _evaluate_predictor(export, origin, options, rest)
        saved = with_exported_weights(export, origin)
    config = scoring_settings(saved, rest)
    job = config, saved.path, export, _files(options, config, saved, export)
    return run_together(_evaluate, job, config.trainer.local_size)


def _files(
    options: EvalOptions, config: Settings, checkpoint: Checkpoint | None, export: Export | None
) -> Files:
    inputs: list[str | Path] = [*paths_in(config.to_dict())]
    inputs += [checkpoint.path, *paths_in(checkpoint.settings)] if checkpoint else []
    inputs += [*files_of(export[0]), manifest_of(export[0])] if export else []
    files = {
        key: check_output(name, inputs, example, key)
        for key, example in EXAMPLES.items()
        if (name := getattr(options, key))
    }
    if len(set(files.values())) < len(files):
        raise UserError(f"Two of {', '.join(files)} name one file.", "Give each its own.")
    return files


def _evaluate(world: World, job: tuple[Settings, Path, Export | None, Files]) -> None:
    config, path, export, files = job
    checkpoint = open_checkpoint(str(path))
    if export:
        checkpoint, path = with_exported_weights(export, checkpoint), export[0]
    claim_device(config, world)
    with explaining():
        parts = scoring_parts(config, checkpoint)
        recorders = [parts.task.recorder(parts.data)] if files.keys() - {"output"} else []
        metrics = parts.score(world, checkpoint, ["val", "test"], callbacks=recorders)
    if not metrics:
        raise UserError("There is nothing to score.", "Give the task a validation or a test split.")
    if not world.is_rank_zero:
        return
    facts = {"metrics": metrics, "checkpoint": str(path), "global_step": checkpoint.step}
    kept = ("classes", "counts", "effective_counts")
    facts |= {key: value for key, value in parts.description.items() if key in kept}
    _write(
        facts, config.to_dict(), files, lambda: recorders[0].findings(parts.model, checkpoint.step)
    )


def _evaluate_predictor(
    export: Export, origin: Checkpoint | None, options: EvalOptions, rest: Request
) -> None:
    """In one process, and on whole splits, as there is no Trainer."""
    task, step = task_for(export, origin, rest), export[1].source["step"]
    files = _files(options, task.config, origin, export)
    claim_device(task.config.on_one_device(), World())
    device = "cpu" if export[1].format == "onnx" else task.config.trainer.accelerator
    predictor, holdout = (
        as_predictor(unmasked(export, rest), device, rest.trusted),
        task.holdout(),
    )
    metrics: dict[str, float] = {}
    for split in filter(holdout.counts.get, ("val", "test")):
        metrics |= holdout.score(predictor, split)
    if not metrics:
        raise UserError(
            "There is nothing to score.", "Give data with a validation or a test split."
        )
    facts: dict[str, Any] = {"metrics": dict(sorted(metrics.items())), "checkpoint": str(export[0])}
    facts |= {"global_step": step, "classes": predictor.classes, "counts": holdout.counts}
    facts |= {"effective_counts": holdout.effective_counts} if holdout.effective_counts else {}
    settings = {"data": task.config.data.to_dict()}  # no Trainer limits these scores
    _write(facts, settings, files, partial(holdout.findings, predictor, step))


def _write(
    facts: dict[str, Any], settings: dict[str, Any], files: Files, find: Callable[[], Findings]
) -> None:
    metrics, intervals = facts["metrics"], intervals_of(facts, settings)
    rows = [(name, f"{value:.4f}") for name, value in metrics.items()]
    lines = [table((), rows), *in_words(intervals)]
    log.info("%s, step %d:\n%s", facts["checkpoint"], facts["global_step"], "\n".join(lines))
    if "output" in files:
        write_output(files["output"], metrics | facts)  # both flat and as summary.json has them
    if not files.keys() - {"output"}:
        return
    findings = find()
    if "predictions" in files:
        write_rows(files["predictions"], findings.tables["predictions"], "predictions")
        log.info("Predictions: %s", files["predictions"])
    if "report" in files:
        page = findings.page | {"summary": facts, "intervals": intervals}
        write_findings(files["report"], "report", settings, **page)
        log.info("Report: %s", files["report"])
