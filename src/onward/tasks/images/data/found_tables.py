"""The tables in a folder that name its pictures."""

import posixpath
import re
from collections import Counter

from onward.engine.errors import UserError
from onward.engine.outputs import is_scored_table
from onward.tasks.images.data import tables
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.labels import LabelTable
from onward.tasks.images.data.listing import split_named
from onward.tasks.images.data.sheet import NamesNoPicture

NOT_LABELS = re.compile(
    r"submission|predict|licen[sc]e|readme|credits|attribution"
    r"|^(suspects|outliers|duplicates)\.csv$",  # from `onward review`
    re.IGNORECASE,
)
MOST_AT_ONE_DEPTH = 40
"""More files of one kind than this are notes on single pictures or classes."""


def candidates(files: list[str], pictures: list[str]) -> list[str]:
    """The files that are worth opening."""
    found = [file for file in files if file.lower().endswith(tables.SUFFIXES)]
    stems = {posixpath.splitext(file)[0] for file in pictures} if found else set()
    found = [f for f in found if posixpath.splitext(f)[0] not in stems]
    kinds = Counter(map(_kind, found))
    found = [file for file in found if kinds[_kind(file)] <= MOST_AT_ONE_DEPTH]
    return [file for file in found if not NOT_LABELS.search(posixpath.basename(file))]


def _kind(file: str) -> tuple[int, str]:
    return file.count("/"), posixpath.splitext(file)[1]


def open_tables(
    files: list[str], index: FileIndex, given: Columns
) -> tuple[list[LabelTable], list[UserError]]:
    """Those of `files` whose rows mostly name pictures, and what is wrong with unreadable ones."""
    found, errors = [], []
    for file in files:
        if is_scored_table(index.root / file):
            continue
        try:
            table = LabelTable(index.root / file, index, given, split_of_table(file))
            named = table.sampled_files()
        except NamesNoPicture:
            continue
        except UserError as error:
            errors.append(error)
        else:
            if 2 * sum(map(bool, named)) > len(named) or not _names_numbers(table):
                found.append(table)
    return found, errors


def _names_numbers(table: LabelTable) -> bool:
    """Any table of numbers names a few of 1.jpg, 2.jpg... by chance."""
    return any("".join(cells[table.file_column :][:1]).isdecimal() for _, cells in table.rows[:20])


def split_of_table(file: str) -> str | None:
    """From its name, such as trainLabels.csv, or else from the nearest folder that has one."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", file).split("/")
    return next(filter(None, map(split_named, reversed(parts))), None)


def splits_in_lists(files: list[str], index: FileIndex) -> dict[str, dict[str, str]]:
    """For each list such as train.txt, with a picture a line: the split of each picture in it."""
    lists = {}
    for file in files:
        if file.lower().endswith(".txt") and (split := split_named(posixpath.basename(file))):
            try:
                (rows,) = tables.read_sheets(index.root / file).values()
            except UserError:
                continue
            matches = [index.matches(cells[0], split) for _, cells in rows if len(cells) == 1]
            named = {found[0]: split for found in matches if len(found) == 1}
            if 2 * len(named) > len(rows):
                lists[file] = named
    return lists
