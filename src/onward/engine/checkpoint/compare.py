"""Finding where two runs differ, bit for bit."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.store import Store
from onward.engine.files import write_json
from onward.engine.run import Run, read_metrics

ABSENT = object()
LEFT_OUT = re.compile(
    rf"{KEY}\.settings"  # they name the run
    r"|callbacks\..*\.time_elapsed"  # a stock Timer's clock
    r"|callbacks\..*'every_n_train_steps'.*\.current_score"  # ModelCheckpoint never loads it
)

Fingerprint = dict[str, str]
"""A digest of each piece of a checkpoint's state, under its dotted name."""


def first_difference(
    left: Run, right: Run, ignoring: Collection[str] = ()
) -> tuple[int, list[str]] | None:
    """The first step at which two runs that saved the same steps differ, and what differs there."""
    for step, pieces in _differences_by_step(left, right):
        if pieces := [piece for piece in pieces if piece not in ignoring]:
            return step, pieces
    row = metric_difference(left.metrics_file, right.metrics_file, ignoring)
    return row and (row[0] + 1, [row[1]])  # a row's step counts from 0


def all_differences(left: Run, right: Run) -> set[str]:
    """Every piece of state and every column of metrics.csv that differs at any step."""
    rows = _row_differences(left.metrics_file, right.metrics_file)
    columns = {name for _, _, cells in rows for name in cells}
    return columns.union(*(pieces for _, pieces in _differences_by_step(left, right)))


def checkpoint_differences(left: dict[str, Any], right: dict[str, Any]) -> list[str]:
    """The pieces of state that differ. A path counts from its run's folder."""
    folders = _folder_pattern(left, right)
    return _unequal(*(dict(_digests(contents, "", folders)) for contents in (left, right)))


def metric_difference(
    left: Path, right: Path, ignoring: Collection[str] = ()
) -> tuple[int, str] | None:
    """The step and the content of the first row in which two metrics.csv files differ."""
    for number, step, cells in _row_differences(left, right):
        if values := [f"{name}: {text}" for name, text in cells.items() if name not in ignoring]:
            return step, f"row {number} of metrics.csv ({', '.join(values)})"
    return None


def keep_fingerprint(run: Run, step: int) -> None:
    """So that this step can still be compared once its checkpoint is deleted."""
    file = _fingerprint_file(run, step)
    file.parent.mkdir(exist_ok=True)
    write_json(file, _fingerprint(run, step))


def _differences_by_step(left: Run, right: Run) -> Iterator[tuple[int, list[str]]]:
    steps = _saved_steps(left), _saved_steps(right)
    for step in sorted(steps[0] | steps[1]):
        if step in steps[0] and step in steps[1]:
            yield step, _unequal(_fingerprint(left, step), _fingerprint(right, step))
        else:
            yield step, ["only one of the runs got there"]


def _row_differences(left: Path, right: Path) -> Iterator[tuple[int, int, dict[str, str]]]:
    no_row: dict[str, str] = {}
    pairs = zip_longest(read_metrics(left), read_metrics(right), fillvalue=no_row)
    for number, (a, b) in enumerate(pairs, start=1):
        cells = {name: f"{a.get(name)} against {b.get(name)}" for name in sorted(_unequal(a, b))}
        yield number, int((a or b)["step"]), cells


def _unequal(left: dict[str, str], right: dict[str, str]) -> list[str]:
    return [name for name in left | right if left.get(name, ABSENT) != right.get(name, ABSENT)]


def _saved_steps(run: Run) -> set[int]:
    files = _fingerprint_file(run, 0).parent.glob("[0-9]*.json")
    return {*Store(run.checkpoints).steps(), *(int(file.stem) for file in files)}


def _fingerprint_file(run: Run, step: int) -> Path:
    return run.folder / "fingerprints" / f"{step}.json"


def _fingerprint(run: Run, step: int) -> Fingerprint:
    if (path := Store(run.checkpoints).path(step)).exists():
        contents = read_checkpoint(path).contents
        return dict(_digests(contents, "", _folder_pattern(contents)))
    return json.loads(_fingerprint_file(run, step).read_bytes())


def _folder_pattern(*checkpoints: dict[str, Any]) -> re.Pattern[str]:
    """Matches their runs' folders at the start of an absolute path."""
    names = filter(None, ((c[KEY].get("settings") or {}).get("run_dir") for c in checkpoints))
    # A relative run_dir does not say where it starts.
    folders = [("" if name.startswith("/") else "/.*/") + re.escape(name) for name in names]
    return re.compile(rf"^({'|'.join(folders) or '(?!)'})(?=/|$)")


def _digests(value: Any, where: str, folders: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    if LEFT_OUT.fullmatch(where):
        return
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, part in value.items():
            name = folders.sub("RUN", str(key))
            yield from _digests(part, f"{where}.{name}" if where else name, folders)
    else:
        value = folders.sub("RUN", value) if isinstance(value, str) else value
        yield where, hashlib.sha256(_bits(value)).hexdigest()


def _bits(value: Any) -> bytes:
    """Unlike ==, this tells 0.0 from -0.0, and finds NaN equal to itself."""
    if not isinstance(value, torch.Tensor):
        return ascii(value).encode()
    flat = value.detach().to_dense().reshape(-1).contiguous()
    return f"{value.dtype}{value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
