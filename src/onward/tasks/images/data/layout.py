"""Deciding where each split gets its labels: from class folders, or from tables.

Tables that the user named come first. Class folders come next, unless a table shows that they are
not classes. Tables that are found label the rest.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.tasks.images.data import labels
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex, split_of
from onward.tasks.images.data.folders import in_class_folders, list_folders
from onward.tasks.images.data.label_values import names_in
from onward.tasks.images.data.labels import LabelTable
from onward.tasks.images.data.listing import Files, ImageRecord, LabelRules, Listing

log = logging.getLogger(__name__)
NamedTables = dict[Path, str | None]
"""Each table in data.labels, with the split that it was given for."""
AGREEMENT = 0.8
"""Folders that explain this share of a table's labels are its classes, give or take corrections."""


class Layout:
    def __init__(
        self, root: Path, files: list[str], masks: set[str], given: Columns, rules: LabelRules
    ) -> None:
        self.root, self.given, self.rules = root, given, rules
        self.all_files, self.masks = files, masks
        self.files = [file for file in files if file not in masks]
        self.labelled: dict[str, tuple[ImageRecord, str]] = {}
        """By file: the image, and the table that said so."""
        self.result = Listing(Files(root), [])

    def listing(self, named: NamedTables, images: list[str]) -> Listing:
        candidates = labels.candidates(self.files, images)
        if not named and not candidates:
            return list_folders(self.root, self.files)
        index = FileIndex(self.root, self.all_files if named else images, self.masks)
        in_folders = in_class_folders(self.root, self.files)
        for path, split in named.items():
            table = LabelTable(path, index, self.given, split or self._split_of_table(path))
            self._add(table, self._read(table, in_folders), split)
        if named:
            left = {split_of(file) for file in images} - self._covered() - {None}
            candidates = [file for file in candidates if labels.split_of_table(file) in left]
        found, errors = labels.open_tables(candidates, index, self.given)
        splits = {} if named else labels.splits_in_lists(candidates, index)
        for table in sorted(found, key=lambda table: table.split == "test"):
            if named:
                self._add_if_alike(table, in_folders)
            elif table_splits := self._consider(table, in_folders):
                splits[self._name(table.path)] = table_splits
        if errors and not self.labelled and not in_folders:
            raise errors[0]
        for error in errors:
            log.warning("A table is not used: %s", error.cause)
        if self.labelled:
            self._add_class_folders(in_folders)
            return self._finished(images, keep_split=any(named.values()))
        return self._with_listed_splits(list_folders(self.root, self.files), splits)

    def _name(self, path: Path) -> str:
        inside = path.absolute().is_relative_to(self.root.absolute())
        return path.absolute().relative_to(self.root.absolute()).as_posix() if inside else path.name

    def _split_of_table(self, path: Path) -> str | None:
        return labels.split_of_table(self._name(path))

    def _covered(self) -> set[str | None]:
        """The splits, and the split folders, that have labels by now."""
        return {s for p, _ in self.labelled.values() for s in (p.split, split_of(p.name))}

    def _read(self, table: LabelTable, in_folders: dict[str, ImageRecord]) -> Listing:
        classes = {image.label for image in in_folders.values()}
        keep_blank = self.rules.asked == "multilabel" or bool(self.rules.separator)
        return table.listing(keep_blank, classes)

    def _consider(self, table: LabelTable, in_folders: dict[str, ImageRecord]) -> dict[str, str]:
        """Add a found table's labels if they are the ones. If not, return any splits it gives."""
        sample = list(filter(None, table.sampled_files()))
        if 2 * sum(file in in_folders for file in sample) <= len(sample):
            is_test = table.split == "test" and not table.has_label_header()
            (self._add_if_alike if is_test else self._add_found)(table, in_folders)
            return {}
        try:
            listing = self._read(table, in_folders)
        except UserError as error:
            if self._asks_for_table():
                raise
            self._warn_unused(table, error.cause)
            return {}
        agreeing = _agreeing(listing.images, in_folders)
        repeats = len({image.label for image in listing.images}) < len(listing.images)
        is_meant = table.has_label_header() or (table.split and repeats)  # ids and sizes do not
        if self._asks_for_table() or (is_meant and agreeing < AGREEMENT * len(listing.images)):
            log.warning(
                "The labels are taken from %s, not from the folders that the images are in. "
                "data.labels_from=folders takes those.",
                table.path,
            )
            self._add(table, listing)
            return {}
        if differing := len(listing.images) - agreeing:
            self._warn_unused(table, f"It differs from them on {differing} images.")
        named = ((p.name, p.split or table.split) for p in listing.images)
        return {name: split for name, split in named if split and not split_of(name)}

    def _asks_for_table(self) -> bool:
        return bool(self.given.get("label")) or self.rules.asked in ("multilabel", "regression")

    def _warn_unused(self, table: LabelTable, why: str) -> None:
        log.warning(
            "The labels are the class folders, not those in %s. %s To use it: data.labels=%s",
            *(table.path, why, table.path),
        )

    def _add_found(self, table: LabelTable, in_folders: dict[str, ImageRecord]) -> None:
        self._add(table, self._read(table, in_folders))

    def _add_if_alike(self, table: LabelTable, in_folders: dict[str, ImageRecord]) -> None:
        """For a table that may hold anything, such as the ids and sizes of a hidden test set."""
        try:
            listing = self._read(table, in_folders)
        except UserError as error:
            log.warning("%s is not used: %s", table.path, error.cause)
            return
        known = [*(image for image, _ in self.labelled.values()), *in_folders.values()]
        if self._alike(listing.images, known):
            self._add(table, listing)
        else:
            log.warning("%s is not used: its labels are not those of the other splits.", table.path)

    def _alike(self, images: Iterable[ImageRecord], others: Iterable[ImageRecord]) -> bool:
        if self.rules.asked == "regression":
            return True
        one, other = ({p.label for p in group} for group in (images, others))
        names = {name for label in other for name in names_in(label)}
        return any(names.intersection(names_in(label)) for label in one)

    def _add(self, table: LabelTable, listing: Listing, split: str | None = None) -> None:
        origin = self._name(table.path)
        self.result.skipped |= listing.skipped
        self.result.reported |= listing.reported
        for image in listing.images:
            image = image._replace(split=split or image.split or table.split)
            first, said_by = self.labelled.setdefault(image.name, (image, origin))
            if first.label != image.label or len({first.split, image.split} - {None}) > 1:
                raise UserError(
                    f"{said_by} and {origin} under {self.root} disagree about {image.name}: "
                    f"{_stated(first)}, or {_stated(image)}.",
                    f"Name the table to use, as in data.labels={table.path}, or one for each "
                    "split: data.labels.train=FILE data.labels.val=FILE. "
                    "An image may be in only one split.",
                )
            if image.split and not first.split:
                self.labelled[image.name] = image._replace(group=first.group), origin

    def _add_class_folders(self, in_folders: dict[str, ImageRecord]) -> None:
        """Of the splits that no table speaks of."""
        covered = self._covered() | {None}
        rest = [image for image in in_folders.values() if image.split not in covered]
        known = [image for image, _ in self.labelled.values()]
        if self._alike(rest, known):
            self.labelled |= {image.name: (image, "class folders") for image in rest}
        elif any(image.split == "train" for image in rest):
            raise UserError(
                f"The class folders under {self.root} ({_some_labels(rest)}) are not the labels "
                f"in {self._origins()} ({_some_labels(known)}).",
                "Write the folders' names in the table, or name the column that has them: "
                "data.columns.label=...",
            )

    def _origins(self) -> str:
        return some(dict.fromkeys(origin for _, origin in self.labelled.values()))

    def _finished(self, files: list[str], keep_split: bool) -> Listing:
        images = [image for image, _ in self.labelled.values()]
        if len({image.split for image in images}) > 1:
            images = [p._replace(split=p.split or split_of(p.name) or "train") for p in images]
        elif not keep_split and not any(
            split_of(file) == "train" for file in files if file not in self.labelled
        ):
            # One table of all there is may be called anything.
            images = [image._replace(split=None) for image in images]
        self.result.images, self.result.origin = images, self._origins()
        return self.result

    def _with_listed_splits(self, listing: Listing, lists: dict[str, dict[str, str]]) -> Listing:
        """Class folders, split as the lists beside them say."""
        assert isinstance(listing.store, Files)
        splits = {file: split for named in lists.values() for file, split in named.items()}
        if not set(splits.values()) - {"train"} or any(p.split for p in listing.images):
            return listing
        if any(splits[file] != split for named in lists.values() for file, split in named.items()):
            log.warning("%s put an image in several splits, so none is used.", some(lists))
            return listing
        rest = None if "train" in splits.values() else "train"
        prefix = listing.store.root.relative_to(self.root)
        placed = ((p, splits.get((prefix / p.name).as_posix(), rest)) for p in listing.images)
        listing.images = [image._replace(split=split) for image, split in placed if split]
        listing.origin = f"class folders, split by {some(lists)}"
        return listing


def _agreeing(images: list[ImageRecord], in_folders: dict[str, ImageRecord]) -> int:
    """How many have the label that is most common in their folder."""
    by_folder: dict[str, Counter[str]] = defaultdict(Counter)
    for image in images:
        if image.name in in_folders:
            by_folder[in_folders[image.name].label][image.label] += 1
    return sum(max(counts.values()) for counts in by_folder.values())


def _stated(image: ImageRecord) -> str:
    return repr(image.label) + (f" in {image.split}" if image.split else "")


def _some_labels(images: list[ImageRecord]) -> str:
    return some(sorted({image.label for image in images}), 3)
