"""`onward doctor`. The rungs and their order are in wiring/examination.py."""

import logging
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onward.commands.config.compose import compose, overlay
from onward.commands.config.request import Request
from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.trust import refuse_unknown_targets
from onward.engine.diagnose.doctor import Broken, Doctor, Finding
from onward.engine.errors import UserError
from onward.engine.files import write_output

log = logging.getLogger(__name__)
MARGIN = "\n" + " " * 29


def run(request: Request) -> None:
    paths = dict(request.paths)
    output = paths.pop("output", None)
    ladder = Doctor(_show)
    with suppress(Broken), ladder.checking("settings"):
        _examine(ladder, replace(request, paths=paths))
    broken = next((finding for finding in ladder.findings if finding.severity == "error"), None)
    warnings = sum(finding.severity == "warning" for finding in ladder.findings)
    if output:
        write_output(
            Path(output),
            {
                "status": "error" if broken else "warning" if warnings else "ok",
                "first_broken": broken.check if broken else None,
                "findings": [asdict(finding) for finding in ladder.findings],
                "traceback": ladder.crash and "".join(traceback.format_exception(ladder.crash)),
            },
        )
    if broken:
        raise UserError(f"The first rung that breaks: {broken.check}. {broken.cause}", broken.fix)
    log.info("No rung breaks; %s.", f"{warnings} warning(s)" if warnings else "nothing to warn of")


def _examine(ladder: Doctor, request: Request) -> None:
    start = _starting_point(request)
    settings = _saved_settings(start, request) if start else compose(request)
    from onward.commands.wiring import examination  # slow, so typing errors are told first

    (examination.replay if "batches" in start else examination.examine)(ladder, settings, start)


def _starting_point(request: Request) -> dict[str, Any]:
    """A kept step, a checkpoint, or nothing."""
    if path := request.paths.get("replay"):
        from onward.engine.diagnose.incident import read_kept

        return read_kept(Path(path)) | {"folder": Path(path).absolute().parent.parent}
    if path := request.paths.get("ckpt_path"):
        from onward.engine.checkpoint.store import open_checkpoint

        checkpoint = open_checkpoint(path, request.paths.get("run_dir"), prefer="last")
        weights = checkpoint.contents["state_dict"]
        return checkpoint.ours | {"state_dict": weights, "folder": checkpoint.run_folder}
    return {}


def _saved_settings(start: dict[str, Any], request: Request) -> Settings:
    """The run's own on one device of this machine, with what was typed on top."""
    defaults = compose(Request("doctor"))
    saved = Settings(start["settings"] | {key: defaults[key] for key in ("doctor", "replay")})
    trainer = saved["trainer"]
    devices = trainer["devices"] if isinstance(trainer["devices"], int) else len(trainer["devices"])
    trainer["accumulate_grad_batches"] *= devices * trainer["num_nodes"]
    trainer.update(devices=1, num_nodes=1)
    if "trainer.accelerator" in saved["resolved"]:
        trainer["accelerator"] = AUTO
    settings = overlay(saved, request)
    refuse_unknown_targets(settings, request)
    return settings


def _show(finding: Finding) -> None:
    """An error is told in full at the end."""
    text = "" if finding.severity == "error" else finding.cause
    text += f"\nFix: {finding.fix}" if finding.severity == "warning" else ""
    line = f"{finding.severity:9}{finding.check:20}{text.replace(chr(10), MARGIN)}"
    log.info("%s", line.rstrip())
