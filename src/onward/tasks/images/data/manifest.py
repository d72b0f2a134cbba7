"""The record of a run's pictures: it stores the split, and tells what has changed since."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.tasks.images.data.listing import Listing, Picture, composed, listed
from onward.tasks.images.data.selection import Selection, for_scoring, for_training
from onward.tasks.images.data.split import Splitter

log = logging.getLogger(__name__)
FILE_NAME = "split.jsonl"


@dataclass(frozen=True)
class SplitManifest:
    splitter: Splitter | None = None
    pictures: list[Picture] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path | None) -> "SplitManifest":
        """The manifest of the run in `folder`; an empty one if there is none."""
        if folder is None or not (path := folder / FILE_NAME).is_file():
            return cls()
        try:
            with path.open(encoding="utf-8") as file:
                splitter = Splitter(**json.loads(file.readline()))
                rows = map(json.loads, file)
                pictures = [Picture(n, label, s, digest=int(d, 16)) for n, label, s, d in rows]
        except (ValueError, TypeError) as error:
            log.warning("%s is damaged (%s), so the split is made again.", path, error)
            return cls()
        return cls(splitter, pictures)

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as path, path.open("w", encoding="utf-8") as file:
            print(json.dumps(self.splitter and asdict(self.splitter)), file=file)
            file.writelines(_row(picture) + "\n" for picture in self.pictures)

    def split_again(self, pictures: list[Picture], splitter: Splitter) -> list[Picture]:
        """Split `pictures`. Known ones stay where they were, also if they have been renamed."""
        if splitter != self.splitter:
            return splitter.split(pictures, {})
        by_name = {picture.name: picture.split for picture in self.pictures}
        by_digest = {picture.digest: picture.split for picture in self.pictures}
        known = ((p.name, by_name.get(composed(p.name), by_digest.get(p.digest))) for p in pictures)
        return splitter.split(pictures, {name: split for name, split in known if split})

    def is_mostly_in(self, pictures: list[Picture]) -> bool:
        """Whether `pictures` are the run's own data, give or take a few."""
        present = {picture.digest for picture in pictures}
        trained = [p.digest in present for p in self.pictures if p.split == "train"]
        return 2 * sum(trained) > len(trained)

    def changes(self, pictures: list[Picture]) -> str:
        """What differs in `pictures`, as lines to end a message with."""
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
    return for_training(replace(listing, pictures=manifest.split_again(listing.pictures, splitter)))


def select_to_score(
    listing: Listing, splitter: Splitter, manifest: SplitManifest, remembered: dict[str, Any]
) -> Selection:
    """The run's own data is split as it was in training. Other data is not split at all."""
    pictures, classes = manifest.split_again(listing.pictures, splitter), remembered["classes"]
    known = set(classes)
    usable = [picture for picture in pictures if picture.label in known]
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
    changes = manifest.changes(selection.pictures) if manifest.pictures else ""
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
