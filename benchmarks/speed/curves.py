"""Validation accuracy against the seconds since a command's launch."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

OUR_SCORE = re.compile(r" INFO epoch .* val/acc ([\d.]+)")


@dataclass(frozen=True)
class Curve:
    points: list[tuple[float, float]]
    seconds: float
    """Until the command ended, or was stopped."""

    @property
    def best(self) -> float:
        return max((accuracy for _, accuracy in self.points), default=0.0)

    def seconds_to(self, target: float) -> float:
        return next((seconds for seconds, score in self.points if score >= target), math.inf)

    def __str__(self) -> str:
        points = ", ".join(f"{score:.3f} at {seconds:.0f} s" for seconds, score in self.points)
        return f"{points or 'no validation'}; ended at {self.seconds:.0f} s"


def logged(pattern: re.Pattern[str], log: str, launched: float) -> Iterator[tuple[float, re.Match]]:
    """The lines of a run.log that match, each with its seconds since the launch."""
    for line in log.splitlines():
        if match := pattern.search(line):
            stamp = datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f")
            yield stamp.timestamp() - launched, match


def our_curve(log: str, launched: float, seconds: float) -> Curve:
    return Curve([(at, float(match[1])) for at, match in logged(OUR_SCORE, log, launched)], seconds)


def fastest(curves: list[Curve], target: float) -> tuple[float, bool]:
    """The first time at which any reached `target`, and whether that is only a lower bound."""
    reached = min(curve.seconds_to(target) for curve in curves)
    if math.isfinite(reached):
        return reached, False
    return min(curve.seconds for curve in curves), True
