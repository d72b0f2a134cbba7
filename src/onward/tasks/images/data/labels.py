"""Images labelled by a table: finding the tables in a folder, their header, and their rows."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.engine.outputs import is_scored_table
from onward.tasks.images.data import columns, tables
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex, split_of
from onward.tasks.images.data.listing import (
    SPLITS,
    Files,
    ImageRecord,
    Listing,
    composed,
    split_named,
)
from onward.tasks.images.data.tables import Row, read_sheets

SAMPLE_ROWS = 500
IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|bmp|gif|tiff?|heic)$", re.IGNORECASE)
log = logging.getLogger(__name__)
BOXES = re.compile(r"(\S+)(?: \d+){4}(?: \1(?: \d+){4})*")
"""A class and the boxes around it, as in Kaggle's copy of ImageNet."""
NOT_LABELS = re.compile(
    r"submission|predict|licen[sc]e|readme|credits|attribution"
    r"|^(suspects|outliers|duplicates)\.csv$",  # from `onward review`
    re.IGNORECASE,
)
MOST_AT_ONE_DEPTH = 40
"""More files of one kind than this are notes on single images or classes."""


class NamesNoImage(UserError):
    """The file is not a table of these images."""


def image_sheet(table: Path, index: FileIndex) -> list[Row]:
    """The one sheet that names images."""
    sheets = {
        title: rows
        for title, rows in read_sheets(table).items()
        if any(_names_a_file(row, index) for row in rows[:SAMPLE_ROWS])
    }
    if not sheets:
        raise NamesNoImage(
            f"No row of {table} gives a file under {index.root} and a label.",
            "Set data.root to the folder that the table's file names are in. "
            "For images in class folders, set data.labels=null.",
        )
    if len(sheets) > 1:
        raise UserError(
            f"Several sheets of {table} name images: {', '.join(sheets)}.",
            "Put the labels on one sheet, with a split column if need be, and hide the others.",
        )
    return next(iter(sheets.values()))


def _names_a_file(row: Row, index: FileIndex) -> bool:
    cells = list(filter(None, row[1]))
    return len(cells) > 1 and any(cell in index for cell in cells)


def header_and_body(
    rows: list[Row], index: FileIndex, given: Columns
) -> tuple[list[str], list[Row]]:
    """Titles may stand above the header, and there may be no header at all."""
    first = next(at for at, row in enumerate(rows) if _names_a_file(row, index))
    width = len(rows[first][1])

    def likeness(at: int) -> tuple[int, int, int]:
        cells = list(filter(None, rows[at][1]))
        known = sum(bool(columns.candidates(role, cells, given)) for role in columns.HEADERS)
        return known, len(cells), -at

    above = [at for at in range(first) if sum(map(bool, rows[at][1])) > 1]
    if not above:
        return [""] * max(len(cells) for _, cells in rows[first:][:SAMPLE_ROWS]), rows[first:]
    at = max(above, key=likeness)
    return rows[at][1] + [""] * (width - len(rows[at][1])), rows[at + 1 :]


def file_column(
    header: list[str], sample: list[tuple[str, ...]], index: FileIndex, given: Columns, table: str
) -> int:
    """The column of `sample` that names the most files; a fitting header comes first."""
    if given.get("file") is not None:
        return columns.find_column("file", header, given, table) or 0
    named = set(columns.candidates("file", header, given))
    scores = []
    for column in range(len(header)):
        cells = {cell for cell in set(sample[column]) if cell in index}
        # Row numbers fit files called 1.jpg, 2.jpg... by chance; names with letters do not.
        words = sum(not cell.isdecimal() for cell in cells)
        scores.append(
            (words > 0 and 2 * words > len(cells), bool(cells) and column in named, len(cells))
        )
    top = max(scores)
    best = [column for column, score in enumerate(scores) if score == top]
    pairs = {pair for c in best[1:] for pair in zip(sample[best[0]], sample[c], strict=True)}
    if any(index.matches(one) != index.matches(other) for one, other in pairs):
        raise columns.undecided("file", header, best, table)
    _refuse_chance_match(header, sample, index, best[0], table)
    return best[0]


