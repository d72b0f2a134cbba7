"""How far a score would move on other samples of the same kind: its 95% interval."""

import math
from typing import Any, NamedTuple

Z = 1.96
SHARES = ("acc", "balanced_acc", "ap", "map")


class Interval(NamedTuple):
    low: float
    score: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}"

    def is_within_noise_of(self, other: "Interval") -> bool:
        """Whether the interval of their difference holds 0 (Newcombe's method)."""
        lower, higher = sorted((self, other), key=lambda interval: interval.score)
        noise = math.hypot(higher.score - higher.low, lower.high - lower.score)
        return higher.score - lower.score <= noise


def wilson(share: float, count: int) -> Interval:
    """Unlike the usual two standard errors, it has a width when every answer is right."""
    pull = Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return Interval(max(middle - half, 0), share, min(middle + half, 1))


def is_whole(limit_batches: float | None) -> bool:
    """Whether a score is of its whole split. Under a limit of 0, no Trainer has given it."""
    return not limit_batches or (isinstance(limit_batches, float) and limit_batches == 1)


def intervals_of(summary: dict[str, Any], settings: dict[str, Any]) -> dict[str, Interval]:
    """For the scores in a summary.json whose number of samples, or standard error, is known."""
    metrics, intervals = summary.get("metrics") or {}, {}
    errors, trainer = summary.get("standard_errors") or {}, settings.get("trainer") or {}
    for name, score in metrics.items():
        split, _, kind = name.partition("/")
        if not (is_whole(trainer.get(f"limit_{split}_batches")) and isinstance(score, int | float)):
            continue
        # Related samples, such as those of one patient, count as one.
        counts = summary.get("effective_counts") or summary.get("counts", {})
        if name in errors:
            low, high = score - Z * errors[name], score + Z * errors[name]
            intervals[name] = Interval(low, score, min(high, 1) if kind in SHARES else high)
        elif kind == "acc" and 0 <= score <= 1 and (count := counts.get(split)):
            intervals[name] = wilson(score, count)
    return intervals


def in_words(intervals: dict[str, Interval]) -> list[str]:
    return [f"The 95% interval of {name} is {interval}." for name, interval in intervals.items()]
