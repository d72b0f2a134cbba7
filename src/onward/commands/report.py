"""`onward report`: write a run's report.html. `train` ends with it too."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from onward.commands.config.compose import compose
from onward.commands.config.request import Request
from onward.commands.config.validation import check, flag
from onward.engine.errors import OnwardError, UserError, missing_path
from onward.engine.report.page import write_page
from onward.engine.run import RUNS, Run

if TYPE_CHECKING:
    from onward.commands.wiring.parts import Parts

log = logging.getLogger(__name__)
LEFT_OUT = "Mistakes, the confusion matrix, calibration and augmentation are left out."


def run(request: Request) -> None:
    settings = compose(request)
    check(settings, {"pictures": flag})
    folder = _run_folder(settings["run_dir"])
    try:
        page = write_report(folder, pictures=settings["pictures"], request=request)
    except OSError as error:
        raise UserError(
            f"Cannot write the report into {folder}: {error.strerror}.",
            "Copy the run to a folder that you can write to, and name that as run_dir.",
        ) from error
    log.info("Report: %s", page)


def write_report(
    run_folder: Path,
    parts: "Parts | None" = None,
    pictures: bool = True,
    request: Request | None = None,
) -> Path:
    """`parts`, if given, hold the best checkpoint's weights, so that nothing is built again."""
    if not Run(run_folder).summary.get("classes"):
        return write_page(run_folder)
    if not pictures:
        return write_page(run_folder, [f"{LEFT_OUT} `onward report` adds them."])
    from onward.commands.wiring.image_report import sections_for  # imports torch

    try:
        sections = sections_for(Run(run_folder), parts, request or Request("report"))
    except Exception as error:  # the curves are still worth having, and so is a finished run
        log.debug("The report's picture sections failed.", exc_info=True)
        note = f"{LEFT_OUT} {error.cause if isinstance(error, OnwardError) else repr(error)}"
        log.warning("%s", note)
        return write_page(run_folder, [note])
    return write_page(run_folder, **sections)


def _run_folder(run_dir: str | None) -> Path:
    if run_dir and not Path(run_dir).exists():
        raise missing_path("run_dir", Path(run_dir))
    found = Run(Path(run_dir)) if run_dir else Run.newest()
    if found is None or not found.exists():
        raise UserError(
            f"There is no run in {run_dir or RUNS}.",
            "Set run_dir to a folder that `onward train` made.",
        )
    return found.folder
