"""Deciding where each image gets its label and its split: from class folders, or from tables.

Tables that the user named come first. A table that is found labels the images that it names,
unless it says what their folders say. Where two readings are left, the user is asked.
"""

import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from onward.engine.errors import UserError
from onward.engine.outputs import is_scored_table
from onward.engine.text import some
from onward.tasks.images.data import columns, tables
from onward.tasks.images.data.cells import loosely
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex, split_of
from onward.tasks.images.data.folders import BY_FOLDERS, ClassFolders
from onward.tasks.images.data.label_values import names_in
from onward.tasks.images.data.labels import (
    SPLITTING,
    LabelTable,
    open_table,
    with_folder_splits,
)
from onward.tasks.images.data.listing import (
    SPLITS,
    UNLABELLED_TEST,
    ImageRecord,
    LabelRules,
    Listing,
    Question,
    split_in,
    words_in,
)
from onward.tasks.images.data.sheet import NamesNoImage, NotATable
from onward.tasks.images.data.storage.volume import AnyPath, name_in

log = logging.getLogger(__name__)
NamedTables = dict[AnyPath, str | None]
"""Each table in data.labels, with the split that it was given for."""
NOT_LABELS = re.compile(
    r"submission|predict|licen[sc]e|readme|credits|attribution"
    r"|^(suspects|outliers|duplicates)\.csv$|^split\.jsonl$",  # from a review or a run
    re.IGNORECASE,
)
MOST_AT_ONE_DEPTH = 40
"""More files of one kind than this are notes on single images or classes."""
LARGEST_JSON = 50_000_000
SPLIT_WORD = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
Claims = dict[str, tuple[str, LabelTable]]
"""By file: a label or a split, and the table that said so."""