def _refuse_chance_match(
    header: list[str], sample: list[tuple[str, ...]], index: FileIndex, chosen: int, table: str
) -> None:
    """Numbers are not taken for files while a column of image names says otherwise."""
    numbers = sample[chosen]
    if not all(cell.isdecimal() for cell in numbers if cell in index):
        return
    for column, cells in enumerate(sample):
        if column != chosen and 2 * sum(map(bool, map(IMAGE_NAME.search, cells))) > len(cells):
            raise UserError(
                f"Column {column + 1} {header[column]} of {table} holds image names, such as "
                f"{max(cells)!r}, but they are not the files under {index.root}.",
                "Set data.root to the folder of those images. If the numbers in column "
                f"{chosen + 1} are the files' names, set data.columns.file={chosen + 1}.",
            )


@dataclass(frozen=True)
class LabelRow:
    row: int
    file: str
    label: str
    split: str | None = None
    group: str | None = None
    """Split and group are None where the table has no such column."""


def list_table(table: Path, root: Path, files: list[str], given: Columns) -> Listing:
    """List the images that `table` names among `files`, which are relative to `root`."""
    return LabelTable(table, FileIndex(root, files), given).listing()


class LabelTable:
    """A table that names images. `split` is the one that it is about, if that is known."""

    def __init__(
        self, path: Path, index: FileIndex, given: Columns, split: str | None = None
    ) -> None:
        self.path, self.index, self.given, self.split = path, index, given, split
        self.header, self.rows = header_and_body(image_sheet(path, index), index, given)
        self._sample = [self._column(c, SAMPLE_ROWS) for c in range(len(self.header))]

    @cached_property
    def file_column(self) -> int:
        return file_column(self.header, self._sample, self.index, self.given, str(self.path))

    def sampled_files(self) -> list[str | None]:
        """The file of each of the first rows."""
        found = (self._matches(cell, self.split) for cell in self._sample[self.file_column])
        return [files[0] if files else None for files in found]

    def has_label_header(self) -> bool:
        return bool(columns.candidates("label", self.header, self.given))

    def listing(self, keep_blank: bool = False, classes: Collection[str] = ()) -> Listing:
        """`classes` are known from another split. They tell the label column where nothing does."""
        listing = Listing(Files(self.index.root), [], origin=self.path.name)
        seen: dict[str, tuple[int, ImageRecord]] = {}
        for entry in track(self._entries(classes), "Matching rows to files", unit="rows"):
            place = f"row {entry.row} of {self.path}"
            split = _split(entry, place)
            file = self._file(entry, split or self.split, place)
            if file is None:
                listing.skipped[place] = f"no file {entry.file!r} under {self.index.root}"
            elif entry.label or keep_blank:
                image = ImageRecord(file, composed(entry.label), split, entry.group or None)
                first_row, first = seen.setdefault(file, (entry.row, image))
                if first != image:
                    raise UserError(
                        f"Rows {first_row} and {entry.row} of {self.path} disagree about {file}.",
                        "Keep one of them: an image has one row. Several labels go in one cell, "
                        "as a;b, with data.problem=multilabel.",
                    )
            elif (split or self.split or split_of(file)) != "test":  # it often has no labels
                listing.skipped[place] = f"no label for {entry.file!r}"
                listing.reported.add(file)
        listing.images = with_folder_splits([image for _, image in seen.values()])
        return listing

    def _column(self, column: int, most: int | None = None) -> tuple[str, ...]:
        return tuple("".join(cells[column : column + 1]) for _, cells in self.rows[:most])

    @cached_property
    def _beside(self) -> FileIndex | None:
        """The files in the table's own folder, if those are what it names."""
        near, cells = self.index.within(self.path.parent), self._sample[self.file_column]
        return near if near and 2 * sum(cell in near for cell in cells) > len(cells) else None

    def _matches(self, cell: str, split: str | None) -> list[str]:
        is_near = self._beside and (cell in self._beside or not {"/", "\\"} & set(cell))
        return ((is_near and self._beside) or self.index).matches(cell, split)

    def _file(self, entry: LabelRow, split: str | None, place: str) -> str | None:
        found = self._matches(entry.file, split)
        if len(found) > 1:
            raise UserError(
                f"{entry.file!r} in {place} could be {found[0]} or {found[1]}.",
                "Write the path in full, or set data.root to the folder that the table is about.",
            )
        return found[0] if found else None

    def _entries(self, classes: Collection[str]) -> Iterator[LabelRow]:
        header, (roles, labels) = self.header, self._roles(classes)
        for number, cells in self.rows:
            filled = list(filter(None, cells))
            is_note = filled == cells[:1] and cells[0] not in self.index
            if is_note or cells == header[: len(cells)]:  # joined tables repeat their header
                continue
            padded = cells + [""] * (len(header) - len(cells))
            used = {role: padded[column] for role, column in roles.items()}
            used["label"] = padded[labels[0]]
            if (boxes := BOXES.fullmatch(used["label"])) and boxes[1] in classes:
                used["label"] = boxes[1]
            if any(cells[len(header) :]) or "\n" in "".join(used.values()):
                raise UserError(
                    f"Row {number} of {self.path} does not fit: it has more than {len(header)} "
                    "cells, or a line break inside one.",
                    "Put quotation marks around a cell that holds the separator, and close them.",
                )
            if len(labels) > 1 and used["file"] in self.index:  # a row of totals names no file
                flags = {header[column] or str(column + 1): padded[column] for column in labels}
                used["label"] = columns.flagged(flags, f"row {number} of {self.path}")
            yield LabelRow(number, **used)

    def _roles(self, classes: Collection[str]) -> tuple[dict[str, int], list[int]]:
        """The column of each role, and those of the labels."""
        header, sample, table = self.header, self._sample, str(self.path)
        roles = {"file": self.file_column}
        for role in ("split", "group"):
            if (column := columns.find_column(role, header, self.given, table)) is not None:
                roles[role] = column
        free = [c for c in range(len(header)) if c not in roles.values() and any(self._column(c))]
        if "split" not in roles:  # whatever its header, a column of nothing but splits is one
            splits = [c for c in free if {*map(split_named, filter(None, sample[c]))} <= {*SPLITS}]
            if len(splits := [c for c in splits if any(sample[c])]) == 1 < len(free):
                roles["split"] = free.pop(free.index(splits[0]))
        if len(known := [c for c in free if set(sample[c]) <= set(classes)]) == 1:
            free = known
        labels = columns.label_columns(header, self.given, free, table, self._column)
        used = [f"{role} from column {c + 1} {header[c]}".strip() for role, c in roles.items()]
        one = f"label from column {labels[0] + 1} {header[labels[0]]}".strip()
        used.append(one if len(labels) == 1 else f"labels from {len(labels)} columns of 0 and 1")
        log.info("Reading %s: %s.", table, ", ".join(used))
        return roles, labels


