"""Finding the id that related images share, such as a patient's, so that no split parts them."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Files, ImageRecord, LabelRules, Listing, words_in

SUBJECTS = "patient|subject|person|case|study|lesion|slide|specimen|video|vid|clip|track|scene|seq"
TAGGED = re.compile(rf"(?<![a-z])(?:{SUBJECTS})[-_ ]?\d+", re.IGNORECASE)
PART_WORDS = (
    "part|images?|imgs?|photos?|batch|chunk|shard|set|fold(er)?|archive|disk|vol|data|upload"
)
PARTS = re.compile(rf"(?<![a-z])({PART_WORDS})[\W_]*\d+\W*$", re.IGNORECASE)
"""The folders that a download was cut into."""
CODE = re.compile(r"[A-Za-z]+[-_ ]?\d\w*")
ID_WORDS = {"id", "uid", "uuid", "no", "nr", "number", "serial", "code", "key", "part", "lot"}
PIECE = re.compile(r"[^-_ .()]+")
FEWEST = 4  # groups in a class. Fewer are more likely to be kinds, such as indoor and outdoor
SUBJECT, PLACE, NAME, PART = range(4)
"""Ranks. The tiles of two slides may have the same names, so a folder goes before a name."""


class Ids(NamedTuple):
    source: str
    """As it reads after "grouped by"."""
    values: Sequence[str | None]
    """One for each image."""
    rank: int = SUBJECT
    is_sure: bool = False
    """A word says that these are subjects."""


def grouped(listing: Listing, rules: LabelRules) -> Listing:
    """By what the user named, or else by the ids that are found."""
    images, ids = listing.images, None
    if rules.groups is False:
        return replace(listing, images=[p._replace(group=None) for p in images])
    if rules.group_pattern:
        ids = Ids(
            "data.group_pattern",
            [_found(rules.group_pattern, listing.prefix + p.name) for p in images],
        )
        if images and not any(ids.values):
            raise UserError(
                f"data.group_pattern matches no path, such as {images[0].name}.",
                "Correct it, or set data.group_pattern=null.",
            )
    elif any((column := listing.columns.get("group", {})).values()):
        ids = Ids("the group column", [column.get(image.name) or None for image in images])
    elif rules.groups is True:
        ids = _best(listing)
    if ids is None:
        return listing
    images = [image._replace(group=value) for image, value in zip(images, ids.values, strict=True)]
    return replace(listing, images=images, grouped_by=ids.source)


def is_subject(header: str) -> bool:
    """As `Patient ID` is, and `Patient Age` is not."""
    words = [word for word in words_in(header) if word not in {*ID_WORDS, "name"}]
    return bool(words) and bool(re.fullmatch(f"{SUBJECTS}|series|session", words[-1]))


def effective_count(images: Sequence[ImageRecord]) -> int:
    """The independent samples: the groups, or fewer if those differ in size (Kish's formula)."""
    sizes = Counter(image.group or (image.name,) for image in images).values()
    return round(sum(sizes) ** 2 / max(sum(size**2 for size in sizes), 1))


def _best(listing: Listing) -> Ids | None:
    """The finest ids of the best rank, or coarser ones that hold those: a lesion's patient."""
    is_by_class = listing.problem == "multiclass"
    classes = [(image.label if is_by_class else "", image.split) for image in listing.images]
    usable = [ids for found in _candidates(listing) if (ids := _usable(found, classes))]
    if not usable:
        return None
    best, *others = sorted(usable, key=lambda ids: (ids.rank, -_count(ids.values)))
    for ids in others:
        pairs = {pair for pair in zip(best.values, ids.values, strict=True) if pair[0]}
        holds_it = len(pairs) == len(dict(pairs)) and _count(ids.values) < _count(best.values)
        if holds_it and ids.rank != PART and (ids.is_sure or not best.is_sure):
            best = ids
    return best


def _candidates(listing: Listing) -> Iterator[Ids]:
    names = [image.name for image in listing.images]
    for header, cells in listing.columns.items():
        values, is_sure = [cells.get(name) or None for name in names], is_subject(header)
        are_codes = all(map(CODE.fullmatch, filter(None, values)))
        if is_sure or are_codes or ID_WORDS.intersection(words_in(header)[-1:]):
            yield Ids(f"the column {header}", values, SUBJECT if is_sure else PLACE, is_sure)
    if not isinstance(listing.store, Files):
        return
    everything = "\n".join(names).casefold()
    if any(word in everything for word in SUBJECTS.split("|")):  # much quicker than the pattern
        yield Ids("the id in their paths", [_found(TAGGED, name) for name in names], PLACE, True)
    if listing.store.has_blocks:  # a shard is no group, and its samples are only numbered
        return
    for folders in zip_longest(*(name.split("/")[:-1] for name in names)):
        are_parts = all(map(PARTS.search, filter(None, set(folders))))
        yield Ids("their folders", folders, PART if are_parts else PLACE)
    stems = (posixpath.splitext(posixpath.basename(name))[0] for name in names)
    # The last piece of a name tells the images of a group apart.
    starts = ([stem[: piece.end()] for piece in PIECE.finditer(stem)][:-1] for stem in stems)
    for beginnings in zip_longest(*starts):
        yield Ids("the start of their names", beginnings, NAME)


def _usable(ids: Ids, classes: list[tuple[str, str | None]]) -> Ids | None:
    """Ids repeat within a class, and most classes have several. `classes` are by split."""
    if not ids.is_sure:  # a name that most of a class has is only that of the class or its split
        totals, sizes = Counter(classes), Counter(zip(classes, ids.values, strict=True))
        common = {value for (kind, value), size in sizes.items() if 2 * size > totals[kind] > 1}
        ids = ids._replace(values=[None if value in common else value for value in ids.values])
    members = Counter(pair for pair in zip(classes, ids.values, strict=True) if pair[1])
    groups = Counter(label for label, _ in {(kind[0], value) for kind, value in members})
    if ids.is_sure:
        has_repeats, fewest = _count(ids.values) < len(classes), 2
    else:
        has_repeats, fewest = 10 * sum(n for n in members.values() if n > 1) > len(classes), FEWEST
    is_spread = 2 * sum(groups[label] >= fewest for label, _ in classes) >= len(classes)
    return ids if has_repeats and is_spread else None


def _found(pattern: str | re.Pattern[str], path: str) -> str | None:
    """Its first group, if it has one."""
    found = re.search(pattern, path)
    return found and found[min(found.re.groups, 1)]


def _count(values: Sequence[str | None]) -> int:
    """An image with no id is a group by itself."""
    return len(set(values) - {None}) + values.count(None)
