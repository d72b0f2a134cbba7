"""Pictures labelled by a table."""

import logging
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import columns
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex, split_of
from onward.tasks.images.data.listing import SPLITS, Files, Listing, Picture, composed, split_named
from onward.tasks.images.data.sheet import SAMPLE_ROWS, file_column, header_and_body, picture_sheet

log = logging.getLogger(__name__)
BOXES = re.compile(r"(\S+)(?: \d+){4}(?: \1(?: \d+){4})*")
"""A class and the boxes around it, as in Kaggle's copy of ImageNet."""


@dataclass(frozen=True)
class LabelRow:
    row: int
    file: str
    label: str
    split: str | None = None
    group: str | None = None
    """Split and group are None where the table has no such column."""


def list_table(table: Path, root: Path, files: list[str], given: Columns) -> Listing:
    """List the pictures that `table` names among `files`, which are relative to `root`."""
    return LabelTable(table, FileIndex(root, files), given).listing()


class LabelTable:
    """A table that names pictures. `split` is the one that it is about, if that is known."""

    def __init__(
        self, path: Path, index: FileIndex, given: Columns, split: str | None = None
    ) -> None:
        self.path, self.index, self.given, self.split = path, index, given, split
        self.header, self.rows = header_and_body(picture_sheet(path, index), index, given)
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
        seen: dict[str, tuple[int, Picture]] = {}
        for entry in track(self._entries(classes), "Matching rows to files"):
            place = f"row {entry.row} of {self.path}"
            split = _split(entry, place)
            file = self._file(entry, split or self.split, place)
            if file is None:
                listing.skipped[place] = f"no file {entry.file!r} under {self.index.root}"
            elif entry.label or keep_blank:
                picture = Picture(file, composed(entry.label), split, entry.group or None)
                first_row, first = seen.setdefault(file, (entry.row, picture))
                if first != picture:
                    raise UserError(
                        f"Rows {first_row} and {entry.row} of {self.path} disagree about {file}.",
                        "Keep one of them: a picture has one row. Several labels go in one cell, "
                        "as a;b, with data.problem=multilabel.",
                    )
            elif (split or self.split or split_of(file)) != "test":  # it often has no labels
                listing.skipped[place] = f"no label for {entry.file!r}"
                listing.reported.add(file)
        listing.pictures = with_folder_splits([picture for _, picture in seen.values()])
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


def with_folder_splits(pictures: list[Picture]) -> list[Picture]:
    """Without a split column, files that all lie in split folders keep those splits."""
    if not pictures or pictures[0].split:
        return pictures
    shared = len(posixpath.commonpath([posixpath.dirname(p.name) for p in pictures]))
    folders = [posixpath.dirname(p.name)[shared:].lstrip("/").partition("/")[0] for p in pictures]
    splits = list(map(split_named, folders))
    if None in splits:
        return pictures
    return [picture._replace(split=split) for picture, split in zip(pictures, splits, strict=True)]
