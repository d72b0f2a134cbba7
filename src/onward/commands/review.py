"""`onward review`: what may be wrong with a run's data. It changes nothing in the data."""

import logging
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onward.building import bare_task
from onward.config.checking import scoring_settings
from onward.config.compose import split_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.files import digest, write_text, writing
from onward.engine.outputs import check_folder, paths_in, write_rows
from onward.engine.report.page import write_findings

log = logging.getLogger(__name__)
PAGE = "review.html"
RECORD = ".unedited"
"""The digests of the folder's tables, as a review found or wrote them."""


def run(request: Request) -> None:
    options, rest = split_options(CheckpointOptions, request)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    config, output = scoring_settings(checkpoint, rest), options.output or "review"
    inputs = [*paths_in(checkpoint.settings), *paths_in(config.to_dict())]
    folder = check_folder(output, inputs)
    found = {table: digest(table) for table in sorted(folder.glob("*.csv")) if table.is_file()}
    read = [Path(name).name for name in inputs if Path(name).resolve().parent == folder]
    if held := _edited(folder, found) + read:
        raise UserError(
            f"output={output} holds {held[0]}, which was edited or which this run reads.",
            f"Give this review a folder of its own, such as output={output.rstrip('/')}2.",
        )
    with explaining():
        findings = bare_task(config, checkpoint).review(checkpoint)
    # First, and with the old tables too, so that a kill at any point leaves only known ones.
    unedited = [*found.values(), *_digests(findings.tables.values())]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / RECORD, "\n".join(unedited))
    for name, rows in findings.tables.items():
        write_rows(folder / f"{name}.csv", rows)
    write_findings(folder / PAGE, "output", config.to_dict(), **findings.page)
    log.info("%s\nReview: %s", findings.summary, Path(output, PAGE))


def _edited(folder: Path, tables: dict[Path, str]) -> list[str]:
    record, page = folder / RECORD, folder / PAGE
    if record.is_file():
        unedited = record.read_text(encoding="utf-8", errors="replace").split()
        return [table.name for table, content in tables.items() if content not in unedited]
    # A copy of the folder may lack the record. The page was written last.
    return [t.name for t in tables if page.is_file() and t.stat().st_mtime > page.stat().st_mtime]


def _digests(tables: Iterable[list[list[Any]]]) -> list[str]:
    """Of the files that these tables will be."""
    digests = []
    with TemporaryDirectory() as scratch:
        for number, rows in enumerate(tables):
            write_rows(file := Path(scratch, f"{number}.csv"), rows)
            digests.append(digest(file))
    return digests
