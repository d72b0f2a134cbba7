"""`onward report`: write a run's report.html. `train` ends with it too."""

import logging
from pathlib import Path

from pydantic import Field

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.errors import UserError, missing_path
from onward.engine.files import writing
from onward.engine.outputs import is_output
from onward.engine.run import RUNS, Run
from onward.report import write_report

log = logging.getLogger(__name__)


class ReportOptions(Section):
    run_dir: str | None
    whole: bool = Field(alias="pictures")


def run(request: Request) -> None:
    options = compose_options(ReportOptions, request)
    if options.run_dir and not Path(options.run_dir).exists():
        raise missing_path("run_dir", Path(options.run_dir))
    found = Run(Path(options.run_dir)) if options.run_dir else Run.newest()
    if found is None or not found.exists():
        raise UserError(
            f"There is no run in {options.run_dir or RUNS}.",
            "Set run_dir to a folder that `onward train` made.",
        )
    if found.script is not None and found.report_file.exists() and not is_output(found.report_file):
        raise UserError(f"{found.report_file} is not a report of Onward's.", "Move it away first.")
    with writing(found.report_file, "Copy the run to a folder that you can write to."):
        log.info("Report: %s", write_report(found, request, whole=options.whole))
