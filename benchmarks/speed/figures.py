"""Taking measurements in turns, and stating their ratio against a target."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ratio:
    """`above` over `below`. Each holds one figure a trial."""

    measure: str
    unit: str
    above: list[float]
    below: list[float]
    at_least: float | None = None
    at_most: float | None = None
    cut_short: bool = False
    """Something in `above` was stopped early, so the true ratio may be higher."""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def value(self) -> float:
        return median(self.above) / median(self.below)

    @property
    def spread(self) -> tuple[float, float]:
        """From the least to the most favourable pairing of two trials."""
        return min(self.above) / max(self.below), max(self.above) / min(self.below)

    @property
    def verdict(self) -> str:
        if self.at_most is not None:
            return f"target {self.at_most:g} or less: {_met(self.value <= self.at_most)}"
        if self.at_least is None:
            return "no target"
        met = self.value >= self.at_least
        is_open = not met and self.cut_short and self.value > 0
        return f"target {self.at_least:g} or more: {'undecided' if is_open else _met(met)}"

    def __str__(self) -> str:
        low, high = self.spread
        spread = f" ({low:.2f} to {high:.2f})" if low < high else ""
        bound = "at least " if self.cut_short and self.value > 0 else ""
        return (
            f"{self.measure}: {bound}{self.value:.2f}x{spread}, {self.verdict}\n"
            f"    {summary(self.above, self.unit)} over {summary(self.below, self.unit)}"
        )


def summary(values: Sequence[float], unit: str) -> str:
    if math.isinf(median(values)):
        return "never"
    if len(values) == 1:
        return f"{values[0]:.4g} {unit} (1 trial)"
    spread = f"{min(values):.4g} to {max(values):.4g}"
    return f"{median(values):.4g} {unit} ({spread}, {len(values)} trials)"


def turns(names: Sequence[str], trials: int) -> Iterator[tuple[int, str]]:
    """Every other trial runs backwards, so that a machine that drifts favours nobody."""
    for trial in range(trials):
        for name in reversed(names) if trial % 2 else names:
            yield trial, name


def alternate(contenders: Mapping[str, Callable[[], Value]], trials: int) -> dict[str, list[Value]]:
    results: dict[str, list[Value]] = {name: [] for name in contenders}
    for trial, name in turns(list(contenders), trials):
        result = contenders[name]()
        results[name].append(result)
        say(trial, name, f"{result:.4g}" if isinstance(result, float) else result)
    return results


def say(trial: int, name: str, result: object) -> None:
    print(f"  trial {trial + 1}, {name}: {result}", flush=True)


def _met(met: bool) -> str:
    return "met" if met else "MISSED"
