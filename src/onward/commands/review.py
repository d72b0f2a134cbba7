"""`onward review`: what may be wrong with a run's data. It changes nothing in the data."""

import logging
from pathlib import Path

from onward.building import bare_task
from onward.config.checking import scoring_settings
from onward.config.compose import split_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.outputs import check_folder, paths_in, write_rows
from onward.engine.report.page import write_findings

log = logging.getLogger(__name__)
PAGE = "review.html"


def run(request: Request) -> None:
    options, rest = split_options(CheckpointOptions, request)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    config, output = scoring_settings(checkpoint, rest), options.output or "review"
    inputs = [*paths_in(checkpoint.settings), *paths_in(config.to_dict())]
    folder = check_folder(output, inputs)
    if held := _corrections_in(folder, inputs):
        raise UserError(
            f"output={output} holds {held[0]}, which was edited or which this run reads.",
            f"Give this review a folder of its own, such as output={output.rstrip('/')}2.",
        )
    with explaining():
        findings = bare_task(config, checkpoint).review(checkpoint)
    for name, rows in findings.tables.items():
        write_rows(folder / f"{name}.csv", rows)
    write_findings(folder / PAGE, "output", config.to_dict(), **findings.page)
    log.info("%s\nReview: %s", findings.summary, Path(output, PAGE))


def _corrections_in(folder: Path, inputs: list[str]) -> list[str]:
    """A review writes its page last, so a table that is newer has been edited."""
    page = folder / PAGE
    tables = sorted(folder.glob("*.csv")) if page.is_file() else []
    edited = [table.name for table in tables if table.stat().st_mtime > page.stat().st_mtime]
    return edited + [Path(name).name for name in inputs if Path(name).resolve().parent == folder]
