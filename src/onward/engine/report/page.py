"""Writing report.html from what is in a run folder."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from onward.engine.errors import UserError
from onward.engine.files import write_text
from onward.engine.report.chart import Chart, Point
from onward.engine.run import Run, read_metrics
from onward.engine.text import leaves

_TITLES = {
    "loss": "Loss",
    "acc": "Accuracy",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}
_MOST_CHARTS = 18
PAGE = "engine/report/page.html"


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
        # A test split is scored once, and per-class columns such as `val/recall/cat` are too many.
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
    for row in read_metrics(path):
        for name in filter(lambda name: name not in ("step", "epoch"), row):
            with suppress(KeyError, ValueError):  # a damaged cell
                columns[name].append((float(row["step"]), float(row[name])))
    return columns


def write_page(
    folder: Path, notes: Sequence[str] = (), template: str = PAGE, **values: Any
) -> Path:
    """`notes` say what is left out. A task adds sections with a `template` that extends PAGE."""
    run = Run(folder)
    summary = run.summary
    curves = read_curves(run.metrics_file, summary.get("global_step") or 0)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onward", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "percent": "{:.1%}".format, "leaves": leaves}
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False, default=str)
    page = environment.get_template(template).render(
        name=folder.resolve().name,
        summary=summary,
        events=summary.get("events") or [],
        charts=curves.charts,
        notes=[*notes, *curves.notes],
        settings=_settings(run),
        **values,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _settings(run: Run) -> dict[str, Any]:
    try:
        return run.read_settings() or {}
    except UserError as error:
        return {"not readable": error.cause}


def _figure(value: Any) -> str:
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 1e7):
        return f"{value:.4g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)
