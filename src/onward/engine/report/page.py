"""Writing report.html from what is in a run folder."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from onward.engine.errors import UserError
from onward.engine.files import write_text
from onward.engine.report.curves import read_curves
from onward.engine.run import Run

PAGE = "engine/report/page.html"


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
    environment.filters |= {"figure": _figure, "percent": "{:.1%}".format, "leaves": _leaves}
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


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            text = json.dumps(value, ensure_ascii=False, default=str)
            yield f"{prefix}{key}", value if isinstance(value, str) else text
