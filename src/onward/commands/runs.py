"""`onward runs`: every run under a folder, in one table. It reads no checkpoint."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.commands import usage
from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.secrets import note_stored_secrets
from onward.engine.console import show
from onward.engine.errors import UserError, missing_path
from onward.engine.outputs import check_output, paths_in, write_rows
from onward.engine.run import RUNS, Run
from onward.engine.walk import walk_folders
from onward.sweep.comparison import (
    RunRecord,
    describe,
    differing_settings,
    held_by_any,
    metric_names,
    set_names,
)


class RunsOptions(Section):
    input: str | None
    output: str | None


def run(request: Request) -> None:
    options = compose_options(RunsOptions, request)
    folder = Path(options.input or RUNS)
    if options.input and not folder.exists():
        raise missing_path("input", folder)
    runs = list(_find_runs(folder))
    for one in runs:
        note_stored_secrets(one.resumable_settings() or {}, request, one)
    entries = sorted(map(RunRecord.read, runs), key=_in_counting_order)
    if not entries:
        raise UserError(
            f"There is no run in {folder}.", "Train first, or name another folder with input=."
        )
    always = [key for part in usage.parts("runs", "always") for key in part]
    if options.output:
        inputs = (path for entry in entries for path in paths_in(entry.settings))
        _write_csv(check_output(options.output, inputs, "runs.csv"), entries, always)
    show(describe(entries, always))


def _find_runs(root: Path) -> Iterator[Run]:
    for folder, subfolders, files in walk_folders(root):
        if "summary.json" in files and Run(Path(folder)).script is not None:
            yield Run(Path(folder))  # it may be a working directory, with other runs below it
        elif {"config.yaml", "summary.json"} <= set(files):
            subfolders.clear()
            yield Run(Path(folder))
        elif Path(folder).name == RUNS.name and "drills" in subfolders:
            subfolders.remove("drills")  # they are checks, not results


def _in_counting_order(entry: RunRecord) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.folder)


def _write_csv(path: Path, entries: Sequence[RunRecord], always: list[str]) -> None:
    keys = list(dict.fromkeys([*differing_settings(entries), *held_by_any(entries, always)]))
    metrics, sets = metric_names(entries), set_names(entries)
    rows: list[list[Any]] = [["run", "status", "step", *keys, *metrics, "val_set", "low", "high"]]
    for e in entries:
        low, _, high = e.intervals.get(e.monitor, (None, None, None))
        values = [*map(e.settings.get, keys), *map(e.metrics.get, metrics)]
        rows.append([e.folder, e.status, e.step, *values, sets.get(e.validation), low, high])
    write_rows(path, rows)
