"""Which of the listed pictures are used, in which split, and as which class."""

import difflib
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from onward.engine.errors import UserError
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.listing import SPLITS, Listing, Picture, listed
from onward.tasks.images.data.split import History
from onward.tasks.images.objectives import OBJECTIVES

log = logging.getLogger(__name__)
SHOWN = 30


@dataclass(frozen=True)
class Selection:
    pictures: list[Picture]
    classes: list[str]
    skipped: dict[str, str]
    problem: str = "multiclass"
    origin: str = ""
    history: History = field(default=History(), compare=False)
    """What the model will have met, once it is trained."""

    def of(self, split: str) -> list[Picture]:
        return [p for p in self.pictures if p.split == split and not p.is_unscored]

    def counts(self) -> dict[str, int]:
        counts = Counter(picture.split for picture in self.pictures if not picture.is_unscored)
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
    return replace(listing, pictures=pictures, skipped=skipped)


def for_training(listing: Listing) -> Selection:
    """The classes are those with a training picture. Others cannot be learnt, and are left out."""
    labels = [picture.label for picture in listing.pictures if picture.split == "train"]
    if not labels:
        raise UserError(
            f"No training picture gets a label from {listing.origin}.",
            "Set data.root to the folder that holds all splits, or name a table for each: "
            "data.labels.train=FILE data.labels.val=FILE.",
        )
    try:
        classes = OBJECTIVES[listing.problem].for_training_on(labels).classes
    except UserError as error:
        raise UserError(error.cause, error.fix + listing.advice) from error
    _warn_of_similar_names(classes)
    kept, unknown = by_known(listing.pictures, classes, listing.problem)
    reasons = {listing.store.describe(p.name): f"{p.label!r} is not trained" for p in unknown}
    selection = Selection(kept, classes, listing.skipped | reasons, listing.problem, listing.origin)
    if unknown:
        log.warning("Leaving out classes with no training picture:%s", _named(unknown, classes))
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
    if unknown := by_known(pictures, classes, listing.problem)[1]:
        raise UserError(
            f"The model does not know these classes:{_named(unknown, classes)}",
            f"Rename or remove them. It knows:{listed(classes, most=20)}",
        )
    return Selection(pictures, classes, listing.skipped, listing.problem, listing.origin)


def by_known(
    pictures: list[Picture], classes: list[str], problem: str
) -> tuple[list[Picture], list[Picture]]:
    """Those with none but `classes`; and the others, once under each class that is unknown."""
    known, classes_in = set(classes), OBJECTIVES[problem].classes_in
    kept = [picture for picture in pictures if known.issuperset(classes_in(picture.label))]
    unknown = [p._replace(label=c) for p in pictures for c in classes_in(p.label) if c not in known]
    return kept, unknown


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
