"""`onward runs`: every run under a folder, in one table. It reads no checkpoint."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.console import show
from onward.engine.errors import UserError, missing_path
from onward.engine.files import write_text
from onward.engine.outputs import check_output, paths_in, writing_output
from onward.engine.run import RUNS, Run
from onward.engine.text import as_text
from onward.engine.walk import walk_folders
from onward.sweep.comparison import RunRecord, describe, differing_settings, metric_names


class RunsOptions(Section):
    input: str | None
    output: str | None


def run(request: Request) -> None:
    options = compose_options(RunsOptions, request)
    folder = Path(options.input or RUNS)
    if options.input and not folder.exists():
        raise missing_path("input", folder)
    entries = sorted(map(RunRecord.read, _find_runs(folder)), key=_in_counting_order)
    if not entries:
        raise UserError(
            f"There is no run in {folder}.", "Train first, or name another folder with input=."
        )
    if options.output:
        inputs = (path for entry in entries for path in paths_in(entry.settings))
        _write_csv(check_output(options.output, inputs, "runs.csv"), entries)
    show(describe(entries))


def _find_runs(root: Path) -> Iterator[Run]:
    for folder, subfolders, files in walk_folders(root):
        if {"config.yaml", "summary.json"} <= set(files):
            subfolders.clear()
            yield Run(Path(folder))
        elif Path(folder).name == RUNS.name and "drills" in subfolders:
            subfolders.remove("drills")  # rehearsals, not results


def _in_counting_order(entry: RunRecord) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.folder)


def _write_csv(path: Path, entries: Sequence[RunRecord]) -> None:
    keys, metrics = differing_settings(entries), metric_names(entries)
    rows = [["run", "status", "step", *keys, *metrics]] + [
        [e.folder, e.status, e.step, *map(e.settings.get, keys), *map(e.metrics.get, metrics)]
        for e in entries
    ]
    text = io.StringIO()
    csv.writer(text).writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    with writing_output(path) as temporary:
        write_text(temporary, text.getvalue())