def _split(entry: LabelRow, place: str) -> str | None:
    if entry.split is None or not ((entry.file and entry.label) or entry.split):
        return None
    if split := split_named(entry.split):
        return split
    raise UserError(f"The split in {place} is {entry.split!r}.", suggest(entry.split, SPLITS))


def with_folder_splits(images: list[ImageRecord]) -> list[ImageRecord]:
    """Without a split column, files that all lie in split folders keep those splits."""
    if not images or images[0].split:
        return images
    shared = len(posixpath.commonpath([posixpath.dirname(p.name) for p in images]))
    folders = [posixpath.dirname(p.name)[shared:].lstrip("/").partition("/")[0] for p in images]
    splits = list(map(split_named, folders))
    if None in splits:
        return images
    return [image._replace(split=split) for image, split in zip(images, splits, strict=True)]


def candidates(files: list[str], images: list[str]) -> list[str]:
    """The files that are worth opening."""
    found = [file for file in files if file.lower().endswith(tables.SUFFIXES)]
    stems = {posixpath.splitext(file)[0] for file in images} if found else set()
    found = [f for f in found if posixpath.splitext(f)[0] not in stems]
    kinds = Counter(map(_kind, found))
    found = [file for file in found if kinds[_kind(file)] <= MOST_AT_ONE_DEPTH]
    return [file for file in found if not NOT_LABELS.search(posixpath.basename(file))]


def _kind(file: str) -> tuple[int, str]:
    return file.count("/"), posixpath.splitext(file)[1]


def open_tables(
    files: list[str], index: FileIndex, given: Columns
) -> tuple[list[LabelTable], list[UserError]]:
    """Those of `files` whose rows mostly name images, and what is wrong with unreadable ones."""
    found, errors = [], []
    for file in files:
        if is_scored_table(index.root / file):
            continue
        try:
            table = LabelTable(index.root / file, index, given, split_of_table(file))
            named = table.sampled_files()
        except NamesNoImage:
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
    """For each list such as train.txt, with an image a line: the split of each image in it."""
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
