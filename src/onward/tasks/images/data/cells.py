"""Reading one cell of a table: as a name, a number, or yes and no."""

import json
import math
import re
import unicodedata
from typing import Any

from onward.engine.text import FORMULA_STARTS

INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # in a table that was saved from a terminal
FLAGS = dict.fromkeys(["1", "true", "yes", "y"], "yes")
FLAGS |= dict.fromkeys(["0", "-1", "false", "no", "n"], "no")


def tidy(cell: str) -> str:
    cell = cell.translate(INVISIBLE).strip()
    if cell.startswith('="') and cell.endswith('"'):  # how exports protect leading zeros
        return cell[2:-1]
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


def as_cell(value: Any) -> str:
    """A typed value as text. A list becomes JSON, so that its items stay apart."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else tidy(str(value))


def as_number(cell: str, point: str = ".") -> float | None:
    """`point` is the decimal mark. The other mark, a space or an apostrophe may part thousands."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    between = "[ '\u2019,]" if point == "." else "[ '\u2019.]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)"
    pattern = rf"[-+]?({digits}(\{point}\d*)?|\{point}\d+)([eE][-+]?\d+)?"
    if not re.fullmatch(pattern, text, re.ASCII):
        return None
    value = float(re.sub(between, "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return as_number(cell) is not None or as_number(cell, ",") is not None


def as_flag(cell: str) -> str | None:
    return FLAGS.get(loosely(cell))


def loosely(name: str) -> str:
    """What two spellings of one name share: `Rose.` and `rose`, or `01` and `1.0`."""
    text = unicodedata.normalize("NFKC", COLOUR_CODE.sub("", name)).casefold()
    if (number := as_number(text.replace(",", "."))) is not None and abs(number) < 1e15:
        return text if number % 1 else str(int(number))
    return " ".join(text.replace("_", " ").split()).rstrip(".") or text
