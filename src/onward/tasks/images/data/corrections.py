"""`data.corrections`: tables of `path,label` that go on top of any source."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import columns
from onward.tasks.images.data.cells import loosely
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.label_values import settle
from onward.tasks.images.data.listing import (
    JOINER,
    ImageRecord,
    LabelRules,
    Listing,
    composed,
    listed,
)
from onward.tasks.images.data.tables import Row, read_sheets
from onward.tasks.images.objectives import OBJECTIVES

log = logging.getLogger(__name__)
HEADER_ROWS = 20  # titles may stand above the header
NO_LABEL = "(none)"  # for a multi-label image, as a blank cell would drop it
FORM = "Head one column `path` and one `label`, as in the suspects.csv of `onward review`."


class Correction(NamedTuple):
    place: str
    path: str
    label: str


def corrected(listing: Listing, tables: Sequence[Path]) -> Listing:
    """With the tables' labels, and without the images that they leave blank. The last wins."""
    finder, labels = _Finder(listing), dict[str, str]()
    for table in tables:
        labels |= _labels_by_name(table, finder)
    given = [p._replace(label=labels[p.name]) for p in listing.images if labels.get(p.name)]
    settled = {image.name: image for image in _as_labels_of(listing, given)}
    images = [p for p in listing.images if p.name in settled or p.name not in labels]
    relabelled = sum(settled.get(image.name, image) != image for image in images)
    dropped = len(listing.images) - len(images)
    if relabelled or dropped:
        log.info("Corrections: %d images are relabelled and %d dropped.", relabelled, dropped)
    else:
        log.warning(
            "data.corrections changes nothing. Write each right label in the column `label`, or "
            "leave that cell blank to drop the image."
        )
    return replace(listing, images=[settled.get(p.name, p) for p in images])


class _Finder:
    """Finds an image by the path that Onward shows, or as a table of labels may name it."""

    def __init__(self, listing: Listing) -> None:
        self.names = [image.name for image in listing.images]
        self.shown = {listing.store.describe(name): name for name in self.names}
        self.root = listing.store.root

    @cached_property
    def index(self) -> FileIndex:
        return FileIndex(self.root, self.names)

    def matches(self, path: str) -> list[str]:
        return [self.shown[path]] if path in self.shown else self.index.matches(path)


def _labels_by_name(table: Path, finder: _Finder) -> dict[str, str]:
    found: dict[str, Correction] = {}
    unknown = []
    for row in _read(table, finder):
        if not (names := finder.matches(row.path)):
            unknown.append(f"{row.place}: {row.path}")
        elif len(names) > 1:
            raise UserError(
                f"{row.path!r} in {row.place} could be {names[0]} or {names[1]}.",
                "Write the path in full.",
            )
        elif (first := found.setdefault(names[0], row)).label != row.label:
            raise UserError(
                f"{first.place} and {row.place} disagree about {names[0]}.", "Keep one of them."
            )
    if unknown and not found:
        raise UserError(
            f"No row of {table} names an image of this data:{listed(unknown, most=3)}",
            "If those images were moved or deleted since, set data.corrections=null.",
        )
    if unknown:
        log.warning("These corrections name no image of this data:%s", listed(unknown))
    return {name: composed(row.label) for name, row in found.items()}


def _read(table: Path, finder: _Finder) -> Iterator[Correction]:
    if not table.exists():
        raise UserError(f"data.corrections={table} does not exist.", "Check the path.")
    sheets = [(rows, _header(rows, finder, table)) for rows in read_sheets(table).values()]
    if len(usable := [(rows, header) for rows, header in sheets if header]) != 1:
        problem = "several sheets of" if usable else "no"
        raise UserError(f"{table} has {problem} paths and labels.", FORM)
    rows, (start, header) = usable[0]
    file, label = (columns.headed(role, header, {})[0] for role in ("file", "label"))
    for number, cells in rows[start:]:
        place, padded = f"row {number} of {table}", cells + [""] * len(header)
        if any(cells[len(header) :]) or "\n" in padded[label]:
            raise UserError(
                f"Row {number} of {table} has more than {len(header)} cells, or a line break.",
                "Put quotation marks around a cell that holds the separator, and close them.",
            )
        if padded[file] and cells != header:
            yield Correction(place, padded[file], padded[label])


def _header(rows: list[Row], finder: _Finder, table: Path) -> tuple[int, list[str]] | None:
    """Where the body starts, and the header. Only a table of two columns can do without one."""
    for at, (_, cells) in enumerate(rows[:HEADER_ROWS]):
        if all(columns.headed(role, cells, {}) for role in ("file", "label")):
            for role in ("file", "label"):
                if len(rivals := columns.headed(role, cells, {})) > 1:
                    raise UserError(columns.undecided(role, cells, [rivals], table).cause, FORM)
            return at + 1, cells
    is_bare = max((len(cells) for _, cells in rows), default=0) == 2
    return (0, ["path", "label"]) if is_bare and finder.matches(rows[0][1][0]) else None


def _as_labels_of(listing: Listing, given: list[ImageRecord]) -> list[ImageRecord]:
    """In the form of the listing's problem, and with its classes spelt as it spells them."""
    problem, classes_in = listing.problem, OBJECTIVES[listing.problem].classes_in
    unlabelled = []
    if problem == "multilabel":
        unlabelled = [p._replace(label="") for p in given if p.label.casefold() == NO_LABEL]
        given = [image for image in given if image.label.casefold() != NO_LABEL]
    if given and problem != "multiclass":
        unsplit = replace(listing, images=[p._replace(split=None) for p in given])
        read = settle(unsplit, LabelRules(problem, separator=JOINER)).images
        labels = {image.name: image.label for image in read}
        given = [p._replace(label=labels[p.name]) for p in given if p.name in labels]
    if problem == "regression":
        return given
    classes = {name for label in {p.label for p in listing.images} for name in classes_in(label)}
    spelling = {}
    for name in sorted({name for image in given for name in classes_in(image.label)} - classes):
        if len(same := [known for known in classes if loosely(known) == loosely(name)]) == 1:
            spelling[name] = same[0]
        else:
            guess = suggest(name, sorted(classes)).partition("Choose")[0]
            log.warning("A correction makes %r a new class. %s", name, guess)
    spelt = (sorted({spelling.get(name, name) for name in classes_in(p.label)}) for p in given)
    pairs = zip(given, spelt, strict=True)
    return unlabelled + [image._replace(label=JOINER.join(names)) for image, names in pairs]
