"""Which of the listed images are used, in which split, and as which class."""

import difflib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onward.config.settings import Recall
from onward.engine.errors import UserError
from onward.engine.text import counted
from onward.tasks.images.data.digests import digests_of
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.data.listing import SPLITS, ImageRecord, Listing, listed
from onward.tasks.images.data.records import Records, fingerprint
from onward.tasks.images.data.split import History
from onward.tasks.images.objectives import OBJECTIVES, Objective
from onward.tasks.images.operating_point import require_positives, wanted

log = logging.getLogger(__name__)
SHOWN = 30


@dataclass(frozen=True)
class Selection:
    images: Sequence[ImageRecord]
    classes: list[str]
    skipped: dict[str, str]
    problem: str = "multiclass"
    origin: str = ""
    packed_history: dict[str, Any] = field(default_factory=History().packed, compare=False)
    """What the model will have met, once it is trained."""
    grouped_by: str = field(default="", compare=False)
    label_header: str = field(default="", compare=False)
    columns: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    is_other: bool = False
    """This is not the data that the model was trained on."""

    @classmethod
    def out_of(cls, listing: Listing, images: list[ImageRecord], classes: list[str]) -> "Selection":
        shared = ("skipped", "problem", "origin", "grouped_by", "label_header", "columns")
        return cls(images, classes, **{name: getattr(listing, name) for name in shared})

    @property
    def history(self) -> History:
        return History.unpacked(self.packed_history)

    @cached_property
    def records(self) -> Records:
        return Records.of(self.images)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.images)

    def of(self, split: str) -> Records:
        return self.records.scored_in(split)

    def counts(self) -> dict[str, int]:
        return {split: len(self.of(split)) for split in SPLITS} | {"skipped": len(self.skipped)}

    def group_counts(self) -> dict[str, dict[str, int]]:
        """For the intervals of the scores, if the images are not independent."""
        counts = {split: effective_count(self.of(split)) for split in ("val", "test")}
        return (
            {"effective_counts": counts} if any(kind.group for kind in self.records.kinds) else {}
        )

    def summary(self, objective: Objective) -> str:
        counts = ", ".join(f"{n} {split}" for split, n in self.counts().items() if n)
        text = f"{objective.summary()}; {counts}" + (self.origin and f"; labels from {self.origin}")
        if not self.grouped_by:
            return text
        example = next((kind.group for kind in self.records.kinds if kind.group), "")
        groups = len({image.group or (image.name,) for image in self.of("val")})
        grouping = f"Grouped by {self.grouped_by}, such as {example!r}"
        held = f": validation has {counted(groups, 'group')}" * bool(groups)
        return f"{text}.\n{grouping}{held}"


def with_digests(listing: Listing) -> Listing:
    images = listing.images
    digests = digests_of(listing.store, [image.name for image in images])
    return replace(
        listing, images=[ImageRecord(*p[:4], d) for p, d in zip(images, digests, strict=True)]
    )


def readable(listing: Listing, problems: dict[str, str], max_skipped: float) -> Listing:
    """`listing` without the images that cannot be read. `problems` says why, by their names."""
    images = [image for image in listing.images if image.name not in problems]
    skipped = listing.skipped | {listing.store.describe(n): why for n, why in problems.items()}
    total = len(images) + len(skipped)
    lines = [f"{place}: {reason}" for place, reason in skipped.items()]
    if not images:
        raise UserError(f"There is no usable image.{listed(lines)}", "Check data.root.")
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
    return replace(listing, images=images, skipped=skipped)


def for_training(listing: Listing) -> Selection:
    """The classes are those with a training image. Others cannot be learnt, and are left out."""
    labels = [image.label for image in listing.images if image.split == "train"]
    if not labels:
        raise UserError(
            f"No training image gets a label from {listing.origin}.",
            "Set data.root to the folder that holds all splits, or name a table for each: "
            "data.labels.train=FILE data.labels.val=FILE.",
        )
    try:
        classes = OBJECTIVES[listing.problem].for_training_on(labels).classes
    except UserError as error:
        raise UserError(error.cause, error.fix + listing.advice) from error
    kept, unknown = by_known(listing.images, classes, listing.problem)
    reasons = {listing.store.describe(p.name): f"{p.label!r} is not trained" for p in unknown}
    if unknown:
        log.warning("Leaving out classes with no training image:%s", _named(unknown, classes))
    return Selection.out_of(replace(listing, skipped=listing.skipped | reasons), kept, classes)


def for_scoring(listing: Listing, classes: list[str]) -> Selection:
    """The validation and test images of other data, for a model that knows `classes`."""
    images = listing.images
    splits = {image.split for image in images}
    if "val" not in splits:
        scored = "test" if splits == {"test"} else "train"
        images = [p._replace(split="val") if p.split in (None, scored) else p for p in images]
    images = [image for image in images if image.split in ("val", "test")]
    if unknown := by_known(images, classes, listing.problem)[1]:
        raise UserError(
            f"The model does not know these classes:{_named(unknown, classes)}",
            f"Rename or remove them. It knows:{listed(classes, most=20)}",
        )
    return Selection.out_of(listing, images, classes)


def by_known(
    images: list[ImageRecord], classes: list[str], problem: str
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Those with none but `classes`; and the others, once under each class that is unknown."""
    known, classes_in = set(classes), OBJECTIVES[problem].classes_in
    odd = {label for label in {p.label for p in images} if not known.issuperset(classes_in(label))}
    others = (image for image in images if image.label in odd)
    unknown = [p._replace(label=c) for p in others for c in classes_in(p.label) if c not in known]
    return [image for image in images if image.label not in odd], unknown


def by_class(images: Sequence[ImageRecord], problem: str) -> dict[str, list[ImageRecord]]:
    members = defaultdict(list)
    for image in images:
        for name in OBJECTIVES[problem].classes_in(image.label):
            members[name].append(image)
    return members


def require_held_out(
    recall: Recall, images: Sequence[ImageRecord], problem: str, classes: list[str] | None = None
) -> None:
    """That `images` are enough to promise `recall`. Without `classes`, they are all the data."""
    members = by_class(images, problem)
    for name, share in wanted(recall, classes or sorted(members), problem).items():
        counts = len(members[name]), effective_count(members[name])
        require_positives(name, share, *counts, is_pooled=not classes)


def _named(unknown: list[ImageRecord], classes: list[str]) -> str:
    examples = {image.label: image.name for image in reversed(unknown)}
    spellings = {name.casefold(): name for name in classes}
    lines: list[str] = []
    for label, count in sorted(Counter(image.label for image in unknown).items()):
        near = difflib.get_close_matches(label.casefold(), spellings, 1) if len(lines) < 10 else []
        guess = f"; is it {spellings[near[0]]!r}?" if near else ""
        lines.append(f"{label!r}: {count}, such as {examples[label]}{guess}")
    return listed(lines)
