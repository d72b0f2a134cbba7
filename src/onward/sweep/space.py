"""What a sweep varies, read from Hydra's sweep grammar, and how each next job is chosen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.types import Override

from onward.config.build import build
from onward.config.compose import parse_overrides
from onward.config.request import Request, group_options
from onward.engine.errors import UserError, import_extra, suggest
from onward.engine.resume.seeding import derive_seed

MOST_JOBS = 1000

Point = dict[str, str]
"""One job's value for each swept key, as it would be typed."""


@dataclass(frozen=True)
class SweepAxis:
    key: str
    values: tuple[str, ...]
    """Every value; for an interval, its two ends."""
    override: Override


class Grid:
    """Every combination once. The last key changes fastest."""

    def __init__(self, axes: Sequence[SweepAxis]) -> None:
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
        """Points to check before the first job starts."""
        return self.points

    def point(self, earlier: Sequence[tuple[Point, float | None]]) -> Point:
        """The next job, given those before it and their losses."""
        taken = [point for point, _ in earlier]  # `shuffle(...)` gives each launch another order
        return next(point for point in self.points if point not in taken)


class OptunaSearch:
    """A trial is a function of (seed, the trials before it), so there is no study to store."""

    def __init__(
        self, axes: Sequence[SweepAxis], trials: int, seed: int, sampler: dict[str, Any]
    ) -> None:
        if not axes:
            raise UserError(
                "search=optuna has nothing to vary.",
                "Add a setting such as optimizer.lr='tag(log,interval(1e-4,1e-1))'.",
            )
        self.optuna = import_extra("optuna", "optuna", "search=optuna")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.axes, self.size, self.seed, self.sampler = axes, require_few(trials), seed, sampler
        self.space = {axis.key: self._distribution(axis) for axis in axes}

    def examples(self) -> Iterable[Point]:
        """Every choice, and both ends of every span of numbers."""
        self.point([])  # the sampler has settings too
        first = {axis.key: axis.values[0] for axis in self.axes}
        for axis in self.axes:
            is_choice = axis.override.is_choice_sweep()
            for value in axis.values if is_choice else (axis.values[0], axis.values[-1]):
                yield first | {axis.key: value}

    def point(self, earlier: Sequence[tuple[Point, float | None]]) -> Point:
        seed = derive_seed(self.seed, "trial", len(earlier)) % 2**32
        study = self.optuna.create_study(
            sampler=build(self.sampler, "search.sampler", {"seed": seed})
        )
        for point, loss in earlier:
            if loss is not None:
                params = {key: self._parameter(key, text) for key, text in point.items()}
                study.add_trial(
                    self.optuna.create_trial(params=params, distributions=self.space, value=loss)
                )
        return {key: str(value) for key, value in study.ask(self.space).params.items()}

    def _distribution(self, axis: SweepAxis) -> Any:
        kinds, override = self.optuna.distributions, axis.override
        if override.is_choice_sweep():
            return kinds.CategoricalDistribution(axis.values)
        sweep: Any = override.value()
        try:
            if stray := sweep.tags - {"log"}:
                raise ValueError(f"{min(stray)} is not a known tag")
            if override.is_interval_sweep():
                low, high, step = sweep.start, sweep.end, None
            else:
                steps = -((sweep.start - sweep.stop) // sweep.step) - 1  # a range omits its stop
                low, high = sorted((sweep.start, sweep.start + steps * sweep.step))
                step = abs(sweep.step)
            if type(low) is type(high) is int:
                return kinds.IntDistribution(low, high, log="log" in sweep.tags, step=step or 1)
            return kinds.FloatDistribution(low, high, log="log" in sweep.tags, step=step)
        except ValueError as error:
            raise UserError(
                f"Optuna cannot draw from {override.input_line}: {error}",
                "Write interval(low,high), or tag(log,interval(low,high)) with low above 0.",
            ) from None

    def _parameter(self, key: str, text: str) -> object:
        space = self.space[key]
        return text if hasattr(space, "choices") else type(space.low)(text)


def split_axes(request: Request) -> tuple[list[SweepAxis], list[str]]:
    """The swept settings, and the words of the others. The last word for a key counts."""
    latest = {override.key_or_group: override for override in parse_overrides(request.overrides)}
    axes, fixed = [], []
    for override in latest.values():
        if override.is_sweep_override():
            key = (override.input_line or "").partition("=")[0]
            axes.append(SweepAxis(key, _values(override, request), override))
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
