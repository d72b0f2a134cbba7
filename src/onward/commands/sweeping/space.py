"""What a sweep varies, read from Hydra's sweep grammar."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, Protocol

from hydra.core.override_parser.types import Override

from onward.commands.config.compose import parse_overrides
from onward.commands.config.folders import group_options
from onward.commands.config.request import Request
from onward.engine.errors import UserError, suggest

MOST_JOBS = 1000

Point = dict[str, str]
"""One job's value for each swept key, as it would be typed."""


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[str, ...]
    """Every value; for an interval, its two ends."""
    override: Override


class Search(Protocol):
    size: int

    def examples(self) -> Iterable[Point]:
        """Points to check before the first job starts."""

    def point(self, earlier: Sequence[tuple[Point, float | None]]) -> Point:
        """The next job, given those before it and their losses."""


class Grid:
    """Every combination once. The last key changes fastest."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        for axis in axes:
            if axis.override.is_interval_sweep():
                raise UserError(
                    f"{axis.override.input_line} has no end of values.",
                    "Add search=optuna to draw from it, or list the values: a,b,c.",
                )
        self.size = require_few(math.prod(len(axis.values) for axis in axes))
        keys = [axis.key for axis in axes]
        rows = product(*(axis.values for axis in axes))
        self.points = [dict(zip(keys, row, strict=True)) for row in rows]

    def examples(self) -> Iterable[Point]:
        return self.points

    def point(self, earlier: Sequence[tuple[Point, float | None]]) -> Point:
        taken = [point for point, _ in earlier]  # `shuffle(...)` gives each launch another order
        return next(point for point in self.points if point not in taken)


def split_axes(request: Request) -> tuple[list[Axis], list[str]]:
    """The swept settings, and the words of the others. The last word for a key counts."""
    latest = {override.key_or_group: override for override in parse_overrides(request.overrides)}
    axes, fixed = [], []
    for override in latest.values():
        if override.is_sweep_override():
            key = (override.input_line or "").partition("=")[0]
            axes.append(Axis(key, _values(override, request), override))
        else:
            fixed.append(override.input_line or "")
    return axes, fixed


def words_of(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def require_few(jobs: int) -> int:
    if jobs > MOST_JOBS:
        raise UserError(
            f"This sweep has more than {MOST_JOBS} jobs.",
            "Give it fewer values, or sample them with search=optuna search.trials=50.",
        )
    return jobs


def _values(override: Override, request: Request) -> tuple[str, ...]:
    sweep: Any = override.value()
    if override.is_interval_sweep():
        values: Iterable[object] = (sweep.start, sweep.end)
    elif override.is_range_sweep() and sweep.step == 0:
        values = ()
    elif override.is_range_sweep():
        # Adding up 0.1s leaves digits that nobody meant.
        values = (v if type(v) is int else float(f"{v:.12g}") for v in sweep.range())
    elif override.value_type and override.value_type.name == "GLOB_CHOICE_SWEEP":
        groups, key = group_options(request.config_folders), override.key_or_group
        if key not in groups:
            raise UserError(f"glob() needs a config group, not {key}.", suggest(key, groups))
        values = sweep.filter(groups[key])
    else:
        values = override.sweep_string_iterator()
    if not (listed := tuple(dict.fromkeys(map(str, islice(values, MOST_JOBS + 1))))):
        raise UserError(f"{override.input_line} has no values.", "Give it at least one.")
    return listed
