"""From the `data` settings to an ImageData, in two steps: the picture size is chosen in between."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from onward.config.build import build
from onward.config.schema import AUTO
from onward.engine.errors import UserError, require_choice
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.memory import workers_that_fit
from onward.task import Context
from onward.tasks.images.config import PictureConfig, PictureSettings
from onward.tasks.images.data import signal_checks
from onward.tasks.images.data.augment import NONE, PRESETS, Augmentation
from onward.tasks.images.data.cache import Header, PictureCache, Reader, typical_header
from onward.tasks.images.data.continuity import (
    changes_in,
    require_same_data,
    select_to_score,
    select_to_train,
)
from onward.tasks.images.data.copies import with_originals
from onward.tasks.images.data.datamodule import ImageData, TrainTransform
from onward.tasks.images.data.history import RECORD, EarlierRun, with_departed
from onward.tasks.images.data.levels import measure_levels
from onward.tasks.images.data.listing import Listing, composed
from onward.tasks.images.data.manifest import SplitManifest, fingerprint
from onward.tasks.images.data.selection import Selection, readable
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.data.sources import listing_for
from onward.tasks.images.data.split import History, Splitter
from onward.tasks.images.data.stable_split import StableSplitter
from onward.tasks.images.objectives import OBJECTIVES, Objective, stored_objective
from onward.tasks.images.preprocessing import Preprocessing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataStats:
    """What is known before any picture is decoded. Unreadable files are still counted."""

    listing: Listing
    typical: Header
    train: int
    val: int
    """Of pictures in a validation split of the data's own."""
    built_in: bool
    levels: list[float] | None = None

    @classmethod
    def of(cls, data: PictureSettings, resolved: Collection[str] = ()) -> "DataStats":
        listing = listing_for(data, resolved)
        splits = [picture.split for picture in listing.pictures if picture.split != "test"]
        bands = tuple(data.bands) if data.bands else None
        levels = (
            measure_levels(listing, Sensor(None, bands)) if data.levels == AUTO else data.levels
        )
        sensor = Sensor(tuple(levels) if levels else None, bands)
        typical = typical_header(listing.store, [p.name for p in listing.pictures], sensor)
        val, built_in = splits.count("val"), not (data.root or data.labels or data.dataset)
        return cls(listing, typical, len(splits) - val, val, built_in, levels)

    def decoded_bytes(self, preprocessing: Preprocessing) -> int:
        """An estimate, from a typical picture."""
        short, long, _ = self.typical
        side, aspect = preprocessing.working_side(short), long / max(short, 1)
        return round(3 * side**2 * aspect * len(self.listing.pictures))

    def train_count(self, data: PictureSettings) -> int:
        """After the split."""
        if data.folds:
            return self.train + self.val - (self.train + self.val) // data.folds
        return self.train - (0 if self.val else round(self.train * data.val_fraction))


def decoded(
    data: PictureSettings, stats: DataStats, preprocessing: Preprocessing
) -> tuple[Listing, PictureCache]:
    """The pictures that can be read, and the cache that has their pixels."""
    preprocessing = preprocessing.with_options(data.fit, stats.levels, data.bands)
    reader = Reader(stats.listing.store, preprocessing, stats.typical, available_cores())
    cache = PictureCache(stats.listing, reader, int(data.cache_gb * 10**9))
    signal_checks.require_bands(cache, data.max_skipped)
    return readable(stats.listing, cache, data.max_skipped), cache


def prepare_data(
    config: PictureConfig, context: Context, stats: DataStats, preprocessing: Preprocessing
) -> ImageData:
    """Decode each picture once, into the cache, and split those that can be read."""
    data, transform = config.data, _train_transform(config.data)
    listing, cache = decoded(data, stats, preprocessing)
    selection = _select(config, context, listing, cache)
    if not (context.remembered and context.training):  # a resume has said it before
        signal_checks.warn_of_cropping(cache)
        has_typed_levels = bool(data.levels) and "data.levels" not in config.resolved
        signal_checks.warn_of_lost_signal(cache, has_typed_levels)
    module = ImageData(
        selection,
        cache,
        transform,
        batch_size=data.batch_size,
        num_workers=workers_that_fit(
            data.num_workers, data.batch_size * 3 * cache.reader.preprocessing.resize**2
        ),
        balanced=data.balanced,
        augment_on_device=data.augment_on == "device" and transform.augmentation != NONE,
        pin_memory=context.device == "cuda",
        objective=_objective(selection, context),
        resident_on=torch.device(context.device) if data.resident is True else None,
    )
    if context.remembered and not context.training:
        module.class_counts = context.remembered["class_counts"]  # the loss may be weighted by them
        module.train_count = context.remembered["counts"]["train"]
    return module


