"""From metrics.csv to charts: `train/loss` and `val/loss` share the chart of the loss."""

import csv
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from onward.engine.report.chart import Chart, Point

_TITLES = {
    "loss": "Loss",
    "acc": "Accuracy",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}
_MOST_CHARTS = 18


@dataclass(frozen=True)
class Curves:
    charts: list[Chart]
    notes: list[str]


def read_curves(path: Path, last_step: int) -> Curves:
    groups: dict[str, dict[str, list[Point]]] = defaultdict(dict)
    notes = []
    for name, points in _read_columns(path).items():
        split, _, rest = name.partition("/")
        if broken := [step for step, value in points if not math.isfinite(value)]:
            notes.append(
                f"{name} is not finite in {len(broken)} rows, first at step {broken[0]:.0f}."
            )
        finite = [(step, value) for step, value in points if math.isfinite(value)]
        # A test split is scored once, and `val/recall/cat` and its kin would drown the rest.
        if finite and split != "test" and "/" not in rest:
            groups[rest if split in ("train", "val") and rest else split][name] = finite
            last_step = max(last_step, int(finite[-1][0]))
    order = [*(key for key in _TITLES if key in groups), *sorted(groups.keys() - _TITLES.keys())]
    if len(order) > _MOST_CHARTS:
        notes.append(f"{len(order) - _MOST_CHARTS} more quantities are in metrics.csv only.")
    charts = [
        Chart(_TITLES.get(key, key), dict(sorted(groups[key].items())), "step", max(last_step, 1))
        for key in order[:_MOST_CHARTS]
    ]
    return Curves(charts, notes)


def _read_columns(path: Path) -> dict[str, list[Point]]:
    columns = defaultdict(list)
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            # A live or killed run may be half way through its last row.
            for row in csv.DictReader(line for line in file if line.endswith("\n")):
                step = _number(row.get("step"))
                for name, cell in row.items():
                    value = _number(cell) if cell and name not in ("step", "epoch") else None
                    if step is not None and value is not None:
                        columns[name].append((step, value))
    return columns


def _number(cell: str | None) -> float | None:
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
