"""Telling which column of a table is which."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onward.engine.errors import UserError, suggest
from onward.engine.text import some

Columns = Mapping[str, Any]
"""For each role, the header or the number (from 1) that the user gave. Labels may have several."""

HEADERS = {
    "file": "file filename filepath path image imagename imagepath imagefile imagefilename imageid "
    "img imgname imgpath imgid picture photo fname name id",
    "label": "label labels labelname class classes classname category target",
    "split": "split set subset partition dataset",
    "group": "group groupid",
}
YES = {"1", "1.0", "1,0", "true", "yes"}
NO = {"0", "0.0", "0,0", "false", "no"}


def plain(header: object) -> str:
    """A header without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(header).casefold())


def candidates(role: str, header: Sequence[str], given: Columns) -> list[int]:
    """The columns whose header fits `role`. One that the user gave another role does not."""
    if given.get(role) is None:
        taken = {plain(name) for name in given.values() if name is not None}
        names = set(HEADERS[role].split()) - taken
    else:
        names = {plain(given[role])}
    return [column for column, name in enumerate(header) if plain(name) in names]


def find_column(role: str, header: Sequence[str], given: Columns, table: str) -> int | None:
    """The one column for `role`, if there is one."""
    found, wanted = candidates(role, header, given), given.get(role)
    if not found and isinstance(wanted, int) and 1 <= wanted <= len(header):
        return wanted - 1
    if not found and wanted is not None:
        raise UserError(
            f"data.columns.{role}={wanted} is not a column of {table}.",
            suggest(wanted, filter(None, header)) if any(header) else "Give the column's number.",
        )
    if len(found) > 1:
        raise undecided(role, header, found, table)
    return found[0] if found else None


def label_column(header: Sequence[str], given: Columns, free: list[int], table: str) -> int:
    """The column headed as labels, or else the only one that is `free` of another role."""
    column = find_column("label", header, given, table)
    if column is None and len(free) != 1:
        raise undecided("label", header, free, table)
    return free[0] if column is None else column


def undecided(role: str, header: Sequence[str], columns: list[int], table: str) -> UserError:
    names = ", ".join(f"{column + 1} {header[column]}".strip() for column in columns)
    choices = f"it could be any of columns {names}" if columns else "no column is left for it"
    return UserError(
        f"The {role} column of {table} is not clear: {choices}.",
        f"Give its header or its number: data.columns.{role}=...",
    )


def label_columns(
    header: Sequence[str],
    given: Columns,
    free: list[int],
    table: str,
    cells_of: Callable[[int], Iterable[str]],
) -> list[int]:
    """One column of labels, or several of 0 and 1 that are each headed by their label."""
    if isinstance(wanted := given.get("label"), list):
        return [label_column(header, {"label": name}, free, table) for name in wanted]
    if wanted is None and not candidates("label", header, given):
        others = [c for c in free if plain(header[c]) and c not in candidates("file", header, {})]
        shares = {c: _share_of_flags(cells_of(c)) for c in others}
        # A column with a few other values is taken too, so that they are reported.
        if len(flags := [c for c in others if shares[c] > 0.75]) > 1:
            if rivals := [c for c in others if c not in flags and _could_be_labels(cells_of(c))]:
                names = some((header[c] for c in flags), len(flags), ",")
                error = undecided("label", header, sorted(flags + rivals), table)
                fix = f"For the columns of 0 and 1, set 'data.columns.label=[{names}]'."
                raise UserError(error.cause, f"{error.fix} {fix}")
            return flags
    return [label_column(header, given, free, table)]


def _share_of_flags(cells: Iterable[str]) -> float:
    filled = [cell.casefold() for cell in cells if cell]
    return sum(cell in YES or cell in NO for cell in filled) / max(len(filled), 1)


def _could_be_labels(cells: Iterable[str]) -> bool:
    """Classes repeat. Ids, sizes and notes mostly do not."""
    filled = list(filter(None, cells))
    return 1 < len(set(filled)) <= len(filled) / 3


def flagged(cells: Mapping[str, str], place: str) -> str:
    """The headers of the cells that say 1, as a JSON list. A row of blanks has no label at all."""
    for name, cell in cells.items():
        if cell and cell.casefold() not in YES | NO:
            raise UserError(
                f"The column {name} holds {cell!r} in {place}, where 0 or 1 is expected.",
                "Correct it, or name the label columns: 'data.columns.label=[first,second]'.",
            )
    names = [name for name, cell in cells.items() if cell.casefold() in YES]
    return json.dumps(names, ensure_ascii=False) if any(cells.values()) else ""
