"""The geometry of a line chart. chart.html turns it into SVG.

A plotting library would take longer to import than the whole report takes to make.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

Point = tuple[float, float]
_MOST_POINTS = 600


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    """`low` and `high` are drawn at `start` and `end`."""
    logarithmic: bool = False

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float) -> "Axis":
        low, high = min(values), max(values)
        # Logarithmic only if a linear axis would press most of the values flat.
        if low > 0 and high / low > 1000 and statistics.median(values) <= high / 20:
            return cls(low, high, start, end, logarithmic=True)
        margin = (high - low) * 0.04 if high - low > abs(high) * 1e-9 else abs(high) * 0.1 or 1.0
        return cls(low - margin, high + margin, start, end)

    def place(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """A few round values."""
        if self.logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / 5)]]
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first, last = math.ceil(self.low / step), math.floor(self.high / step + 1e-9)
        return [index * step for index in range(first, last + 1)]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]
    x_label: str
    x_end: float
    """The x axis runs from 0 to here."""

    WIDTH: ClassVar[int] = 360
    HEIGHT: ClassVar[int] = 200

    @cached_property
    def x(self) -> Axis:
        return Axis(0, self.x_end, 52, self.WIDTH - 14)

    @cached_property
    def y(self) -> Axis:
        values = [value for points in self.lines.values() for _, value in points]
        return Axis.covering(values, self.HEIGHT - 34, 10)

    def placed(self, name: str) -> list[Point]:
        return [(self.x.place(x), self.y.place(y)) for x, y in thinned(self.lines[name])]


def thinned(points: list[Point]) -> list[Point]:
    """Each stretch of a long line keeps its lowest and highest point, so that spikes show."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)
