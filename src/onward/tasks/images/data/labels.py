"""A table that names images: the file of each row, and what its columns say."""

import json
import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import columns
from onward.tasks.images.data.cells import as_flag, is_number, loosely
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.listing import (
    SPLITS,
    ImageRecord,
    LabelRules,
    Listing,
    Question,
    composed,
    split_in,
    words_in,
)
from onward.tasks.images.data.sheet import REST, SAMPLE_ROWS, file_column, read_sheet
from onward.tasks.images.data.storage.volume import AnyPath

BOXES = re.compile(r"^([^\s\d]\S*)(?: \d+){4}(?: \1(?: \d+){4})*$")
"""A class and the boxes around it, as in Kaggle's copy of ImageNet."""
SPLITTING = {"split", "splits", "partition"}


@dataclass
class LabelTable:
    path: AnyPath
    header: list[str]
    cells: list[Sequence[str]]
    """Column by column."""
    numbers: Sequence[int]
    """Of the rows, as an editor shows them."""
    file_column: int
    given: Columns
    rules: LabelRules
    split: str | None = None
    """The one that the whole table is about, if that is known."""
    index: FileIndex | None = None
    """Without one, the cells are the images' names."""

    @cached_property
    def files(self) -> list[str | None]:
        """Each row's, if it is there."""
        cells, index = self.cells[self.file_column], self.index
        if index is None:
            return list(cells)
        near, sample = index.within(self.path.parent), cells[:SAMPLE_ROWS]
        if near and 2 * sum(cell in near for cell in sample) <= len(sample):
            near = None  # it is not about the files in its own folder
        files: list[str | None] = []
        for row, cell in enumerate(track(cells, "Matching rows to files", unit="rows")):
            is_near = near and (cell in near or not {"/", "\\"} & set(cell))
            found = ((is_near and near) or index).matches(cell, self.splits[row] or self.split)
            if len(found) > 1:
                raise UserError(
                    f"{cell!r} in {self.place(row)} could be {found[0]} or {found[1]}.",
                    "Write the path in full, or set data.root to the table's own images.",
                )
            files.append(found[0] if found else None)
        return files

    @cached_property
    def named(self) -> list[str]:
        return list(filter(None, self.files))

    @cached_property
    def split_column(self) -> int | None:
        """By its header, or else by holding nothing but the names of splits."""
        if (column := columns.find_column("split", self.header, self.given, self.path)) is not None:
            return column
        taken = (self.file_column, *columns.headed("label", self.header, self.given))
        free = [c for c, cells in enumerate(self.cells) if c not in taken and any(cells)]
        if len(free) == 1 == len(self.header) - 1 and SPLITTING & {*words_in(self.path.stem)}:
            return free[0]
        for column in free:
            values, header = {*self.cells[column]} - {""}, self.header[column]
            if all(map(split_in, values)) or (words_in(header)[:1] == ["is"] and split_in(header)):
                return column
        return None

    @cached_property
    def splits(self) -> list[str | None]:
        """What the split column says of each row."""
        if (column := self.split_column) is None or not any(cells := self.cells[column]):
            return [None] * len(self.numbers)
        meanings, values = {cell: split_in(cell) for cell in set(cells)}, set(cells) - {""}
        if (flagged := split_in(self.header[column])) and all(map(as_flag, values)):  # is_valid
            other = "test" if flagged == "train" else "train"
            meanings = {cell: flagged if as_flag(cell) == "yes" else other for cell in meanings}
        elif values == {"0", "1", "2"}:
            meanings |= dict(zip("012", SPLITS, strict=True))
        for row, (cell, name) in enumerate(zip(cells, self.cells[self.file_column], strict=True)):
            if not meanings[cell] and (not self.index or name in self.index):
                cause = f"The split in {self.place(row)} is {cell!r}."
                raise UserError(cause, suggest(cell, SPLITS))
        return [meanings[cell] for cell in cells]

    @cached_property
    def group_column(self) -> int | None:
        return columns.find_column("group", self.header, self.given, self.path)

    @cached_property
    def choices(self) -> list[list[int]]:
        """Each way to take the labels from its columns."""
        taken = (self.file_column, self.split_column, self.group_column)
        rows = [row for row, file in enumerate(self.files) if file]  # a row of totals has none
        free = {c: [v[row] for row in rows] for c, v in enumerate(self.cells) if c not in taken}
        if free and (wanted := self.given.get("label")):
            names = [{"label": name} for name in (wanted if isinstance(wanted, list) else [wanted])]
            return [[columns.find_column("label", self.header, n, self.path) or 0 for n in names]]
        rest = free.pop(len(self.header) - 1) if self.header[-1] == REST else []
        choices = columns.label_choices(self.header, free, self.given, self.rules.asked)
        is_a_name = rest and self.split_column is None and not is_number(rest[0].split()[0])
        return [[len(self.header) - 1]] * bool(is_a_name) + choices

    @property
    def gives_splits(self) -> bool:
        return bool(self.split or any(self.splits))

    @property
    def has_label_header(self) -> bool:
        return bool(columns.headed("label", self.header, self.given))

    def only(self, choices: list[list[int]]) -> list[int]:
        if len(choices) != 1:
            raise columns.undecided("label", self.header, choices, self.path)
        return choices[0]

    def labels(self, choice: list[int]) -> list[str | None]:
        """Each row's, as it is written. None if the row is to be left out."""
        if len(choice) == 1:
            cells = self.cells[choice[0]]
            plain = {cell: composed(BOXES.sub(r"\1", cell)) for cell in set(cells)}
            return list(map(plain.get, cells))
        is_named = list(map(bool, self.files))
        flags = {c: list(map(operator.mul, self.cells[c], is_named)) for c in choice}
        return columns.flagged(self.header, flags, self.rules.label_map)

    def read_into(self, listing: Listing, choice: list[int] | None) -> list[ImageRecord]:
        """Its images. `listing` gets the other columns, and the rows that cannot be used."""
        taken = (self.file_column, self.split_column, *(choice or ()))
        for column, name in enumerate(self.header):
            if name not in ("", REST) and column not in taken:
                cells = listing.columns.setdefault(
                    "group" if column == self.group_column else name, {}
                )
                cells |= {
                    f: cell for f, cell in zip(self.files, self.cells[column], strict=True) if f
                }
        if not choice:
            return [
                ImageRecord(f, "", side)
                for f, side in zip(self.files, self.splits, strict=True)
                if f
            ]
        labels, listing.label_header = self.labels(choice), self.header[choice[0]]
        if not any(labels) and self.split != "test":
            raise UserError(
                f"The label column of {self.path} is empty.",
                "Write each image's label there, or name another column as data.columns.label.",
            )
        rows: dict[str, dict[str, int]] = defaultdict(dict)
        for row, (file, label) in enumerate(zip(self.files, labels, strict=True)):
            if file is None:
                name, root = self.cells[self.file_column][row], listing.store.describe("")
                listing.skipped[self.place(row)] = f"no file {name!r} under {root}"
            elif label is None:
                listing.left_out[file] = "their columns say neither yes nor no"
            else:
                first = rows[file].setdefault(label, row)
                if self.splits[first] != self.splits[row]:
                    raise self._disagreement(file, [first, row], [])
        return self._joined(rows)

    def place(self, row: int) -> str:
        return f"row {self.numbers[row]} of {self.path}"

    def _joined(self, rows: dict[str, dict[str, int]]) -> list[ImageRecord]:
        """`rows` has each image's labels, with their rows. There may be a row for each label."""
        several = [
            f for f, own in rows.items() if len(own) > 1 and len({*map(loosely, own)} - {""}) > 1
        ]
        if several and self.rules.problem != "multilabel":
            answers = [{"data.problem": "multilabel"}] * (self.rules.problem == "auto")
            raise self._disagreement(several[0], [*rows[several[0]].values()], answers)
        return [
            ImageRecord(
                file, json.dumps([*own]) if several else max(own), self.splits[min(own.values())]
            )
            for file, own in rows.items()
        ]

    def _disagreement(self, file: str, rows: list[int], answers: list[dict[str, str]]) -> Question:
        first, second = (self.numbers[row] for row in rows[:2])
        cause = f"Rows {first} and {second} of {self.path} disagree about {file}."
        return Question(cause, "Keep one of them, unless an image has several labels.", answers)


def open_table(
    path: AnyPath, index: FileIndex, given: Columns, rules: LabelRules, split: str | None = None
) -> LabelTable:
    header, cells, numbers = read_sheet(path, index, given)
    file = file_column(header, [column[:SAMPLE_ROWS] for column in cells], index, given, path)
    return LabelTable(path, header, list(cells), numbers, file, given, rules, split, index)


def with_folder_splits(images: list[ImageRecord]) -> list[ImageRecord]:
    """Without a split column, files that all lie in split folders keep those splits."""
    if not images or images[0].split:
        return images
    shared = len(posixpath.commonpath([posixpath.dirname(p.name) for p in images]))
    folders = [posixpath.dirname(p.name)[shared:].lstrip("/").partition("/")[0] for p in images]
    splits = {folder: split_in(folder) for folder in set(folders)}
    if None in splits.values():
        return images
    return [p._replace(split=splits[folder]) for p, folder in zip(images, folders, strict=True)]
