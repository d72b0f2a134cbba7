"""Runs side by side: their scores, and the settings in which they differ."""

import hashlib
import json
import logging
import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onward.config.schema import Section
from onward.config.stored import with_defaults
from onward.config.tree import Tree
from onward.engine.errors import UserError
from onward.engine.intervals import Interval, intervals_of
from onward.engine.run import SPLIT_FILE, Run
from onward.engine.secrets import masked
from onward.engine.text import some, table

log = logging.getLogger(__name__)
BOOKKEEPING = (
    *("id", "run_dir", "ckpt_path", "checkpoint.mirror"),
    *("resolved", "interpolated", "secrets_from", "format_version"),
)
REPEATS = ("seed", "data.fold")  # runs that differ only in these are the same experiment
LOADING = ("data.batch_size", "data.num_workers")
MOST_SETTINGS_SHOWN = 8
USUAL_WIDTH = 140  # where there is no terminal to ask
ABSENT = "-"


@dataclass(frozen=True)
class ValidationSet:
    identity: str = ""
    size: int | None = None
    """None where the run has no record of its samples. `identity` is then only the data's name."""
    may_be_seen: bool = field(default=False, compare=False)
    """Whether the run's starting weights may have been trained on some of it."""
    drawn_from: str = field(default="", compare=False)
    """The identity of all the data. Another seed or fold draws another set from the same."""

    @classmethod
    def of(cls, run: Run, settings: dict[str, Any]) -> "ValidationSet":
        """`settings` are flat."""
        limit, has_weights = (
            settings.get("trainer.limit_val_batches"),
            settings.get("model.weights"),
        )
        part = "" if limit is None or repr(limit) == "1.0" else f" {limit!r}"
        with suppress(OSError, ValueError, TypeError), (run.folder / SPLIT_FILE).open("rb") as file:
            history = dict(json.loads(file.readline())).get("history", {})
            rows = sorted((digest, label, s) for _, label, s, digest in map(json.loads, file))
            trained = set(history.get("trained", ()))
            samples = [(digest, label) for digest, label, split in rows if split == "val"]
            # A cross-validation has none, and scores all that its starting weights have not seen.
            samples = samples or [(d, y) for d, y, s in rows if s == "train" and d not in trained]
            identity, whole = _digest(samples) + part, _digest([row[:2] for row in rows])
            is_clean = history.get("is_whole") and trained.isdisjoint(d for d, _ in samples)
            return cls(identity, len(samples), bool(has_weights and not is_clean), whole)
        return cls(f"{settings.get('data._target_')} {settings.get('data.root')}{part}")


def _digest(samples: list[Any]) -> str:
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()


@dataclass(frozen=True)
class RunRecord:
    folder: str
    status: str
    step: int
    metrics: dict[str, float]
    settings: dict[str, Any]
    automatic: frozenset[str]
    """The settings that were left at `auto`."""
    intervals: dict[str, Interval] = field(default_factory=dict)
    validation: ValidationSet = field(default_factory=ValidationSet)

    @classmethod
    def read(cls, run: Run) -> "RunRecord":
        try:
            settings = with_defaults(masked(run.read_settings() or {}), Section)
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
            intervals_of(summary, settings.values),
            ValidationSet.of(run, flat),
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


def describe(entries: Sequence[RunRecord], always: Sequence[str] = ()) -> str:
    """The settings in `always` are shown even where the runs agree on them."""
    keys, metrics, sets = differing_settings(entries), metric_names(entries), set_names(entries)
    fixed, others = held_by_any(entries, always), [key for key in keys if key not in always]
    shown, monitors = _most_telling(entries, others), {entry.monitor for entry in entries}
    scores = list(metrics)
    # If the table is too wide, these go from the end. What tells the runs apart always stays.
    optional = [(scores, name) for name in metrics if name.replace("test", "val") in monitors]
    optional += [(shown, key) for key in shown if key not in _telling(entries, others)]
    optional += [(scores, name) for name in metrics if name.replace("test", "val") not in monitors]
    optional = [(part, name) for part, name in optional if name not in monitors]
    width = max(shutil.get_terminal_size((USUAL_WIDTH, 0)).columns, 100)
    while _width(text := _table(entries, [*fixed, *shown], scores)) > width and optional:
        part, name = optional.pop()
        part.remove(name)
    parts = [text]
    left_out = [f"{n} more settings differ" for n in [len(set(others) - set(shown))] if n]
    left_out += [f"{n} more scores are left out" for n in [len(metrics) - len(scores)] if n]
    if left_out:
        parts.append(f"{', and '.join(left_out)}; `onward runs output=FILE.csv` has them all.")
    averaged = [*scores, *(name for name in metrics if name not in scores)]
    while _width(averages := _averages(entries, keys, averaged)) > width and averaged[1:]:
        averaged.pop()
    parts += [_doubts(entries), averages or _verdicts(entries)]
    is_one_data = len({entry.validation.drawn_from for entry in entries if entry.metrics}) == 1
    if len(sets) > 1 and not (averages and is_one_data):
        parts.append(
            f"These runs have {len(sets)} different validation sets, whose scores cannot be "
            "compared. To score two on the images that neither was trained on:\n"
            "  onward compare RUN RUN"
        )
    return "\n\n".join(filter(None, parts))


