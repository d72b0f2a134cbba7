"""Writing report.html from what is in a run folder.

A chart's geometry is worked out here, and chart.html turns it into SVG. A plotting library would
take longer to import than the whole report takes to make.
"""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import jinja2

from onward.engine.errors import UserError
from onward.engine.files import write_text
from onward.engine.intervals import intervals_of
from onward.engine.outputs import writing_output
from onward.engine.run import Run, read_metrics
from onward.engine.secrets import redact
from onward.engine.short_paths import shortener, shown
from onward.engine.text import leaves

Point = tuple[float, float]
_MOST_POINTS = 600
_TITLES = {
    "loss": "Loss",
    "acc": "Accuracy",
    "map": "Mean average precision",
    "auroc": "Area under the ROC curve",
    "ap": "Average precision",
    "mae": "Mean absolute error",
    "r2": "R²",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}
_MOST_CHARTS = 18
PAGE = "engine/report/page.html"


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
    folder: Path,
    notes: Sequence[str] = (),
    template: str = PAGE,
    unused: Sequence[str] = (),
    **values: Any,
) -> Path:
    """`notes` say what is left out. A task adds sections with a `template` that extends PAGE.

    `unused` are the beginnings of the settings that had no effect.
    """
    run = Run(folder)
    summary = run.summary
    curves = read_curves(run.metrics_file, summary.get("global_step") or 0)
    try:
        settings = run.read_settings() or {}
    except UserError as error:
        settings = {"not readable": error.cause}
    if not str((settings.get("trainer") or {}).get("precision")).startswith("16-mixed"):
        unused = [*unused, "amp.init_", "amp.growth_", "amp.backoff_", "amp.min_", "amp.max_"]
    page = render(
        template,
        shortener(settings, folder),
        name=folder.resolve().name,
        summary=summary,
        intervals=intervals_of(summary, settings),
        events=summary.get("events") or [],
        charts=curves.charts,
        notes=[*notes, *curves.notes],
        settings={
            key: value
            for key, value in leaves(shown(settings, folder)).items()
            if not key.startswith(tuple(unused))
        },
        **{"verdict": summary.get("verdict")} | values,
    )
    write_text(run.report_file, page)
    return run.report_file


def write_findings(path: Path, key: str, settings: dict[str, Any], /, **page: Any) -> None:
    """A page outside any run, at the place that `key` named."""
    with writing_output(path, key) as temporary:
        write_text(temporary, render(shorten=shortener(settings), **page))


def render(template: str, shorten: Callable[[str], str], **values: Any) -> str:
    return templates(shorten).get_template(template).render(**values)


class _Compiled(jinja2.BytecodeCache):
    """Each page has an environment of its own, and compiling its templates is most of its time."""

    code: ClassVar[dict[str, Any]] = {}

    def load_bytecode(self, bucket: Any) -> None:
        bucket.code = self.code.get(bucket.checksum + bucket.key)

    def dump_bytecode(self, bucket: Any) -> None:
        self.code[bucket.checksum + bucket.key] = bucket.code


def templates(shorten: Callable[[str], str]) -> jinja2.Environment:
    def for_others(value: Any) -> Any:
        """A page may be mailed. Markup has been through here already, and an image is no text."""
        is_text = type(value) is str or isinstance(value, Path)
        return shorten(redact(str(value))) if is_text and str(value)[:5] != "data:" else value

    environment = jinja2.Environment(
        finalize=for_others,
        bytecode_cache=_Compiled(),
        loader=jinja2.PackageLoader("onward", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "percent": "{:.1%}".format, "leaves": leaves}
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False, default=str)
    environment.globals["render"] = lambda part, values: render(part, shorten, **values)
    return environment


def _figure(value: Any) -> str:
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 1e7):
        return f"{value:.4g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)
