"""Which of the listed pictures are used, in which split, and as which class.

A run records that in its manifest, which keeps the split on a resume and tells what has changed.
"""

import difflib
import hashlib
import json
import logging
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.listing import SPLITS, Listing, Picture, composed, listed
from onward.tasks.images.data.split import Splitter
from onward.tasks.images.objectives import OBJECTIVES, stored_objective

log = logging.getLogger(__name__)
SHOWN = 30
FILE_NAME = "split.jsonl"


@dataclass(frozen=True)
class Selection:
    pictures: list[Picture]
    classes: list[str]
    skipped: dict[str, str]
    problem: str = "multiclass"
    origin: str = ""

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
    kept, unknown = _by_known(listing.pictures, classes, listing.problem)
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
    if unknown := _by_known(pictures, classes, listing.problem)[1]:
        raise UserError(
            f"The model does not know these classes:{_named(unknown, classes)}",
            f"Rename or remove them. It knows:{listed(classes, most=20)}",
        )
    return Selection(pictures, classes, listing.skipped, listing.problem, listing.origin)


def _by_known(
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


@dataclass(frozen=True)
class SplitManifest:
    splitter: Splitter | None = None
    pictures: list[Picture] = field(default_factory=list)
    is_doubtful: bool = False
    """It is not the one that the checkpoint was made with, and that one cannot be made again."""

    @classmethod
    def read(cls, folder: Path | None) -> "SplitManifest":
        """The manifest of the run in `folder`; an empty one if there is none."""
        if folder is None or not (path := folder / FILE_NAME).is_file():
            return cls()
        try:
            with path.open(encoding="utf-8") as file:
                splitter = Splitter(**json.loads(file.readline()))
                rows = map(json.loads, file)
                pictures = [Picture(str(n), label, s, digest=int(d, 16)) for n, label, s, d in rows]
        except (ValueError, TypeError) as error:
            log.warning("%s is damaged (%s), so the split is made again.", path, error)
            return cls()
        return cls(splitter, pictures)

    def checked(self, pictures: list[Picture], remembered: dict[str, Any]) -> "SplitManifest":
        """A file that was cut between two lines reads well. The checkpoint's fingerprint tells."""
        if self.splitter is None or fingerprint(self.pictures) == remembered["fingerprint"]:
            return self
        problem = stored_objective(remembered).problem
        split = self.splitter.split(pictures, {}, problem)
        again, _ = _by_known(split, remembered["classes"], problem)
        if fingerprint(again) != remembered["fingerprint"]:
            return replace(self, is_doubtful=True)
        log.warning("%s does not match the checkpoint, so the split is made again.", FILE_NAME)
        return SplitManifest(self.splitter, [p._replace(name=composed(p.name)) for p in again])

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as path, path.open("w", encoding="utf-8") as file:
            print(json.dumps(self.splitter and asdict(self.splitter)), file=file)
            file.writelines(_row(picture) + "\n" for picture in self.pictures)

    def split_again(
        self, pictures: list[Picture], splitter: Splitter, problem: str = "multiclass"
    ) -> list[Picture]:
        """Split `pictures`. Known ones stay where they were, also if they have been renamed."""
        if splitter != self.splitter:
            return splitter.split(pictures, {}, problem)
        by_name = {picture.name: picture.split for picture in self.pictures}
        by_digest = {picture.digest: picture.split for picture in self.pictures}
        known = ((p.name, by_name.get(composed(p.name), by_digest.get(p.digest))) for p in pictures)
        return splitter.split(pictures, {name: split for name, split in known if split}, problem)

    def is_mostly_in(self, pictures: list[Picture]) -> bool:
        """Whether `pictures` are the run's own data, give or take a few."""
        present = {picture.digest for picture in pictures}
        trained = [p.digest in present for p in self.pictures if p.split == "train"]
        return 2 * sum(trained) > len(trained)

    def changes(self, pictures: list[Picture]) -> str:
        """What differs in `pictures`, as lines to end a message with."""
        if self.is_doubtful:
            return f"\n{FILE_NAME} does not match the checkpoint, so it cannot tell how."
        old = {picture.name: picture for picture in self.pictures}
        new = {composed(picture.name): picture for picture in pictures}
        both = [(name, old[name], now) for name, now in new.items() if name in old]
        gone = {was.digest: was for name, was in old.items() if name not in new}
        added = {name: now for name, now in new.items() if name not in old}
        moved = [(n, gone[now.digest], now) for n, now in added.items() if now.digest in gone]
        sources = {was.name for _, was, _ in moved}
        relabelled = [(name, was) for name, was, now in both + moved if was.label != now.label]
        kinds = {
            "added": [name for name, now in added.items() if now.digest not in gone],
            "removed": [name for name in old if name not in new and name not in sources],
            "altered": [name for name, was, now in both if was.digest != now.digest],
            "relabelled": [f"{name} (was {was.label})" for name, was in relabelled],
            "renamed": [f"{n} (was {was.name})" for n, was, now in moved if was.label == now.label],
            "in another split": [name for name, was, now in both if was.split != now.split],
        }
        return "".join(f"\n{len(v)} {kind}:{listed(v, most=5)}" for kind, v in kinds.items() if v)


def fingerprint(pictures: list[Picture]) -> str:
    """A digest of names, labels, splits and content; not of times or of where the data is."""
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(_row(picture).encode())
    return digest.hexdigest()[:32]


def _row(picture: Picture) -> str:
    return json.dumps(
        [composed(picture.name), picture.label, picture.split, f"{picture.digest:016x}"]
    )


def select_to_train(listing: Listing, splitter: Splitter, manifest: SplitManifest) -> Selection:
    pictures = manifest.split_again(listing.pictures, splitter, listing.problem)
    return for_training(replace(listing, pictures=pictures))


def select_to_score(
    listing: Listing, splitter: Splitter, manifest: SplitManifest, remembered: dict[str, Any]
) -> Selection:
    """The run's own data is split as it was in training. Other data is not split at all."""
    pictures = manifest.split_again(listing.pictures, splitter, listing.problem)
    usable, _ = _by_known(pictures, classes := remembered["classes"], listing.problem)
    if fingerprint(usable) == remembered["fingerprint"]:
        return for_training(replace(listing, pictures=pictures))
    if manifest.is_mostly_in(pictures):
        log.warning("The data has changed since training:%s", manifest.changes(pictures))
        return for_scoring(replace(listing, pictures=pictures), classes)
    selection = for_scoring(listing, classes)
    log.info(
        "This is not the run's own data: %d pictures are scored as val.", len(selection.of("val"))
    )
    return selection


def require_same_data(
    selection: Selection, manifest: SplitManifest, remembered: dict[str, Any], allow_change: bool
) -> None:
    if selection.classes != remembered["classes"]:
        now, before = set(selection.classes), set(remembered["classes"])
        lines = [f"new: {name}" for name in sorted(now - before)]
        lines += [f"gone: {name}" for name in sorted(before - now)]
        raise UserError(
            f"The data has other classes than the run was trained on:{listed(lines)}",
            "Start a new run from its weights: model.weights=CHECKPOINT run_dir=NEW_FOLDER, "
            "without ckpt_path.",
        )
    if fingerprint(selection.pictures) == remembered["fingerprint"]:
        return
    changes = manifest.changes(selection.pictures) if manifest.splitter else ""
    changes = changes or _changed_counts(remembered["counts"], selection.counts())
    if not allow_change:
        raise UserError(
            f"The data has changed since the run began:{changes}",
            "Put it back as it was, or add allow_data_change=true to go on with it as it is.",
        )
    log.warning("The data has changed, so the run is no longer the same bit for bit:%s", changes)


def _changed_counts(before: dict[str, int], now: dict[str, int]) -> str:
    """All that a checkpoint can tell without its run's manifest."""
    lines = [f"{k}: {before[k]} pictures, now {n}" for k, n in now.items() if n != before[k]]
    return listed(lines or ["as many pictures as before, but other contents, names or labels"])
