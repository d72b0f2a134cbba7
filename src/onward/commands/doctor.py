"""`onward doctor`. The checks and their order are in doctor_checks.py."""

import logging
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from onward import doctor_checks
from onward.config.checking import checked, for_new_run, restored, task_class
from onward.config.compose import compose, split_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.settings import Settings
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.doctor import Broken, Doctor, Finding
from onward.engine.diagnose.incident import read_kept
from onward.engine.errors import NotASetting, UserError
from onward.engine.outputs import check_output, paths_in, write_output
from onward.engine.secrets import redacted

log = logging.getLogger(__name__)
MARGIN = "\n" + " " * 29


class Effort(Section):
    samples: PositiveInt
    steps: Annotated[int, Field(ge=10)]


class DoctorOptions(Section):
    output: str | None
    replay: str | None
    doctor: Effort


def run(request: Request) -> None:
    doctor, output = Doctor(_show), request.paths.get("output")
    inputs = [path for key, path in request.paths.items() if key not in ("output", "run_dir")]
    with suppress(Broken), doctor.checking("settings"):
        options, rest = split_options(DoctorOptions, request)
        output = options.output
        start = _starting_point(options, rest)
        inputs += paths_in(start.get("settings", {}))
        config = _settings(start, rest)
        inputs += paths_in(config.to_dict())
        _examine(doctor, options, config, start)
    broken = next((finding for finding in doctor.findings if finding.severity == "error"), None)
    warnings = sum(finding.severity == "warning" for finding in doctor.findings)
    if output:
        report = {
            "status": "error" if broken else "warning" if warnings else "ok",
            "first_broken": broken.check if broken else None,
            "findings": [asdict(finding) for finding in doctor.findings],
            "traceback": doctor.crash and "".join(traceback.format_exception(doctor.crash)),
        }
        write_output(check_output(output, inputs, "findings.json"), redacted(report))
    if broken:
        cause = f"The first check that fails: {broken.check}. {broken.cause}"
        if isinstance(doctor.crash, NotASetting):
            raise NotASetting(cause, broken.fix, doctor.crash.key)
        raise UserError(cause, broken.fix)
    log.info("No check fails; %s.", f"{warnings} warning(s)" if warnings else "nothing to warn of")


def _settings(start: dict[str, Any], request: Request) -> Settings:
    """A cross-validation is examined as its first fold, which has validation images."""
    if start:
        config = restored(start["settings"], request, for_scoring=False)
    else:
        config = for_new_run(checked(compose(request), request), request)
    folds = task_class(config.to_tree()).folds(config)
    return config.updated(folds[0]) if folds else config


def _examine(
    doctor: Doctor, options: DoctorOptions, config: Settings, start: dict[str, Any]
) -> None:
    if options.replay:
        doctor_checks.replay(doctor, config, start)
    else:
        doctor_checks.examine(doctor, config, start, options.doctor.samples, options.doctor.steps)


def _starting_point(options: DoctorOptions, request: Request) -> dict[str, Any]:
    """A kept step, a checkpoint, or nothing."""
    if path := options.replay:
        return read_kept(Path(path)) | {"folder": Path(path).absolute().parent.parent}
    if path := request.paths.get("ckpt_path"):
        checkpoint = open_checkpoint(path, request.paths.get("run_dir"), prefer="last")
        weights = checkpoint.contents["state_dict"]
        return checkpoint.ours | {"state_dict": weights, "folder": checkpoint.run_folder}
    return {}


def _show(finding: Finding) -> None:
    """An error is told in full at the end."""
    text = "" if finding.severity == "error" else finding.cause
    text += f"\nFix: {finding.fix}" if finding.severity == "warning" else ""
    line = f"{finding.severity:9}{finding.check:20}{text.replace(chr(10), MARGIN)}"
    log.info("%s", line.rstrip())
