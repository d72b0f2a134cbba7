"""`onward eval`: score a checkpoint again, on its own data or on other data."""

import logging
from pathlib import Path

from onward.config.compose import split_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions, Settings
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.world import World
from onward.engine.intervals import in_words, intervals_of
from onward.engine.outputs import check_output, paths_in, write_output, write_rows
from onward.engine.report.page import write_findings
from onward.engine.text import table
from onward.launch.hardware import claim_device
from onward.launch.tasks import scoring_parts, scoring_settings

log = logging.getLogger(__name__)
EXAMPLES = {"output": "scores.json", "report": "field.html", "predictions": "field.csv"}


class EvalOptions(CheckpointOptions):
    report: str | None = None
    predictions: str | None = None


def run(request: Request) -> None:
    options, rest = split_options(EvalOptions, request)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    config = scoring_settings(checkpoint, rest)
    inputs = [str(checkpoint.path), *paths_in(checkpoint.settings), *paths_in(config.to_dict())]
    files = {
        key: check_output(name, inputs, example, key)
        for key, example in EXAMPLES.items()
        if (name := getattr(options, key))
    }
    if len(set(files.values())) < len(files):
        raise UserError(f"Two of {', '.join(files)} name one file.", "Give each its own.")
    run_together(_evaluate, (config, checkpoint.path, files), config.trainer.local_size)


def _evaluate(world: World, job: tuple[Settings, Path, dict[str, Path]]) -> None:
    config, path, files = job
    checkpoint = open_checkpoint(str(path))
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
    facts |= {key: v for key, v in parts.description.items() if key in ("classes", "counts")}
    intervals = intervals_of(facts, config.to_dict())
    rows = [(name, f"{value:.4f}") for name, value in metrics.items()]
    lines = [table((), rows), *in_words(intervals)]
    log.info("%s, step %d:\n%s", path, checkpoint.step, "\n".join(lines))
    if "output" in files:
        write_output(files["output"], metrics | facts)  # both flat and as summary.json has them
    for recorder in recorders:
        findings = recorder.findings(parts.model, checkpoint.step)
        if "predictions" in files:
            write_rows(files["predictions"], findings.tables["predictions"], "predictions")
            log.info("Predictions: %s", files["predictions"])
        if "report" in files:
            page = findings.page | {"summary": facts, "intervals": intervals}
            write_findings(files["report"], "report", **page)
            log.info("Report: %s", files["report"])
