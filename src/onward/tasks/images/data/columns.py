"""Which column of a table is which."""

import re
from collections.abc import Mapping, Sequence

from onward.engine.errors import UserError, suggest

Columns = Mapping[str, str | int | None]
"""For each role, the header or the number (from 1) that the user gave."""

HEADERS = {
    "file": "file filename filepath path image imagename imagepath imagefile imagefilename imageid "
    "img imgname imgpath imgid picture photo fname name id",
    "label": "label labels labelname class classes classname category target",
    "split": "split set subset partition dataset",
    "group": "group groupid",
}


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
