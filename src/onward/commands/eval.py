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
from onward.config.settings import CheckpointOptions, Recall, Settings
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
from onward.task import Conclusion, Findings

log = logging.getLogger(__name__)
EXAMPLES = {"output": "scores.json", "report": "field.html", "predictions": "field.csv"}
Files = dict[str, Path]


class EvalOptions(CheckpointOptions):
    report: str | None = None
    predictions: str | None = None
    by: str | None = None
    recall: Recall = None


def run(request: Request) -> None:
    options, rest = split_options(EvalOptions, request)
    saved, export = open_model(options.ckpt_path or "best", options.run_dir), None
    if not isinstance(saved, Checkpoint):
        export, origin = saved, find_origin(saved, options.run_dir)
        if reads_files(export, request.trusted):
            return _evaluate_predictor(export, origin, options, rest)
        saved = with_exported_weights(export, origin)
    config = scoring_settings(saved, rest)
    if options.recall is not None:
        config = config.updated({"recall": options.recall})
    job = config, saved.path, export, _files(options, config, saved, export), options.by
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


def _evaluate(world: World, job: tuple[Settings, Path, Export | None, Files, str | None]) -> None:
    config, path, export, files, by = job
    checkpoint = open_checkpoint(str(path))
    if export:
        checkpoint, path = with_exported_weights(export, checkpoint), export[0]
    claim_device(config, world)
    with explaining():
        parts = scoring_parts(config, checkpoint)
        recorder = parts.task.recorder(parts.data) if by or files.keys() - {"output"} else None
        if recorder and by:
            recorder.group_by(by)
        callbacks = [recorder] if recorder else []
        metrics = parts.score(world, checkpoint, ["val", "test"], callbacks=callbacks)
    conclusion = _required(parts.task.conclude(parts.data, parts.model, metrics))
    if not world.is_rank_zero:
        return
    facts = {"checkpoint": str(path), "global_step": checkpoint.step}
    kept = ("classes", "counts", "effective_counts")
    facts |= {key: value for key, value in parts.description.items() if key in kept}
    find = partial(recorder.findings, parts.model, checkpoint.step) if recorder else None
    _write(conclusion, facts, config.to_dict(), files, find)


def _evaluate_predictor(
    export: Export, origin: Checkpoint | None, options: EvalOptions, rest: Request
) -> None:
    """In one process, and on whole splits, as there is no Trainer."""
    task, step = task_for(export, origin, rest), export[1].source["step"]
    files = _files(options, task.config, origin, export)
    claim_device(task.config.on_one_device(), World())
    device = "cpu" if export[1].format == "onnx" else task.config.trainer.accelerator
    predictor = as_predictor(unmasked(export, rest), device, rest.trusted)
    predictor, holdout = predictor.with_recall(options.recall), task.holdout()
    if options.by:
        holdout.group_by(options.by)
    metrics: dict[str, float] = {}
    for split in filter(holdout.counts.get, ("val", "test")):
        metrics |= holdout.score(predictor, split)
    conclusion = _required(holdout.conclude(predictor, dict(sorted(metrics.items()))))
    facts: dict[str, Any] = {"checkpoint": str(export[0]), "global_step": step}
    facts |= {"classes": predictor.classes, "counts": holdout.counts}
    facts |= {"effective_counts": holdout.effective_counts} if holdout.effective_counts else {}
    settings = {"data": task.config.data.to_dict()}  # no Trainer limits these scores
    is_wanted = options.by or files.keys() - {"output"}
    find = partial(holdout.findings, predictor, step) if is_wanted else None
    _write(conclusion, facts, settings, files, find)


def _required(conclusion: Conclusion) -> Conclusion:
    if not conclusion.metrics:
        raise UserError(
            "There is nothing to score.",
            "Give data with a validation or a test split, or name other data as data.root.",
        )
    return conclusion


def _write(
    conclusion: Conclusion,
    facts: dict[str, Any],
    settings: dict[str, Any],
    files: Files,
    find: Callable[[], Findings] | None,
) -> None:
    metrics = conclusion.metrics
    facts = {"metrics": metrics} | facts | conclusion.facts
    intervals = intervals_of(facts, settings)
    prefix = "val/" if conclusion.is_other_data else ""  # these images validated nothing
    rows = [(name.removeprefix(prefix), f"{value:.4f}") for name, value in metrics.items()]
    named = {name.removeprefix(prefix): interval for name, interval in intervals.items()}
    lines = [table((), rows), *in_words(named), *conclusion.lines]
    log.info("%s, step %d:\n%s", facts["checkpoint"], facts["global_step"], "\n".join(lines))
    findings = find() if find else Findings({}, {})
    if findings.summary:
        log.info("%s", findings.summary)
    if "output" in files:  # both flat and as summary.json has them
        write_output(files["output"], metrics | facts | findings.facts)
    if "predictions" in files:
        write_rows(files["predictions"], findings.tables["predictions"], "predictions")
        log.info("Predictions: %s", files["predictions"])
    if "report" in files:
        page = {"summary": facts, "intervals": intervals, "is_other_data": conclusion.is_other_data}
        write_findings(files["report"], "report", settings, **findings.page | page)
        log.info("Report: %s", files["report"])
