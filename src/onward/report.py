"""A run's report.html, with the sections of its task where they can be had."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.config.request import Request
from onward.config.secrets import note_stored_secrets
from onward.engine.errors import OnwardError, UserError
from onward.engine.report.page import write_page
from onward.engine.run import Run

if TYPE_CHECKING:
    from onward.building import ModelAndData

log = logging.getLogger(__name__)
LEFT_OUT = "The sections that need the model and the data are left out."


def write_report(
    run: Run, request: Request, parts: "ModelAndData | None" = None, whole: bool = True
) -> Path:
    """`parts`, if given, hold the best checkpoint's weights, so that nothing is built again."""
    note_stored_secrets(run.resumable_settings() or {}, request, run)
    if not _has_own_task(run):
        return write_page(run.folder)
    if not whole:
        return write_page(run.folder, [f"{LEFT_OUT} `onward report` adds them."])
    try:
        sections = _sections(run, request, parts)
    except Exception as error:  # the curves are still worth having, and so is a finished run
        log.debug("The task's sections of the report failed.", exc_info=True)
        note = f"{LEFT_OUT} {error.cause if isinstance(error, OnwardError) else repr(error)}"
        log.warning("%s", note)
        return write_page(run.folder, [note])
    return write_page(run.folder, **sections)


def _has_own_task(run: Run) -> bool:
    with suppress(UserError):  # the checkpoint has the settings too
        if settings := run.read_settings():
            return "_task_" in (settings.get("data") or {})
    return bool(run.summary.get("classes"))


def _sections(run: Run, request: Request, parts: "ModelAndData | None") -> dict[str, Any]:
    if parts:
        return parts.task.report(parts.data, parts.model, run.summary["best_step"])
    from onward.building import scoring_parts
    from onward.config.checking import scoring_settings
    from onward.engine.checkpoint.store import open_checkpoint  # these import torch

    checkpoint = open_checkpoint("best", str(run.folder))
    config = scoring_settings(checkpoint, request.with_classes_only("eval"))
    parts = scoring_parts(config, checkpoint)
    parts.load(checkpoint)
    return parts.task.report(parts.data, parts.model, checkpoint.step)
