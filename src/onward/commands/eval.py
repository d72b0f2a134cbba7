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
from onward.engine.outputs import check_output, paths_in, write_output
from onward.engine.text import table
from onward.launch.hardware import claim_device
from onward.launch.tasks import scoring_parts, scoring_settings

log = logging.getLogger(__name__)


def run(request: Request) -> None:
    options, rest = split_options(CheckpointOptions, request)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    config = scoring_settings(checkpoint, rest)
    inputs = [str(checkpoint.path), *paths_in(checkpoint.settings), *paths_in(config.to_dict())]
    output = check_output(options.output, inputs, "scores.json") if options.output else None
    run_together(_evaluate, (config, checkpoint.path, output), config.trainer.local_size)


def _evaluate(world: World, job: tuple[Settings, Path, Path | None]) -> None:
    config, path, output = job
    checkpoint = open_checkpoint(str(path))
    claim_device(config, world)
    with explaining():
        parts = scoring_parts(config, checkpoint)
        metrics = parts.score(world, checkpoint, ["val", "test"])
    if not metrics:
        raise UserError("There is nothing to score.", "Give the task a validation or a test split.")
    rows = [(name, f"{value:.4f}") for name, value in metrics.items()]
    log.info("%s, step %d:\n%s", path, checkpoint.step, table((), rows))
    if output and world.is_rank_zero:
        facts = {"metrics": metrics, "checkpoint": str(path), "global_step": checkpoint.step}
        facts |= {key: v for key, v in parts.description.items() if key in ("classes", "counts")}
        write_output(output, metrics | facts)  # both flat and as summary.json has them