def changes_since_training(
    config: PictureConfig, context: Context, stats: DataStats, preprocessing: Preprocessing
) -> str:
    """As lines to end a message with. Empty if a resume would find the data as it was."""
    assert context.remembered
    listing, cache = decoded(config.data, stats, preprocessing)
    listing, splitter, manifest = _before_splitting(config, context, listing, cache)
    selection = select_to_train(listing, splitter, manifest, context.remembered["fingerprint"])
    return changes_in(selection, manifest, context.remembered)


def _objective(selection: Selection, context: Context) -> Objective:
    if context.remembered:  # whatever the data is now, the weights are for the scale that it had
        return stored_objective(context.remembered)
    labels = [picture.label for picture in selection.of("train")]
    return OBJECTIVES[selection.problem].for_training_on(labels)


def _before_splitting(
    config: PictureConfig, context: Context, listing: Listing, cache: PictureCache
) -> tuple[Listing, Splitter, SplitManifest]:
    remembered = context.remembered
    manifest = SplitManifest.read(context.origin) if remembered else SplitManifest()
    splitter = splitter_for(config.data, _history(config, manifest, listing))
    if not _is_settled(context, manifest, listing):
        listing = with_originals(listing, cache, *_absent_training_images(config, context, listing))
    if remembered:
        manifest = manifest.checked(listing.pictures, remembered)
    return listing, splitter, manifest


def _select(
    config: PictureConfig, context: Context, listing: Listing, cache: PictureCache
) -> Selection:
    remembered = context.remembered
    listing, splitter, manifest = _before_splitting(config, context, listing, cache)
    if remembered and not context.training:
        return select_to_score(listing, splitter, manifest, remembered)
    selection = select_to_train(listing, splitter, manifest, (remembered or {}).get("fingerprint"))
    if remembered:
        require_same_data(selection, manifest, remembered, config.allow_data_change)
    elif not splitter.history.is_whole:
        log.warning(
            "Onward cannot know which images %s was trained on. If any of them is among these "
            "val or test images, the scores are too high. A checkpoint has that record.",
            config.model.weights,
        )
    if context.folder:
        SplitManifest(splitter, selection.pictures).write(context.folder)
    return selection


def splitter_for(data: PictureSettings, history: History) -> Splitter:
    kind = StableSplitter if data.split_by == "content" else Splitter
    return kind(data.split_seed, data.val_fraction, data.folds, data.fold, history)


def _history(config: PictureConfig, manifest: SplitManifest, listing: Listing) -> History:
    """A run keeps its own copy, so that it does not depend on the runs before it."""
    history, weights = manifest.splitter and manifest.splitter.history, config.model.weights
    if isinstance(weights, str) and history in (None, History()):
        history = EarlierRun.of(weights).history(listing)
    return with_departed(history or History(), manifest, listing.pictures)


def _is_settled(context: Context, manifest: SplitManifest, listing: Listing) -> bool:
    """Whether the manifest says of every image where it lies, and if it is scored."""
    remembered = context.remembered or {}
    if RECORD not in remembered or fingerprint(manifest.pictures) != remembered["fingerprint"]:
        return False
    known = {(picture.name, picture.digest) for picture in manifest.pictures}
    return known == {(composed(picture.name), picture.digest) for picture in listing.pictures}


def _absent_training_images(
    config: PictureConfig, context: Context, listing: Listing
) -> list[Listing]:
    """What the weights were trained on and `listing` lacks, as it may hold resized copies."""
    if context.remembered and not context.training:
        run = EarlierRun.in_folder(context.origin)
    elif isinstance(config.model.weights, str) and not context.remembered:
        run = EarlierRun.of(config.model.weights)
    else:
        return []
    manifest, present = SplitManifest.read(run.folder), {p.digest for p in listing.pictures}
    labels = {picture.label for picture in listing.pictures}
    absent = [p for p in manifest.pictures if p.digest not in present and p.label in labels]
    images = run.training_images(replace(manifest, pictures=absent))
    return [images] if images and images.pictures else []


def _train_transform(data: PictureSettings) -> TrainTransform:
    own = None if data.transform is None else build(data.transform, "data.transform")
    if data.transform is not None and not callable(own):
        raise UserError(
            f"data.transform={data.transform} is not something to call on a picture.",
            "Give a _target_, such as torchvision.transforms.v2.RandAugment.",
        )
    if own and data.resident is True:
        raise UserError(
            "data.transform works on one picture at a time, and data.resident makes whole batches.",
            "Set data.resident=false.",
        )
    if own and data.augment_on == "device":
        raise UserError(
            "data.transform works on one picture at a time, and data.augment_on is device.",
            "Set data.augment_on=cpu.",
        )
    if isinstance(data.augment, str):
        require_choice("data.augment", data.augment, ["auto", *PRESETS])
        preset = PRESETS[data.augment]
        if data.fit != "crop":  # training too sees the whole picture
            preset = replace(preset, min_area=1.0, shift=0.0)
        return TrainTransform(preset, own, data.grow_epochs)
    return TrainTransform(Augmentation(**vars(data.augment)), own, data.grow_epochs)