@dataclass
class Layout:
    listing: Listing
    """It is empty, and `read` fills it in."""
    index: FileIndex
    folders: ClassFolders
    given: Columns
    rules: LabelRules
    labels: Claims = field(default_factory=dict)
    splits: Claims = field(default_factory=dict)
    listed: Claims = field(default_factory=dict)
    """The splits from tables that give no labels. They go before `splits`."""
    folder_names: dict[str, str] = field(default_factory=dict)
    """For each label of a table that says what the folders say, its folder's name."""

    def read(self, named: NamedTables, files: list[str], images: list[str]) -> Listing:
        """Tables are looked for among `files`."""
        own = [self._open(path, split) for path, split in named.items()]
        for table, split in zip(own, named.values(), strict=True):
            is_list = table.gives_splits and not (table.choices or table.has_label_header)
            self._take(table, None if is_list else table.only(table.choices), split)
        paths, root = {os.path.realpath(str(path)) for path in named}, self.index.root
        files = [
            f for f in _candidates(files, images) if os.path.realpath(str(root / f)) not in paths
        ]
        found, errors = self._found(files)
        self._take_found(own, found)
        for error in errors if not (named and self.labels) else ():
            has_folders = bool(self.folders.classes)
            if not self.labels and not (has_folders and isinstance(error, NotATable)):
                answers = getattr(error, "answers", []) + [BY_FOLDERS] * has_folders
                raise Question(error.cause, error.fix, answers)
            log.warning("A table is not used: %s", error.cause)
        self._finish(any(named.values()), images)
        if len({image.split for image in self.listing.images}) == 1:
            self._refuse_unused_splits({root / f for f in files} - {table.path for table in found})
        return self.listing

    def _open(self, path: AnyPath, split: str | None = None) -> LabelTable:
        parts = self._name(path).split("/")
        if not (split or re.search("train.?val", path.name, re.IGNORECASE)):
            split = next(filter(None, map(split_in, reversed(parts))), None)
        return open_table(path, self.index, self.given, self.rules, split)

    def _name(self, path: AnyPath) -> str:
        return name_in(self.index.root, path) or path.name

    def _found(self, files: list[str]) -> tuple[list[LabelTable], list[UserError]]:
        """The tables that name these images, and what is wrong with those that cannot be read."""
        found, errors = [], []
        has_train = any(image.split == "train" for image in self.folders.images.values())
        for path in filter(_may_hold_labels, (self.index.root / file for file in files)):
            try:
                table = self._open(path)
                cells = table.cells[table.file_column]
                # Any table of numbers names a few of 1.jpg, 2.jpg... by chance.
                is_chance = 2 * len(table.named) <= len(cells) and any(map(str.isdecimal, cells))
                is_outside = has_train and not any(map(split_of, table.named))
                if not (is_chance or is_outside) and (table.choices or table.named):
                    found.append(table)
            except NamesNoImage:
                continue
            except UserError as error:
                errors.append(error)
        found.sort(key=lambda t: (SPLITS.index(t.split or "train"), not t.has_label_header))
        return found, errors

    def _take_found(self, own: list[LabelTable], found: list[LabelTable]) -> None:
        """Beside tables that the user named, they may only add the splits that those lack."""
        stated = {split for split, _ in (self.splits | self.listed).values()}
        has_splits = bool(self.listed) or len(stated) > 1
        if is_named := bool(self.labels):
            known = {None, *stated, *map(split_of, self.labels)}
            found = [table for table in found if {table.split, *table.splits} - known]
            found = [t for t in found if _set_name(t) in map(_set_name, own)] or found
        try:
            for table in found:
                choice = self._choice(table, is_named)
                if choice or not has_splits:
                    self._take(table, choice)
        except Question as question:
            rivals = [table for table in found if table.choices and not is_named] or found
            if len(sets := _sets(rivals)) < 2:
                raise
            answers = [naming([table.path for table in own + one]) for one in sets]
            raise Question(
                f"Several tables under {self.index.root} name the images. {question.cause}",
                "Name those to use as data.labels.",
                answers + [BY_FOLDERS] * bool(self.folders.classes and not own),
            ) from None

    def _choice(self, table: LabelTable, is_named: bool) -> list[int] | None:
        """The columns of a found table that label its images, if any do."""
        if not (choices := table.choices):
            return None
        if _mostly(table.named, self.labels):
            rival = next(self.labels[file][1] for file in table.named if file in self.labels)
            is_extra = is_named or (rival.has_label_header and not table.has_label_header)
            return None if is_extra else table.only(choices)
        folders = {p.label for p in map(self.folders.images.get, table.named) if p}
        is_asked = self.given.get("label") or self.rules.asked in ("multilabel", "regression")
        if len(folders & self.folders.classes) > 1 and not (is_asked or is_named):
            return self._against_folders(table)
        if (
            len(folders) == 1
            and folders < self.folders.classes
            and split_of(self._name(table.path))
        ):
            return None  # notes inside one class of a split, such as its boxes
        alike = [choice for choice in choices if self._is_alike(table, choice)]
        if not alike and (is_named or (table.split == "test" and self._known())):
            return None  # such as the ids and sizes of a hidden test set
        return table.only(alike or choices)

    def _against_folders(self, table: LabelTable) -> list[int] | None:
        classes, examples = set(map(loosely, self.folders.classes)), list[str]()
        for choice in table.choices:
            pairs = {}
            for file, label in zip(table.files, table.labels(choice), strict=True):
                if label and (image := self.folders.images.get(file or "")):
                    pairs[image.label, loosely("".join(names_in(label)[:1]))] = image.name
            odd = [file for (folder, label), file in pairs.items() if label != loosely(folder)]
            has_own_names = classes.isdisjoint(label for _, label in pairs)
            is_renaming = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
            if not odd or (has_own_names and is_renaming):
                self.folder_names |= {label: folder for folder, label in pairs}
                return None
            if has_own_names and table.has_label_header:
                return table.only(table.choices)
            examples += odd
        answers = columns.undecided("label", table.header, table.choices, table.path).answers
        answers = [naming([table.path]) | (one if answers[1:] else {}) for one in answers]
        raise Question(
            f"The class folders and {table.path} disagree, as about {examples[0]}.",
            "Say which of them holds the labels.",
            [answers[0], BY_FOLDERS, *answers[1:]],
        )

    def _known(self) -> set[str]:
        """The labels so far, loosely spelt."""
        labels = {label for label, _ in self.labels.values()} or self.folders.classes
        names = (name for label in labels for name in names_in(label))
        return {*map(loosely, names), *self.folder_names}

    def _is_alike(self, table: LabelTable, choice: list[int]) -> bool:
        """Whether these labels are of the kind that the other splits have."""
        if table.header[choice[0]] == self.listing.label_header != "":
            return True
        known = self._known()
        labels = set(filter(None, table.labels(choice) if known else ()))
        strange = sum(known.isdisjoint(map(loosely, names_in(label))) for label in labels)
        return 2 * strange < len(labels)

    def _take(self, table: LabelTable, choice: list[int] | None, split: str | None = None) -> None:
        """Its splits and its other columns, and the labels in the columns of `choice`."""
        if choice:
            names = some((f"{column + 1} {table.header[column]}".strip() for column in choice), 4)
            log.info("Reading %s: labels from column %s.", table.path, names)
        images = table.read_into(self.listing, choice)
        for file, label, side, *_ in with_folder_splits(images) if choice else images:
            if choice:
                label = self.folder_names.get(loosely(label), label) if self.folder_names else label
                self._claim(self.labels, file, label, table)
            if side := split or side or table.split:
                self._claim(self.splits if choice else self.listed, file, side, table)

    def _claim(self, claims: Claims, file: str, value: str, table: LabelTable) -> None:
        first, rival = claims.setdefault(file, (value, table))
        if first != value:
            raise Question(
                f"{self._name(rival.path)} and {self._name(table.path)} disagree about {file}: "
                f"{first!r}, or {value!r}.",
                "Keep each image in one table, or name the table to use as data.labels.",
                [naming([rival.path]), naming([table.path])],
            )

    def _finish(self, has_keys: bool, photos: list[str]) -> None:
        listing, splits = self.listing, {file: side for file, (side, _) in self.splits.items()}
        images = [ImageRecord(f, label, splits.get(f)) for f, (label, _) in self.labels.items()]
        if not images and self.folders.doubt:
            raise self.folders.doubt
        rest = self._other_splits(images) if images else list(self.folders.images.values())
        listing.tables = list(dict.fromkeys(table.path for _, table in self.labels.values()))
        origins = [*map(self._name, listing.tables), *["class folders"] * bool(rest)]
        listing.origin = some(origins)
        images = self._with_listed_splits(images + rest)
        others = (file for file in photos if file not in self.labels) if self.labels else ()
        lacks_train = any(split_of(file) == "train" for file in others)
        if len({image.split for image in images}) > 1:
            images = [p._replace(split=p.split or split_of(p.name) or "train") for p in images]
        elif self.labels and not (has_keys or lacks_train):  # one table of all may have any name
            images = [image._replace(split=None) for image in images]
        listing.images = images

    def _other_splits(self, labelled: list[ImageRecord]) -> list[ImageRecord]:
        """Class folders label the splits that no table speaks of."""
        covered = {side for p in labelled for side in (p.split, split_of(p.name), None)}
        images = [p for p in self.folders.images.values() if p.split not in covered]
        names = {image.label for image in images} & self.folders.classes
        if not self._known().isdisjoint(map(loosely, names)):
            return images
        if names and any(image.split == "train" for image in images):
            table = self._name(self.labels[labelled[0].name][1].path)
            raise UserError(
                f"The class folders ({some(sorted(names), 3)}) are not the labels in {table} "
                f"({some(sorted({image.label for image in labelled}), 3)}).",
                "Write the folders' names in the table, or name their column: data.columns.label.",
            )
        return []

    def _with_listed_splits(self, images: list[ImageRecord]) -> list[ImageRecord]:
        """Where train has a list too, an image that is in no list is not used."""
        listed = {file: split for file, (split, _) in self.listed.items()}
        self.listing.left_out |= {f: UNLABELLED_TEST for f, s in listed.items() if s == "test"}
        if not (splits := {listed.get(image.name) for image in images}) - {None, "train"}:
            return images
        paths = dict.fromkeys(table.path for _, table in self.listed.values())
        self.listing.origin += f", split by {some(map(self._name, paths))}"
        rest = None if "train" in splits else "train"
        placed = ((image, listed.get(image.name) or image.split or rest) for image in images)
        return [image._replace(split=split) for image, split in placed if split]

    def _refuse_unused_splits(self, unread: set[AnyPath]) -> None:
        paths = self.listing.tables
        for path in sorted(unread, key=str):
            is_list = re.fullmatch(
                r"(val|test)[a-z]*(_list|_images)?\.txt", path.name, re.IGNORECASE
            )
            if (is_list and split_in(path.stem)) or SPLITTING.intersection(words_in(path.stem)):
                raise Question(
                    f"{path} looks like a list of splits, but its rows do not name these images.",
                    "Write a table of path, label and split, or do without that list.",
                    [naming(paths) | {"data.labels_from": "literal"} if paths else BY_FOLDERS],
                )


