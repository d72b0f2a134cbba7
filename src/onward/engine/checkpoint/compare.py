"""Finding where two runs differ, bit for bit."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.store import Store
from onward.engine.run import Run, read_metrics

ABSENT = object()


def first_difference(left: Run, right: Run) -> tuple[int, list[str]] | None:
    """The first step at which two runs that saved the same steps differ, and what differs there."""
    stores = Store(left.checkpoints), Store(right.checkpoints)
    for step in sorted({step for store in stores for step in store.steps()}):
        if not all(store.path(step).exists() for store in stores):
            return step, ["only one of the runs got there"]
        if pieces := checkpoint_differences(
            *(read_checkpoint(s.path(step)).contents for s in stores)
        ):
            return step, pieces
    row = metric_difference(left.metrics_file, right.metrics_file)
    return row and (row[0] + 1, [row[1]])  # a row's step counts from 0


def checkpoint_differences(left: dict[str, Any], right: dict[str, Any]) -> list[str]:
    """The pieces of state that differ. Settings name the run, and so are left out."""
    left, right = ({**c, KEY: c[KEY] | {"settings": None}} for c in (left, right))
    return list(_differences(left, right, ""))


def metric_difference(left: Path, right: Path) -> tuple[int, str] | None:
    """The step and the content of the first row in which two metrics.csv files differ."""
    no_row: dict[str, str] = {}
    pairs = zip_longest(read_metrics(left), read_metrics(right), fillvalue=no_row)
    for number, (a, b) in enumerate(pairs, start=1):
        if names := sorted(name for name in a | b if a.get(name) != b.get(name)):
            values = ", ".join(f"{name}: {a.get(name)} against {b.get(name)}" for name in names)
            return int((a or b)["step"]), f"row {number} of metrics.csv ({values})"
    return None


def _differences(left: Any, right: Any, where: str) -> Iterator[str]:
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        left, right = dict(enumerate(left)), dict(enumerate(right))
    if isinstance(left, dict) and isinstance(right, dict):
        for key in {**left, **right}:
            inner = f"{where}.{key}" if where else str(key)
            yield from _differences(left.get(key, ABSENT), right.get(key, ABSENT), inner)
    elif _bits(left) != _bits(right):
        yield where


def _bits(value: Any) -> object:
    """Unlike ==, this tells 0.0 from -0.0, and finds NaN equal to itself."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat = value.detach().to_dense().reshape(-1).contiguous()
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
