"""Runs side by side: their scores, and the settings in which they differ."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onward.config.schema import Section
from onward.config.stored import upgrade
from onward.config.tree import Tree
from onward.engine.errors import UserError
from onward.engine.run import Run
from onward.engine.text import table

log = logging.getLogger(__name__)
BOOKKEEPING = ("id", "run_dir", "ckpt_path", "resolved", "interpolated", "checkpoint.mirror")
REPEATS = ("seed", "data.fold")  # runs that differ only in these are the same experiment
MOST_SETTINGS_SHOWN = 8
ABSENT = "-"


@dataclass(frozen=True)
class RunRecord:
    folder: str
    status: str
    step: int
    metrics: dict[str, float]
    settings: dict[str, Any]
    automatic: frozenset[str]
    """The settings that were left at `auto`."""

    @classmethod
    def read(cls, run: Run) -> "RunRecord":
        try:
            settings = upgrade(run.read_settings() or {}, Section)
        except UserError as error:
            log.warning("%s", error.cause)
            settings = Tree({})
        summary, flat = run.summary, settings.flat()
        status, monitor = summary.get("status", "unknown"), flat.get("checkpoint.monitor")
        metrics = summary.get("metrics") or {}
        return cls(
            str(run.folder),
            "killed" if status == "running" and not run.is_locked() else status,
            summary.get("global_step", 0),
            {name: v for name, v in metrics.items() if name.count("/") <= 1 or name == monitor},
            {key: value for key, value in flat.items() if key not in BOOKKEEPING},
            frozenset(settings.get("resolved") or []),
        )

    @property
    def monitor(self) -> str:
        return self.settings.get("checkpoint.monitor", "")

    @property
    def loss(self) -> float | None:
        """The monitored score, signed so that lower is better."""
        if self.monitor not in self.metrics:
            return None
        return self.metrics[self.monitor] * (
            -1 if self.settings.get("checkpoint.mode") == "max" else 1
        )


def describe(entries: Sequence[RunRecord]) -> str:
    keys, metrics = differing_settings(entries), metric_names(entries)
    shown = _most_telling(entries, keys)
    rows = [
        [
            *(entry.folder, entry.status, entry.step),
            *(_setting(entry, key) for key in shown),
            *(f"{entry.metrics[m]:.4f}" if m in entry.metrics else ABSENT for m in metrics),
        ]
        for entry in entries
    ]
    parts = [table(["run", "status", "step", *map(_heading, shown), *metrics], rows)]
    if hidden := len(keys) - len(shown):
        parts.append(f"{hidden} more settings differ; `onward runs output=FILE.csv` has them all.")
    return "\n\n".join(filter(None, [*parts, _averages(entries, keys, metrics) or _best(entries)]))


def differing_settings(entries: Sequence[RunRecord]) -> list[str]:
    """Those that somebody chose come first, then those that only some runs have, then `auto`s."""

    def rank(key: str) -> tuple[bool, bool]:
        holders = [entry for entry in entries if key in entry.settings]
        is_automatic = all(key in entry.automatic for entry in holders)
        return is_automatic, len(_values(holders, key)) == 1

    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return sorted((key for key in keys if len(_values(entries, key)) > 1), key=rank)


def metric_names(entries: Iterable[RunRecord]) -> list[str]:
    names = {name for entry in entries for name in entry.metrics}
    return sorted(names, key=lambda name: (not name.startswith("val"), name))


def _most_telling(entries: Sequence[RunRecord], keys: list[str]) -> list[str]:
    """As many as fit, preferring each that tells runs apart which those before it do not."""
    labels, telling = [""] * len(entries), []
    for key in keys:
        finer = [f"{a} {e.settings.get(key)!r}" for a, e in zip(labels, entries, strict=True)]
        if len(set(finer)) > len(set(labels)):
            telling.append(key)
        labels = finer
    return sorted(keys, key=lambda key: key not in telling)[:MOST_SETTINGS_SHOWN]


def _averages(entries: Sequence[RunRecord], keys: list[str], metrics: list[str]) -> str:
    finished = [entry for entry in entries if entry.status == "finished"]
    keys = [key for key in keys if not all(key in entry.automatic for entry in finished)]
    repeats = [key for key in keys if key in REPEATS]
    others = [key for key in keys if key not in REPEATS]
    groups: dict[tuple[str, ...], list[RunRecord]] = {}
    for entry in finished:
        groups.setdefault(tuple(str(entry.settings.get(key)) for key in others), []).append(entry)
    shown = _most_telling(finished, others)
    rows = [
        [
            len(group),
            *(_setting(group[0], key) for key in shown),
            *(_spread([e.metrics[name] for e in group if name in e.metrics]) for name in metrics),
        ]
        for group in groups.values()
        if len(group) > 1
    ]
    if not (repeats and rows):
        return ""
    title = f"Mean ± standard deviation over {' and '.join(repeats)}:"
    return f"{title}\n{table(['runs', *map(_heading, shown), *metrics], rows)}"


def _best(entries: Sequence[RunRecord]) -> str:
    scored = [entry for entry in entries if entry.loss is not None]
    if len(scored) < 2 or len({entry.monitor for entry in scored}) > 1:
        return ""
    best = min(scored, key=lambda entry: entry.loss or 0)
    return f"Best {best.monitor}: {best.metrics[best.monitor]:.4f}, in {best.folder}"


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return ABSENT
    return f"{statistics.mean(values):.4f} ± {statistics.stdev(values):.4f}"


def _values(entries: Iterable[RunRecord], key: str) -> set[str]:
    return {repr(entry.settings.get(key)) for entry in entries}


def _heading(key: str) -> str:
    return key.removesuffix("._target_")


def _setting(entry: RunRecord, key: str) -> str:
    value = entry.settings.get(key)
    if isinstance(value, float):
        return f"{value:.4g}"
    text = ABSENT if value is None else str(value)
    return text.rpartition(".")[2] if key.endswith("_target_") else text
