"""Telling which column of a table is which, from its header and its cells."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from onward.engine.errors import UserError, suggest
from onward.engine.text import some
from onward.tasks.images.data.cells import as_flag, is_number, loosely
from onward.tasks.images.data.groups import is_subject
from onward.tasks.images.data.listing import Question, words_in

Columns = Mapping[str, Any]
"""For each role, the header or the number (from 1) that the user gave. Labels may have several."""
Cells = Mapping[int, Sequence[str]]
"""Some columns, by their places."""

HEADERS = {
    "file": "file filename filepath path image imagename imagepath imagefile imagefilename imageid "
    "img imgname imgpath imgid picture photo fname name id",
    "label": "label labels class classes category target",
    "split": "split partition",
    "group": "group groupid",
}
OWN_HEADER = ["path", "label", "split", "group"]  # as `onward data` writes it
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}([ T].*)?")
BOX = re.compile(r"width|height|(roi|bbox)?[xy](min|max|1|2)?")
FEWEST_ROWS = 6  # to say that a column's values never repeat, or never change


def plain(header: object) -> str:
    """A header without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(header).casefold())


def headed(role: str, header: Sequence[str], given: Columns) -> list[int]:
    """The columns whose header fits `role`. One that the user gave another role does not."""
    if given.get(role) is not None:
        return [column for column, name in enumerate(header) if plain(name) == plain(given[role])]
    names = set(HEADERS[role].split()) - {plain(name) for name in given.values()}
    if header[:4] == OWN_HEADER:
        return [column for column in range(4) if header[column] in names]
    found = [column for column, name in enumerate(header) if plain(name) in names]
    if role == "label":  # also `ClassId`, and else `Finding Labels`
        words = [[w for w in words_in(name) if w not in ("id", "name", "idx")] for name in header]
        found = [c for c, own in enumerate(words) if "".join(own) in names]
        return found or [c for c, own in enumerate(words) if names.intersection(own[-1:])]
    return found


def find_column(role: str, header: Sequence[str], given: Columns, table: object) -> int | None:
    """The one column for `role`, if there is one."""
    found, wanted = headed(role, header, given), given.get(role)
    if not found and isinstance(wanted, int) and 1 <= wanted <= len(header):
        return wanted - 1
    if not found and wanted is not None:
        raise UserError(
            f"data.columns.{role}={wanted} is not a column of {table}.",
            suggest(wanted, filter(None, header)) if any(header) else "Give the column's number.",
        )
    if len(found) > 1:
        raise undecided(role, header, [[column] for column in found], table)
    return found[0] if found else None


def undecided(
    role: str, header: Sequence[str], choices: list[list[int]], table: object
) -> Question:
    places = sorted(column for choice in choices for column in choice)
    names = some((f"{column + 1} {header[column]}".strip() for column in places), 20)
    return Question(
        f"The {role} column of {table} is not clear: "
        + (f"it could be any of columns {names}." if choices else "no column could be it."),
        f"Give its header or its number as data.columns.{role}.",
        [{f"data.columns.{role}": setting_for(choice, header)} for choice in choices],
    )


def setting_for(choice: list[int], header: Sequence[str]) -> Any:
    """By header, where that is unique."""
    keys = list(map(plain, header))
    names = [header[c] if keys[c] and keys.count(keys[c]) == 1 else c + 1 for c in choice]
    return names if len(names) > 1 else names[0]


def label_choices(
    header: Sequence[str], free: Cells, given: Columns, problem: str
) -> list[list[int]]:
    """Each way to take labels from the `free` columns: one column, or several of yes and no."""
    if problem == "regression":
        free = {c: cells for c, cells in free.items() if _share(cells, is_number) > 0.5} or free
    if named := [column for column in headed("label", header, given) if column in free]:
        names = [c for c in named if _share(free[c], is_number) < 0.5]
        pairs = set(zip(*(free[c] for c in named), strict=True))
        is_one = len(names) == 1 and all(len(set(free[c])) == len(pairs) > 1 for c in named)
        return [names] if is_one else [[column] for column in named]  # class_id beside class_name
    has_box = {"width", "height"} <= set(map(plain, header))
    free = {
        c: v
        for c, v in free.items()
        if any(v) and not (has_box and BOX.fullmatch(plain(header[c])))
    }
    flags = [c for c in free if plain(header[c]) and _share(free[c], as_flag) > 0.75]
    singles = [c for c in free if not is_subject(header[c]) and _could_be_labels(free[c], problem)]
    if len(flags) < 2 or problem == "regression":
        return [[c] for c in sorted(singles, key=lambda c: _share(free[c], is_number) > 0.5)]
    return [flags, *([c] for c in singles if c not in flags and _repeats(free[c], 3))]


def flagged(
    header: Sequence[str], free: Cells, label_map: Mapping[str, str | None]
) -> list[str | None]:
    """For each row, the headers that say yes, as a JSON list. None if the row does not say."""
    names = [header[column] or str(column + 1) for column in free]
    mapped = {loosely(old): new for old, new in label_map.items()}
    values = {
        cell: mapped.get(loosely(cell), cell) for cells in free.values() for cell in set(cells)
    }
    flags = {cell: as_flag(value) for cell, value in values.items() if value}
    has_zero = "0" in {loosely(cell) for cell in flags if loosely(cell) not in mapped}
    for cell in sorted(cell for cell in flags if loosely(cell) not in mapped or not flags[cell]):
        if not flags[cell] or (has_zero and loosely(cell) == "-1"):  # which may mean "uncertain"
            name = next(n for n, cells in zip(names, free.values(), strict=True) if cell in cells)
            raise Question(
                f"The column {name} holds {cell!r}, among columns that say yes or no.",
                "Say with data.label_map whether that is no, yes, or an image to leave out.",
                [{"data.label_map": {**label_map, loosely(cell): new}} for new in ("0", "1", None)],
            )
    says_no, dropped = "no" in flags.values(), {c for c, value in values.items() if value is None}
    return [
        None
        if not dropped.isdisjoint(row) or (says_no and not any(row))
        else json.dumps([n for n, cell in zip(names, row, strict=True) if flags.get(cell) == "yes"])
        for row in zip(*free.values(), strict=True)
    ]


def _could_be_labels(cells: Sequence[str], problem: str) -> bool:
    """Classes repeat, and measurements are numbers. Dates, row numbers and remarks are neither."""
    filled = list(filter(None, cells))
    if _share(cells, DATE.fullmatch) > 0.5:
        return False
    if len(cells) < FEWEST_ROWS:
        return True
    if len(set(filled)) < 2 or (2 * len(filled) < len(cells) and problem != "multilabel"):
        return False
    is_count = problem != "regression" and all(map(str.isdecimal, filled))
    return len(set(filled)) < len(filled) or (_share(cells, is_number) > 0.5 and not is_count)


def _repeats(cells: Collection[str], times: int) -> bool:
    return len(set(cells)) * times <= len(cells)


def _share(cells: Iterable[str], fits: Any) -> float:
    """Of the cells that are not blank."""
    filled = list(filter(None, cells))
    verdicts = {cell: bool(fits(cell)) for cell in set(filled)}
    return sum(map(verdicts.__getitem__, filled)) / max(len(filled), 1)