def _table(entries: Sequence[RunRecord], keys: list[str], metrics: list[str]) -> str:
    sets = set_names(entries)
    columns: dict[str, Callable[[RunRecord], object]] = {
        **{_heading(key): partial(_setting, key=key) for key in keys},
        **({"val set": lambda entry: sets.get(entry.validation, ABSENT)} if len(sets) > 1 else {}),
        **{name: partial(_score, name=name) for name in metrics},
    }
    if any(entry.monitor in entry.intervals for entry in entries):
        columns["95% interval"] = lambda entry: entry.intervals.get(entry.monitor, ABSENT)
    rows = [[e.folder, e.status, e.step, *(cell(e) for cell in columns.values())] for e in entries]
    return table(["run", "status", "step", *columns], rows)


def _width(text: str) -> int:
    return max(map(len, text.splitlines()), default=0)


def held_by_any(entries: Sequence[RunRecord], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if any(key in entry.settings for entry in entries)]


def set_names(entries: Sequence[RunRecord]) -> dict[ValidationSet, str]:
    """A number for each validation set that has a score."""
    sets = dict.fromkeys(entry.validation for entry in entries if entry.loss is not None)
    return {validation: f"#{number}" for number, validation in enumerate(sets, 1)}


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
    later = ("/ap", "/auroc")  # a narrow table loses its last columns
    return sorted(names, key=lambda name: (not name.startswith("val"), name.endswith(later), name))


def _most_telling(entries: Sequence[RunRecord], keys: list[str]) -> list[str]:
    telling = _telling(entries, keys)
    return sorted(keys, key=lambda key: key not in telling)[:MOST_SETTINGS_SHOWN]


def _telling(entries: Sequence[RunRecord], keys: list[str]) -> list[str]:
    """Each key that tells runs apart which those before it do not."""
    labels, telling = [""] * len(entries), []
    for key in keys:
        finer = [f"{a} {e.settings.get(key)!r}" for a, e in zip(labels, entries, strict=True)]
        if len(set(finer)) > len(set(labels)):
            telling.append(key)
        labels = finer
    return telling


def _averages(entries: Sequence[RunRecord], keys: list[str], metrics: list[str]) -> str:
    finished = [entry for entry in entries if entry.status == "finished"]
    keys = [key for key in keys if not all(key in entry.automatic for entry in finished)]
    repeats = [key for key in keys if key in REPEATS]
    others = [key for key in keys if key not in REPEATS]
    groups: dict[tuple[str, ...], list[RunRecord]] = {}
    for entry in finished:
        data = entry.validation.drawn_from
        groups.setdefault((data, *(str(entry.settings.get(k)) for k in others)), []).append(entry)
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


def _doubtful(entries: Sequence[RunRecord]) -> list[RunRecord]:
    """If all start alike, whatever their weights have seen favours none of them."""
    scored = [entry for entry in entries if entry.loss is not None]
    start_alike = len(_values(scored, "model.weights")) == 1
    return [entry for entry in scored if entry.validation.may_be_seen and not start_alike]


def _doubts(entries: Sequence[RunRecord]) -> str:
    return "\n".join(
        f"{entry.folder} began from weights that may have been trained on its validation set, so "
        "its scores may be too high. It is never named the best."
        for entry in _doubtful(entries)
    )


def _verdicts(entries: Sequence[RunRecord]) -> str:
    sets, doubtful, lines = set_names(entries), _doubtful(entries), list[str]()
    fair = [entry for entry in entries if entry.loss is not None and entry not in doubtful]
    for validation, name in sets.items():
        rivals = [entry for entry in fair if entry.validation == validation]
        lines += _best(rivals, f" on val set {name}" if len(sets) > 1 else "")
    return "\n".join(lines)


def _best(entries: Sequence[RunRecord], where: str) -> Iterator[str]:
    if len(entries) < 2 or len({entry.monitor for entry in entries}) > 1:
        return
    best, *others = sorted(entries, key=lambda entry: entry.loss or 0)
    monitor = best.monitor
    yield f"Best {monitor}{where}: {best.metrics[monitor]:.4f}, in {best.folder}"
    if (top := best.intervals.get(monitor)) and all(monitor in e.intervals for e in others):
        if close := [e.folder for e in others if e.intervals[monitor].is_within_noise_of(top)]:
            yield f"  Its lead is within noise over {some(close)}."
        else:
            yield "  Its lead is more than noise."
    data = [key for key in differing_settings(entries) if key.startswith("data.")]
    if best.validation.size is None and (data := [key for key in data if key not in LOADING]):
        yield f"  That holds only if {some(data)} leaves the validation set as it is."


def _score(entry: RunRecord, name: str) -> str:
    return f"{entry.metrics[name]:.4f}" if name in entry.metrics else ABSENT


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