def _candidates(files: list[str], images: list[str]) -> list[str]:
    """The files that are worth opening."""
    found = [file for file in files if file.lower().endswith(tables.SUFFIXES)]
    stems = {posixpath.splitext(file)[0] for file in images} if found else set()
    found = [file for file in found if posixpath.splitext(file)[0] not in stems]
    kinds = {file: (file.count("/"), posixpath.splitext(file)[1]) for file in found}
    counts = Counter(kinds.values())
    found = [file for file in found if counts[kinds[file]] <= MOST_AT_ONE_DEPTH]
    return [file for file in found if not NOT_LABELS.search(posixpath.basename(file))]


def _may_hold_labels(path: AnyPath) -> bool:
    """Boxes and outlines, as in COCO's files, would take minutes to read."""
    is_outlines = (
        path.name.endswith(".json") and path.is_file() and path.stat().st_size > LARGEST_JSON
    )
    return not (is_outlines or is_scored_table(path))


def _mostly(files: list[str], among: Claims) -> bool:
    return 2 * sum(file in among for file in files) > len(files)


def _set_name(table: LabelTable) -> str:
    """What the tables of one set share, as variant_train.txt and variant_val.txt do."""
    return SPLIT_WORD.sub("", f"{table.path.parent.name}/{table.path.name}")


def _sets(found: list[LabelTable]) -> list[list[LabelTable]]:
    """Those that look most like labels come first."""
    sets = defaultdict(list)
    for table in sorted(found, key=lambda table: (len(table.choices) != 1, -len(table.header))):
        sets[_set_name(table)].append(table)
    return list(sets.values())


def naming(paths: list[AnyPath]) -> dict[str, Any]:
    return {"data.labels": list(map(str, paths)) if len(paths) > 1 else str(paths[0])}
