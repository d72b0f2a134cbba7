"""Which of the listed pictures are used, in which split, and as which class."""

import difflib
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from onward.engine.errors import UserError
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.listing import SPLITS, Listing, Picture, listed

log = logging.getLogger(__name__)

SHOWN = 30


@dataclass(frozen=True)
class Selection:
    pictures: list[Picture]
    classes: list[str]
    skipped: dict[str, str]

    def of(self, split: str) -> list[Picture]:
        return [picture for picture in self.pictures if picture.split == split]

    def counts(self) -> dict[str, int]:
        counts = Counter(picture.split for picture in self.pictures)
        return {split: counts[split] for split in SPLITS} | {"skipped": len(self.skipped)}


def readable(listing: Listing, cache: PictureCache, max_skipped: float) -> Listing:
    """`listing` without the pictures that cannot be read, and the rest with their digests."""
    pictures, skipped = [], dict(listing.skipped)
    for slot, digest in enumerate(cache.index["digest"].tolist()):
        picture = listing.pictures[slot]
        if slot in cache.problems:
            skipped[listing.store.describe(picture.name)] = cache.problems[slot]
        else:
            pictures.append(picture._replace(digest=digest, slot=slot))
    total = len(pictures) + len(skipped)
    lines = [f"{place}: {reason}" for place, reason in skipped.items()]
    if not pictures:
        raise UserError(f"There is no usable picture.{listed(lines)}", "Check data.root.")
    if len(skipped) > max_skipped * total:
        raise UserError(
            f"{len(skipped)} of {total} files cannot be used, which is too many:{listed(lines)}",
            f"Repair or remove them, or raise data.max_skipped from {max_skipped} "
            "(1 allows any share).",
        )
    if skipped:
        log.warning("Skipping %d of %d files:%s", len(skipped), total, listed(lines, most=SHOWN))
    for line in lines[SHOWN:]:
        log.debug("Skipping %s", line)  # to run.log only
    return Listing(listing.store, pictures, skipped)


def for_training(listing: Listing) -> Selection:
    """The classes are those with a training picture. Others cannot be learnt, and are left out."""
    classes = sorted({picture.label for picture in listing.pictures if picture.split == "train"})
    if len(classes) < 2:
        raise UserError(
            f"Training needs pictures of two classes or more, and found {classes or 'none'}.",
            "Set data.root to the folder that holds the class folders, or the train folder.",
        )
    _warn_of_similar_names(classes)
    selection = Selection(listing.pictures, classes, listing.skipped)
    if unknown := _with_unknown_label(listing.pictures, classes):
        log.warning("Leaving out classes with no training picture:%s", _named(unknown, classes))
        reasons = {listing.store.describe(p.name): f"{p.label!r} is not trained" for p in unknown}
        known = set(classes)
        kept = [picture for picture in listing.pictures if picture.label in known]
        selection = replace(selection, pictures=kept, skipped=listing.skipped | reasons)
    if not selection.of("val"):
        raise UserError(
            "No picture is left for validation.",
            "Give a class at least two pictures (or groups), give val the same class names as "
            "train, or lower data.folds.",
        )
    return selection


def for_scoring(listing: Listing, classes: list[str]) -> Selection:
    """The validation and test pictures of other data, for a model that knows `classes`."""
    pictures = listing.pictures
    splits = {picture.split for picture in pictures}
    if "val" not in splits:
        scored = "test" if splits == {"test"} else "train"
        pictures = [p._replace(split="val") if p.split in (None, scored) else p for p in pictures]
    pictures = [picture for picture in pictures if picture.split in ("val", "test")]
    if unknown := _with_unknown_label(pictures, classes):
        raise UserError(
            f"The model does not know these classes:{_named(unknown, classes)}",
            f"Rename or remove them. It knows:{listed(classes, most=20)}",
        )
    return Selection(pictures, classes, listing.skipped)


def _with_unknown_label(pictures: list[Picture], classes: list[str]) -> list[Picture]:
    known = set(classes)
    return [picture for picture in pictures if picture.label not in known]


def _named(unknown: list[Picture], classes: list[str]) -> str:
    examples = {picture.label: picture.name for picture in reversed(unknown)}
    spellings = {name.casefold(): name for name in classes}
    lines: list[str] = []
    for label, count in sorted(Counter(picture.label for picture in unknown).items()):
        near = difflib.get_close_matches(label.casefold(), spellings, 1) if len(lines) < 10 else []
        guess = f"; is it {spellings[near[0]]!r}?" if near else ""
        lines.append(f"{label!r}: {count}, such as {examples[label]}{guess}")
    return listed(lines)


def _warn_of_similar_names(classes: list[str]) -> None:
    alike = defaultdict(list)
    for name in classes:
        alike[" ".join(name.casefold().split())].append(repr(name))
    if lines := [" and ".join(names) for names in alike.values() if len(names) > 1]:
        log.warning(
            "These differ only in case or spaces, and are separate classes:%s", listed(lines)
        )
