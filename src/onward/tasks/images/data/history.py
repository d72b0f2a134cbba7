"""Which images some weights have met, from their checkpoint and the folder of their run."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from onward.config.stored import with_defaults
from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.state_dicts import read_entries
from onward.engine.console import silenced
from onward.engine.errors import OnwardError, UserError
from onward.engine.run import Run
from onward.engine.secrets import is_masked
from onward.engine.walk import walk_names
from onward.inference.manifests import ExportManifest, find_export
from onward.task import origin_of
from onward.tasks.images.config import ImageDataConfig, ImageDataSettings
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.digests import digest_of
from onward.tasks.images.data.listing import SPLITS, Files, ImageRecord, Listing, composed
from onward.tasks.images.data.manifest import FILE_NAME, SplitManifest
from onward.tasks.images.data.reader import SAMPLE
from onward.tasks.images.data.sources import listing_for
from onward.tasks.images.data.split import History
from onward.tasks.images.objectives import OBJECTIVES, stored_objective

log = logging.getLogger(__name__)
RECORD = "history"
"""The key of the packed History in a checkpoint's description."""
UNKNOWN = History(is_whole=False)
MOST_ANCESTORS = 100  # a folder that was reused can make a run its own ancestor


@dataclass(frozen=True)
class EarlierRun:
    """What some weights tell of the run that made them. Those of another program tell nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    @classmethod
    def of(cls, weights: str) -> Self:
        path = Path(weights).absolute()
        with suppress(UserError):  # loading the weights says what is wrong with them
            match find_export(path):
                case _, ExportManifest() as export:
                    problem = stored_objective(vars(export)).problem
                    settings = {
                        "data": {"fit": "crop"} | export.preprocessing | {"problem": problem}
                    }
                    return cls(settings, export.source | vars(export))
            if KEY in (entries := read_entries(path)):
                saved = Checkpoint(path, entries)
                folder = path if Run(path).exists() else origin_of(saved)
                return cls(saved.settings, saved.task, folder)
        return cls.in_folder(Checkpoint(path, {}).run_folder or path)

    @classmethod
    def in_folder(cls, folder: Path | None) -> Self:
        return cls((folder and Run(folder).resumable_settings()) or {}, {}, folder)

    def knows_a_class(self, images: list[ImageRecord], problem: str) -> bool:
        labels, classes_in = {p.label for p in images}, OBJECTIVES[problem].classes_in
        names = {name for label in labels for name in classes_in(label)}
        is_number = problem == "regression" == self.settings.get("data", {}).get("problem")
        return is_number or not names.isdisjoint(self.description.get("classes", ()))

    def training_images(self, manifest: SplitManifest) -> Listing | None:
        """Those that are still where the run read them."""
        names = {image.name for image in manifest.images if image.split == "train"}
        with suppress(OnwardError), silenced():
            config = ImageDataConfig.parse(with_defaults(self.settings, ImageDataConfig))
            sources = config.data.root, config.data.labels
            # A large set would take too long, and a secret URL is not stored.
            is_open = config.data.decode_first and not (is_masked(sources) or config.data.dataset)
            if names and any(sources) and is_open:
                stored = manifest if config.data.stored_labels else SplitManifest()
                listing = stored_listing(config.data, config.resolved, stored)
                kept = [p for p in listing.images if composed(p.name) in names]
                return replace(listing, images=[p._replace(split="train") for p in kept])
        return None

    def absent_training_images(self, listing: Listing) -> list[Listing]:
        """What the weights were trained on and `listing` lacks, as it may hold resized copies."""
        manifest, present = SplitManifest.read(self.folder), {p.digest for p in listing.images}
        labels = {image.label for image in listing.images}
        absent = [p for p in manifest.images if p.digest not in present and p.label in labels]
        images = self.training_images(replace(manifest, images=absent))
        return [images] if images and images.images else []

    def history(self, listing: Listing, ancestors: int = 0) -> History:
        """`listing` is today's. An image saved again under its old name is still the old one."""
        manifest, images = SplitManifest.read(self.folder), listing.images
        history = self._recorded(manifest, listing, ancestors).plus(_saved_again(manifest, images))
        if self.knows_a_class(images, listing.problem) or any(map(history.has_trained_on, images)):
            return history
        return replace(history, groups=frozenset())  # other data may number its groups alike

    def history_to_score(self, listing: Listing) -> History:
        """Other data may name its files and number its groups alike, so only content counts."""
        if (manifest := SplitManifest.read(self.folder)).is_mostly_in(listing.images):
            return self.history(listing)
        return replace(self._recorded(manifest, listing, 0), groups=frozenset())

    def _recorded(self, manifest: SplitManifest, listing: Listing, ancestors: int) -> History:
        if RECORD in self.description:
            return History.unpacked(self.description[RECORD])
        counts = Run(self.folder).summary.get("counts", {}) if self.folder else {}
        used = sum(not image.is_unscored for image in manifest.images)
        is_cut = used != sum(counts.get(split, 0) for split in SPLITS)
        if manifest.splitter is None or is_cut or not self.settings or ancestors > MOST_ANCESTORS:
            return UNKNOWN
        before, weights = manifest.splitter.history, self.settings["model"].get("weights")
        if weights and before == History():
            before = self.of(str(weights)).history(listing, ancestors + 1)
        if any(p.group for p in listing.images) and (grouped := self.training_images(manifest)):
            before = replace(before, groups=before.plus(grouped.images).groups)
        return replace(before.plus(manifest.images), fold=manifest.splitter.fold_name)


