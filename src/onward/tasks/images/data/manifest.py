"""A run's split.jsonl: it keeps the split on a resume, and tells what has changed."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward.engine.files import replacing
from onward.engine.run import SPLIT_FILE
from onward.tasks.images.data.listing import ImageRecord, composed, listed
from onward.tasks.images.data.records import as_row, fingerprint
from onward.tasks.images.data.selection import by_known
from onward.tasks.images.data.split import Splitter, stored_splitter
from onward.tasks.images.objectives import stored_objective

log = logging.getLogger(__name__)
FILE_NAME = SPLIT_FILE
UNSCORED = "unscored "  # before the split of an image that no score counts


@dataclass(frozen=True)
class SplitManifest:
    splitter: Splitter | None = None
    images: Sequence[ImageRecord] = field(default_factory=list)
    is_doubtful: bool = False
    """It is not the one that the checkpoint was made with, and that one cannot be made again."""

    @classmethod
    def read(cls, folder: Path | None) -> "SplitManifest":
        """The manifest of the run in `folder`; an empty one if there is none."""
        if folder is None or not (path := folder / FILE_NAME).is_file():
            return cls()
        try:
            with path.open(encoding="utf-8") as file:
                splitter = stored_splitter(json.loads(file.readline()))
                images = [_image(*json.loads(line)) for line in file]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            log.warning("%s is damaged (%s), so the split is made again.", path, error)
            return cls()
        return cls(splitter, images)

    def checked(
        self, images: list[ImageRecord], checkpoint_metadata: dict[str, Any]
    ) -> "SplitManifest":
        """A file that was cut between two lines reads well. The checkpoint's fingerprint tells."""
        if self.splitter is None or fingerprint(self.images) == checkpoint_metadata["fingerprint"]:
            return self
        problem = stored_objective(checkpoint_metadata).problem
        split = self.splitter.split(images, {}, problem)
        again, _ = by_known(split, checkpoint_metadata["classes"], problem)
        if fingerprint(again) != checkpoint_metadata["fingerprint"]:
            return replace(self, is_doubtful=True)
        log.warning("%s does not match the checkpoint, so the split is made again.", FILE_NAME)
        return SplitManifest(self.splitter, [p._replace(name=composed(p.name)) for p in again])

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as path, path.open("w", encoding="utf-8") as file:
            print(json.dumps(self.splitter and self.splitter.to_dict()), file=file)
            file.writelines(as_row(p, UNSCORED * p.is_unscored) + "\n" for p in self.images)

    def split_again(
        self, images: list[ImageRecord], splitter: Splitter, problem: str = "multiclass"
    ) -> list[ImageRecord]:
        """Split `images`. Known ones stay where they were, also if they have been renamed."""
        if splitter != self.splitter:
            return splitter.split(images, {}, problem)
        by_name = {image.name: image.split for image in self.images}
        by_digest = {image.digest: image.split for image in self.images}
        known = ((p.name, by_name.get(composed(p.name), by_digest.get(p.digest))) for p in images)
        return splitter.split(images, {name: split for name, split in known if split}, problem)

    def digests(self, *splits: str) -> frozenset[int]:
        return frozenset(image.digest for image in self.images if image.split in splits)

    def is_mostly_in(self, images: list[ImageRecord]) -> bool:
        """Whether `images` are the run's own data, give or take a few."""
        present = {image.digest for image in images}
        trained = [p.digest in present for p in self.images if p.split == "train"]
        return 2 * sum(trained) > len(trained)

    def changes(self, images: Sequence[ImageRecord]) -> str:
        """What differs in `images`, as lines to end a message with."""
        if self.is_doubtful:
            return f"\n{FILE_NAME} does not match the checkpoint, so it cannot tell how."
        old = {image.name: image for image in self.images}
        new = {composed(image.name): image for image in images}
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


def _image(name: object, label: str, split: str, digest: str) -> ImageRecord:
    side = split.removeprefix(UNSCORED)
    return ImageRecord(str(name), label, side, digest=int(digest, 16), is_unscored=side != split)
