"""Formatting text for terminals, logs and spreadsheets."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, keep: str = "\n\t") -> str:
    """With escapes for control characters, which a terminal would obey, and for stray bytes."""
    return CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def as_text(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    risky = cell.startswith(FORMULA_STARTS) or cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if risky else cell


def some(names: Iterable[object], most: int = 5, between: str = ", ", last: str = " and") -> str:
    """The first `most` names, and a count of the rest: `a, b and 3 more`."""
    words = list(map(str, names))
    rest = f"{last} {len(words) - most} more" if len(words) > most else ""
    return between.join(words[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def leaves(tree: dict[str, Any]) -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys. An empty dictionary gives no leaf."""
    flat: dict[str, Any] = {}
    for name, node in tree.items():
        if isinstance(node, dict):
            flat |= {f"{name}.{key}": value for key, value in leaves(node).items()}
        else:
            flat[str(name)] = node
    return flat


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy, with each string in it put through `change`."""
    if isinstance(value, dict):
        return {key: map_text(part, change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_text(part, change) for part in value)
    return change(value) if isinstance(value, str) else value


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned plain text, which reads the same in a terminal and in a log."""
    lines = [[printable(str(cell), keep="") for cell in row] for row in (headers, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def figures(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