def stored_listing(
    data: ImageDataSettings, resolved: Collection[str], manifest: SplitManifest
) -> Listing:
    """The data as it reads now; or else as `manifest` has it, if that differs and is all there."""
    if not manifest.images:
        return listing_for(data, resolved)
    listing = None
    with suppress(UserError), silenced():
        listing = listing_for(data, resolved)
    now = {composed(image.name): image for image in listing.images} if listing else {}

    def is_same(was: ImageRecord) -> bool:
        image, drawn = now.get(was.name), (None, "train") * (was.split != "test")
        return bool(image and image.label == was.label and image.split in (was.split, *drawn))

    is_packed = listing and type(listing.store) is not Files
    if all(map(is_same, manifest.images)):
        return listing_for(data, resolved)
    if not (store := listing.store if listing and is_packed else _files_of(data, manifest)):
        return listing_for(data, resolved)
    log.warning(
        "The data now reads otherwise than for this run, which keeps the labels and splits in its "
        "%s. data.stored_labels=false takes the present ones.",
        FILE_NAME,
    )
    groups = {name: image.group for name, image in now.items()}
    images = [ImageRecord(p.name, p.label, p.split, groups.get(p.name)) for p in manifest.images]
    return Listing(store, images, problem=data.problem, origin=FILE_NAME)


def _files_of(data: ImageDataSettings, manifest: SplitManifest) -> Files | None:
    """The folder that its names start from, if a sample of the images is unchanged."""
    root = Path(data.root or (Path(data.labels).parent if isinstance(data.labels, str) else ""))
    images, ending = manifest.images, f"/{manifest.images[0].name}"
    sample = images[:: 1 + len(images) // SAMPLE]
    paths = (f"{root}/{name}" for name in walk_names(root)) if data.root or data.labels else ()
    for path in (path for path in paths if path.endswith(ending)):
        store = Files(Path(path.removesuffix(ending)))
        with suppress(UnreadableImage):
            if all(digest_of(store.fetch(image.name)) == image.digest for image in sample):
                return store
    return None


def with_departed(history: History, manifest: SplitManifest, images: list[ImageRecord]) -> History:
    """On a resume: with the run's own training images that have left its training data."""
    stayed = {image.digest for image in images if image.split not in ("val", "test")}
    departed = manifest.digests("train") - stayed - manifest.digests("val", "test")
    return replace(history, trained=history.trained | departed)


def _saved_again(manifest: SplitManifest, images: list[ImageRecord]) -> list[ImageRecord]:
    """Today's images with a known name and an unknown content, in the splits of those names."""
    known, splits = manifest.digests(*SPLITS), {p.name: p.split for p in manifest.images}
    named = [image._replace(split=splits.get(composed(image.name))) for image in images]
    if all(image.split != "val" for image in named):
        return []  # other data, which only numbers its files in the same way
    return [image for image in named if image.digest not in known]
