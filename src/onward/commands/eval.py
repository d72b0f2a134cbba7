"""`onward eval`."""

import logging
from dataclasses import replace
from pathlib import Path

from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.wiring.hardware import claim_device, local_size
from onward.commands.wiring.restoring import scoring_context, settings_for_scoring
from onward.commands.wiring.scoring import score
from onward.commands.wiring.task import build_parts
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import table
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.files import write_output
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.world import World

log = logging.getLogger(__name__)


def run(request: Request) -> None:
    paths = dict(request.paths)
    output, ckpt_path = paths.pop("output", None), paths.pop("ckpt_path", None) or "best"
    checkpoint = open_checkpoint(ckpt_path, paths.pop("run_dir", None))
    settings = settings_for_scoring(checkpoint, replace(request, paths=paths))
    run_together(_evaluate, (settings, checkpoint.path, output), local_size(settings))


def _evaluate(team: World, job: tuple[Settings, Path, str | None]) -> None:
    settings, path, output = job
    checkpoint = open_checkpoint(str(path))
    claim_device(settings, team)
    with explaining():
        parts = build_parts(settings, scoring_context(settings, checkpoint))
        metrics = score(settings, team, parts, checkpoint, ["val", "test"])
    if not metrics:
        raise UserError("There is nothing to score.", "Give the task a validation or a test split.")
    rows = [(name, f"{value:.4f}") for name, value in metrics.items()]
    log.info("%s, step %d:\n%s", path, checkpoint.step, table((), rows))
    if output and team.is_rank_zero:
        described = {
            key: parts.description[key] for key in ("classes", "counts") if key in parts.description
        }
        # Both flat and under `metrics`, where summary.json has them.
        write_output(
            Path(output),
            metrics
            | {"metrics": metrics, "checkpoint": str(path), "global_step": checkpoint.step}
            | described,
        )
