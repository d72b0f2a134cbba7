"""From the `data` settings to an ImageData, in two steps: the picture size is chosen in between."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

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
from onward.tasks.images.data.history import history_of, warn_of_leaks, with_departed
from onward.tasks.images.data.levels import measure_levels
from onward.tasks.images.data.listing import SPLITS, LabelRules, Listing, Picture
from onward.tasks.images.data.manifest import SplitManifest, fingerprint
from onward.tasks.images.data.selection import Selection, readable
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.data.sources import list_pictures
from onward.tasks.images.data.split import Splitter
from onward.tasks.images.data.stable_split import History, StableSplitter
from onward.tasks.images.objectives import OBJECTIVES, Objective, stored_objective
from onward.tasks.images.preprocessing import Preprocessing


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
        root, labels = Path(data.root).expanduser() if data.root else None, data.labels
        rules = LabelRules(
            data.problem,
            data.labels_from,
            data.name_pattern,
            data.separator,
            "data.problem" in resolved,
            tuple(Path(table).expanduser() for table in data.correction_tables if table),
        )
        listing = list_pictures(root, labels, data.dataset, data.columns.to_dict(), rules)
        splits = [picture.split for picture in listing.pictures if picture.split != "test"]
        bands = tuple(data.bands) if data.bands else None
        levels = (
            measure_levels(listing, Sensor(None, bands)) if data.levels == AUTO else data.levels
        )
        sensor = Sensor(tuple(levels) if levels else None, bands)
        typical = typical_header(listing.store, [p.name for p in listing.pictures], sensor)
        val, built_in = splits.count("val"), not (root or labels or data.dataset)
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
    listing, splitter, manifest, _ = _before_splitting(config, context, listing, cache)
    return changes_in(select_to_train(listing, splitter, manifest), manifest, context.remembered)


def _objective(selection: Selection, context: Context) -> Objective:
    if context.remembered:  # whatever the data is now, the weights are for the scale that it had
        return stored_objective(context.remembered)
    labels = [picture.label for picture in selection.of("train")]
    return OBJECTIVES[selection.problem].for_training_on(labels)


def _before_splitting(
    config: PictureConfig, context: Context, listing: Listing, cache: PictureCache
) -> tuple[Listing, Splitter, SplitManifest, History]:
    remembered = context.remembered
    manifest = SplitManifest.read(context.origin) if remembered else SplitManifest()
    history = _history(config, manifest, listing.pictures)
    splitter = splitter_for(config.data, history)
    is_stable = isinstance(splitter, StableSplitter)
    if is_stable and splitter.draws(listing.pictures) and _places(context, manifest, listing):
        listing = with_originals(listing, cache)
    if remembered:
        manifest = manifest.checked(listing.pictures, remembered)
    return listing, splitter, manifest, history


def _select(
    config: PictureConfig, context: Context, listing: Listing, cache: PictureCache
) -> Selection:
    remembered, weights = context.remembered, config.model.weights
    listing, splitter, manifest, history = _before_splitting(config, context, listing, cache)
    if remembered and not context.training:
        return select_to_score(listing, splitter, manifest, remembered)
    selection = select_to_train(listing, splitter, manifest)
    if remembered:
        require_same_data(selection, manifest, remembered, config.allow_data_change)
    elif isinstance(weights, str):
        warn_of_leaks(history, selection.pictures, weights)
    if context.folder:
        SplitManifest(splitter, selection.pictures).write(context.folder)
    return selection


def splitter_for(data: PictureSettings, history: History) -> Splitter:
    values = data.split_seed, data.val_fraction, data.folds, data.fold
    return StableSplitter(*values, history) if data.split_by == "content" else Splitter(*values)


def _history(config: PictureConfig, manifest: SplitManifest, pictures: list[Picture]) -> History:
    """A run keeps its own copy, so that it does not depend on the runs before it."""
    if isinstance(manifest.splitter, StableSplitter):
        return with_departed(manifest.splitter.history, manifest, pictures)
    weights = config.model.weights
    return history_of(weights, pictures) if isinstance(weights, str) else History()


def _places(context: Context, manifest: SplitManifest, listing: Listing) -> bool:
    """Whether any picture has yet to be given its split."""
    if (
        not context.remembered
        or fingerprint(manifest.pictures) != context.remembered["fingerprint"]
    ):
        return True
    has_new = not manifest.digests(*SPLITS) >= {picture.digest for picture in listing.pictures}
    return has_new and (context.training or manifest.is_mostly_in(listing.pictures))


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
