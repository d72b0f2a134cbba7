"""The one rule for what a command writes where the user says.

An output is never an input of the command or of its run, nor a run's own file. An earlier output is
replaced, and that is said. Any other file is first renamed, and that is said too. So is a table,
which the user may have corrected by hand.
"""

import csv
import filecmp
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.files import (
    TEMPORARY_SUFFIX,
    clear_abandoned,
    commit,
    digest,
    set_aside,
    staging,
    write_json,
    write_text,
    writing,
)
from onward.engine.run import Run
from onward.engine.text import as_text, leaves

log = logging.getLogger(__name__)
SCORED_HEADERS = (
    b"path,label,predicted,confidence,correct,split",
    b"path,label,predicted,difference,split",
)
CSV_HEADERS = (b"path,label,confidence", b"run,status,step", *SCORED_HEADERS)
PAGE_MARK = b'<meta name="generator" content="Onward">'
IMAGE_MARK = b"tEXtSoftware\0Onward"
JSON_KEYS = (
    {"metrics", "checkpoint", "global_step"},  # eval
    {"status", "first_broken", "findings"},  # doctor
    {"sound", "format_version", "global_step"},  # inspect
    {"format", "source", "sha256"},  # an export's manifest
)
LARGEST_JSON = 10**8
_clear_once = cache(clear_abandoned)  # a command may write thousands of files into one folder


def paths_in(settings: dict[str, Any]) -> Iterator[str]:
    """Every setting that names something on disk. A task's own keys need no mark for this."""
    for value in leaves(settings | {"run_dir": None}).values():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and os.path.exists(text):  # noqa: PTH110  (any text is safe)
                yield text


def check_output(
    output: str, inputs: Iterable[str | Path | None], example: str, key: str = "output"
) -> Path:
    """The file to write. `inputs`, files and folders, are read only if it exists already."""
    with writing(output):
        path = Path(os.path.realpath(output))
        if output.endswith(("/", "/.")) or (path.exists() and not path.is_file()):
            problem = "is not a file"
        elif _belongs_to_a_run(path):
            problem = "belongs to a run"
        elif path.exists() and any(_reads(Path(source), path) for source in inputs if source):
            problem = "is an input of this command or of its run"
        else:
            return path
    raise UserError(f"{key}={output} {problem}.", f"Give it a name of its own, such as {example}.")


def check_folder(output: str, inputs: Iterable[str | Path | None], key: str = "output") -> Path:
    """A folder to write into. Among the data, its files would be read as data next time."""
    path = Path(os.path.realpath(output))
    folders = (Path(source) for source in inputs if source and Path(source).is_dir())
    around = [f for f in folders if path.is_relative_to(f.resolve()) and not Run(f).exists()]
    with writing(output):
        is_taken = path.exists() and not path.is_dir()
    if around or is_taken:
        problem = f"lies inside the input {around[0]}" if around else "is not a folder"
        raise UserError(f"{key}={output} {problem}.", f"Give {key}= a folder of its own.")
    return path


@contextmanager
def writing_output(path: Path, key: str = "output") -> Iterator[Path]:
    """Yield a temporary path to write to, which then takes the place of `path`."""
    with writing(path, f"Give {key}= a place that you can write to, on a disk with free space."):
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_once(path.parent.absolute())
        with staging(path.parent) as aside:
            yield (temporary := aside / f"output{TEMPORARY_SUFFIX}")
            make_way(path, temporary)
            commit(temporary, path)


def write_output(path: Path, value: Any) -> None:
    with writing_output(path) as temporary:
        write_json(temporary, value)


def write_rows(path: Path, rows: Iterable[Sequence[Any]], key: str = "output") -> None:
    """As CSV, in which text stays text for a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    with writing_output(path, key) as temporary:
        write_text(temporary, text.getvalue())


def make_way(path: Path, new: Path) -> None:
    """Before `new` is renamed to `path`."""
    if not path.is_file() or filecmp.cmp(new, path, shallow=False):
        return
    if _has_mark(path, IMAGE_MARK):  # they come by the thousand, so their writer speaks for all
        return
    if _report_in(path) or _is_export(path) or _has_mark(path, PAGE_MARK):
        log.warning("Replacing an earlier, different output: %s.", path)
    elif path.stat().st_size:
        log.warning("Replacing %s. What it held is kept as %s.", path, set_aside(path, "old").name)


def is_output(path: Path) -> bool:
    """Whether a command wrote `path` as a table or a report, going by what it holds."""
    with suppress(OSError), path.open("rb") as file:
        is_table = file.read(64).startswith(CSV_HEADERS)
        return is_table or _has_mark(path, PAGE_MARK) or bool(_report_in(path))
    return False


def is_scored_table(path: Any) -> bool:
    """Whether `eval` wrote it. Its labels are only a copy of some that it was given."""
    return any(_has_mark(path, header) for header in SCORED_HEADERS)


def _has_mark(path: Path, mark: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return mark in file.read(256)
    return False


def _report_in(path: Path) -> dict[str, Any]:
    """Empty unless this is a JSON file that a command wrote."""
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        if (start := file.read(1)) == b"{":
            report = json.loads(start + file.read(LARGEST_JSON))
            return report if any(wanted <= report.keys() for wanted in JSON_KEYS) else {}
    return {}


def _is_export(path: Path) -> bool:
    manifest = _report_in(path.with_name(f"{path.name}.json"))
    return "sha256" in manifest and manifest["sha256"] == digest(path)


def _belongs_to_a_run(path: Path) -> bool:
    if path.exists() and (path.suffix == ".ckpt" or path.name == "sweep.json"):
        return True
    runs = (run for run in map(Run, path.parents) if run.exists() and run.checkpoints.is_dir())
    if (run := next(runs, None)) is None:
        return False
    # A task keeps files of its own there too, such as its split.
    is_there = path.exists() and path.parent == run.folder
    is_taken = is_there and not (is_output(path) or _is_export(path))
    return is_taken or path.relative_to(run.folder).parts[0] in Run.NAMES


def _reads(source: Path, path: Path) -> bool:
    if not source.is_dir():
        return source.exists() and source.samefile(path)
    # Results may lie beside the samples, but must not take the place of one.
    is_result = path.suffix in (".csv", ".json") or is_output(path)
    return path.is_relative_to(source.resolve()) and not is_result
