"""From the `data` settings to ImageSplits, in two steps: the image size is chosen in between."""

import logging
from dataclasses import dataclass, replace
from functools import reduce
from os import PathLike, fspath
from typing import Any, TypeVar

from onward.config.build import build
from onward.config.inheritance import defaults
from onward.config.schema import AUTO
from onward.engine.errors import UserError, require_choice
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.memory import release_memory
from onward.task import Context
from onward.tasks.images.config import ImageDataConfig, ImageDataSettings
from onward.tasks.images.data import signal_checks
from onward.tasks.images.data.augment import (
    NONE,
    PRESETS,
    WITHOUT_CROPS,
    WITHOUT_MIRRORING,
    Augmentation,
    usual_preset,
)
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.continuity import (
    changes_in,
    require_same_data,
    select_to_score,
    select_to_train,
)
from onward.tasks.images.data.datasets import ImageDataset, ImageSplits, TrainTransform
from onward.tasks.images.data.duplicates import with_originals
from onward.tasks.images.data.history import RECORD, EarlierRun, stored_listing, with_departed
from onward.tasks.images.data.index import Index, can_be_indexed, read_index, stamp_of, write_index
from onward.tasks.images.data.levels import measure_levels
from onward.tasks.images.data.listing import Listing, composed, listed
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.mirroring import survives_mirroring
from onward.tasks.images.data.reader import Header, Reader, typical_header
from onward.tasks.images.data.records import fingerprint
from onward.tasks.images.data.selection import Selection, readable, with_digests
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.data.sources import listing_for
from onward.tasks.images.data.split import History, Splitter, StableSplitter, usual_val_fraction
from onward.tasks.images.objectives import OBJECTIVES, Objective, stored_objective
from onward.tasks.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, Size
from onward.tasks.images.standalone import sides

log = logging.getLogger(__name__)
LONG = 1.6  # photos are 4:3 or 3:2
MOST_DECODED_FIRST = 100_000
CHECKED = 1000
"""Images of a larger set that are decoded at its start, to find a fault that many have."""
INDEXED_FACTS = ("typical", "train", "val", "built_in", "levels", "bands")
C = TypeVar("C", bound=ImageDataConfig)


@dataclass
class DataStats:
    """What is known before any image is decoded. Unreadable files are still counted."""

    listing: Listing
    typical: Header
    train: int
    val: int
    """Of images in a validation split of the data's own."""
    built_in: bool
    levels: list[float] | None = None
    bands: list[int] | None = None
    stamp: str | None = None
    """Of the files before they were listed, if the run is to have an index."""
    index: Index | None = None

    @classmethod
    def of(cls, data: ImageDataSettings, listing: Listing | None = None) -> "DataStats":
        listing = listing or listing_for(data)
        splits = [image.split for image in listing.images if image.split != "test"]
        bands = signal_checks.usual_bands(listing) if data.bands == AUTO else data.bands
        sensor = Sensor(None, tuple(bands) if bands else None)
        levels = measure_levels(listing, sensor) if data.levels == AUTO else data.levels
        sensor = replace(sensor, levels=tuple(levels) if levels else None)
        typical = typical_header(listing.store, [p.name for p in listing.images], sensor)
        val, built_in = splits.count("val"), not (data.root or data.labels or data.dataset)
        return cls(listing, typical, len(splits) - val, val, built_in, levels, bands)

    @classmethod
    def of_run(cls, config: ImageDataConfig, context: Context) -> "DataStats":
        stamp = None
        if can_be_indexed(config, context):
            stamp = None if context.is_follower else stamp_of(config)
            if index := read_index(config, context, stamp):
                facts: Any = index.facts | {"typical": Header(*index.facts["typical"])}
                return cls(index.listing, **facts, index=index)
        is_kept = config.data.stored_labels and not config.allow_data_change
        manifest = SplitManifest.read(context.origin if is_kept else None)
        listing = stored_listing(config.data, config.resolved, manifest)
        return replace(cls.of(config.data, listing), stamp=stamp)

    def store_index(
        self, config: ImageDataConfig, context: Context, selection: Selection, cache: ImageCache
    ) -> Selection:
        """From here on the images are those of the index, which frees the memory of the lists."""
        if not (context.folder and self.stamp):
            return selection
        facts = {key: getattr(self, key) for key in INDEXED_FACTS}
        index = Index(self.listing.store, selection, cache.digests, facts)
        self.index = index = write_index(index, config, context.folder, self.stamp)
        self.listing, cache.reader = index.listing, replace(cache.reader, store=index.store)
        index.store.reserve()
        return index.selection

    @property
    def are_photos(self) -> bool:
        """Snapshots of a subject. A machine's images have one shape, and are often long or grey."""
        is_technical = self.typical.is_uniform or self.typical.grey or self.is_long
        return not is_technical and self.listing.problem == "multiclass"

    @property
    def is_long(self) -> bool:
        return self.typical.long_side > LONG * self.typical.short_side

    @property
    def is_square(self) -> bool:
        return self.typical.is_uniform and abs(self.typical.aspect - 1) < 0.05

    @property
    def usual_size(self) -> int:
        """For a model that has no size of its own."""
        return min(max(self.typical.short_side, 4), 224)

    def decoded_bytes(self, preprocessing: Preprocessing) -> int:
        """An estimate, from a typical image."""
        short, long, *_ = self.typical
        side, aspect = preprocessing.working_side(short), long / max(short, 1)
        return round(3 * side**2 * aspect * len(self.listing.images))

    def train_count(self, data: ImageDataSettings) -> int:
        """After the split."""
        if data.folds:
            return self.train + self.val - (self.train + self.val) // data.folds
        return self.train - (0 if self.val else round(self.train * data.val_fraction))


def read_splits(
    root: str | PathLike[str] | None, preprocessing: Preprocessing | None = None, **options: Any
) -> ImageSplits:
    """Without a run or a config. `options` are the keys under `data`.

    `preprocessing` is by default ImageNet's normalisation, at `image_size`.
    """
    settings = defaults()
    for key, value in {"root": root, "fold": 0, **options}.items():
        if (key := f"data.{key}") not in settings:
            raise settings.not_a_setting(key)
        settings[key] = fspath(value) if isinstance(value, PathLike) else value
    if (
        preprocessing
        and sides(options.get("image_size", preprocessing.size)) != preprocessing.shape
    ):
        raise UserError("`preprocessing` has a size of its own.", "Leave image_size out.")
    config = ImageDataConfig.parse(settings)
    stats = DataStats.of(config.data)
    if preprocessing and "fit" not in options:
        config = config.updated({"data.fit": preprocessing.fit_mode})
    config = resolve_data(config, stats, "cpu").resolve({"data.image_size": stats.usual_size})
    fitted = preprocessing or imagenet_preprocessing(config.data.image_size)
    return prepare_splits(config, Context(), stats, fitted)


def imagenet_preprocessing(size: Size) -> Preprocessing:
    return Preprocessing(size, size, "bilinear", IMAGENET_MEAN, IMAGENET_STD)


def resolve_data(config: C, stats: DataStats, device: str) -> C:
    """The `auto`s that follow from the images alone."""
    folds, fold = config.data.folds, config.data.fold
    if (fold or 0) >= (folds or 1):
        raise UserError(
            f"data.fold={fold} does not exist with data.folds={folds or 'null'}.",
            "Folds are counted from 0: with data.folds=5, data.fold is 0 to 4.",
        )
    # A square needs no squashing, and a crop leaves training free to vary it.
    is_whole_square = stats.is_square and not isinstance(config.data.image_size, list)
    is_cropped = stats.are_photos or is_whole_square
    has_margin = config.to_tree().get("model.crop", AUTO) not in (AUTO, 1)
    config = config.resolve({"data.fit": "crop" if is_cropped or has_margin else "squash"})
    preset = usual_preset(stats.typical.short_side, stats.typical.grey)
    preset = preset if config.data.fit == "crop" else WITHOUT_CROPS.get(preset, preset)
    config = config.resolve(
        {
            "data.problem": stats.listing.problem,
            "data.split_seed": config.seed,
            "data.val_fraction": usual_val_fraction(stats.train + stats.val),
            "data.decode_first": stats.train + stats.val <= MOST_DECODED_FIRST,
            "data.shuffle": "blocks" if stats.listing.store.has_blocks else "full",
            "data.augment": preset,
            "data.augment_on": "cpu" if device == "cpu" or config.data.transform else "device",
        }
    )
    if config.data.levels == AUTO:  # null is a choice here: a scale for each image
        config = config.resolve({"data.levels": stats.levels})
    if config.data.bands == AUTO:
        config = config.resolve({"data.bands": stats.bands})
        if stats.bands:
            log.info(
                "The last band is not taken for opacity: no image is opaque in it (data.bands)."
            )
    if "data.val_fraction" not in config.resolved and (folds or stats.val):
        reason = "data.folds is set" if folds else "the data has its own validation split"
        log.warning("data.val_fraction is ignored: %s.", reason)
    if folds and stats.val:
        log.info("The %d folds are made from the train and val splits together.", folds)
    return config


def decoded(
    data: ImageDataSettings, stats: DataStats, preprocessing: Preprocessing, is_whole: bool = True
) -> tuple[Listing, ImageCache]:
    """The images that can be read, and the cache that has their pixels.

    Unless `is_whole`, only a sample is decoded, and the files that cannot be opened.
    """
    listing = with_digests(stats.listing)
    cache = _cache(data, stats, preprocessing, (image.digest for image in listing.images))
    tried = listing.images[:: 1 if is_whole else 1 + len(listing.images) // CHECKED]
    problems = cache.fill(tried)
    signal_checks.require_bands(listing, problems, len(tried), data.max_skipped)
    if not is_whole:
        if len(problems) > data.max_skipped * len(tried):
            readable(replace(listing, images=tried, skipped={}), problems, data.max_skipped)
        problems = cache.fill([image for image in listing.images if not image.digest])
    return readable(listing, problems, data.max_skipped), cache


def _cache(
    data: ImageDataSettings, stats: DataStats, preprocessing: Preprocessing, digests: Any
) -> ImageCache:
    preprocessing = preprocessing.with_options(data.fit, stats.levels, stats.bands)
    reader = Reader(stats.listing.store, preprocessing, stats.typical, available_cores())
    cache = ImageCache(reader, digests, data.cache_bytes)
    cache.max_damaged = None if data.decode_first else data.max_skipped
    return cache


def prepare_splits(
    config: ImageDataConfig, context: Context, stats: DataStats, preprocessing: Preprocessing
) -> ImageSplits:
    """Read and split the images, unless the run's index has the result."""
    data, transform = config.data, _train_transform(config)
    if stats.index:
        selection = stats.index.selection
        cache = _cache(data, stats, preprocessing, stats.index.digests)
        if data.decode_first:
            cache.warm(selection.images)
    else:
        selection, cache = _selected(config, context, stats, preprocessing)
        if not data.decode_first:
            release_memory()  # the lists of a million images took a gigabyte
    objective, is_refused = _objective(selection, context), False
    plainer = "data.augment" in config.resolved and WITHOUT_MIRRORING.get(str(data.augment))
    if plainer and context.training and not context.checkpoint_metadata:
        train = ImageDataset(selection.of("train"), selection.classes, cache, transform, objective)
        if is_refused := not survives_mirroring(train):
            transform = _train_transform(config.updated({"data.augment": plainer}))
    splits = ImageSplits(
        selection,
        cache,
        transform,
        objective,
        data.balanced,
        augment_on_device=data.augment_on == "device" and transform.augmentation != NONE,
        device=context.device,
        resident=data.resident is True,
        by_block=data.shuffle == "blocks",
    )
    splits.is_mirror_refused = is_refused
    if (stored := context.checkpoint_metadata) and not context.training:
        # The loss may be weighted by them.
        splits.class_counts, splits.train_count = stored["class_counts"], stored["counts"]["train"]
    return splits


def _selected(
    config: ImageDataConfig, context: Context, stats: DataStats, preprocessing: Preprocessing
) -> tuple[Selection, ImageCache]:
    data = config.data
    listing, cache = decoded(data, stats, preprocessing, bool(data.decode_first))
    selection = select(config, context, listing, cache)
    if not (context.checkpoint_metadata and context.training):  # a resume has said it before
        has_typed_levels = bool(data.levels) and "data.levels" not in config.resolved
        signal_checks.warn_of_lost_signal(selection.images, cache, has_typed_levels)
    return stats.store_index(config, context, selection, cache), cache


def changes_since_training(
    config: ImageDataConfig, context: Context, stats: DataStats, preprocessing: Preprocessing
) -> str:
    """As lines to end a message with. Empty if a resume would find the data as it was."""
    assert context.checkpoint_metadata
    if stats.index:  # it is opened only if it fits the checkpoint
        return ""
    listing, cache = decoded(config.data, stats, preprocessing, bool(config.data.decode_first))
    listing, splitter, manifest = _before_splitting(config, context, listing, cache)
    selection = select_to_train(
        listing, splitter, manifest, context.checkpoint_metadata["fingerprint"]
    )
    return changes_in(selection, manifest, context.checkpoint_metadata)


def _objective(selection: Selection, context: Context) -> Objective:
    # Whatever the data is now, the weights are for the scale that it had.
    if context.checkpoint_metadata:
        return stored_objective(context.checkpoint_metadata)
    labels = [image.label for image in selection.of("train")]
    return OBJECTIVES[selection.problem].for_training_on(labels)


def _before_splitting(
    config: ImageDataConfig, context: Context, listing: Listing, cache: ImageCache
) -> tuple[Listing, Splitter, SplitManifest]:
    checkpoint_metadata = context.checkpoint_metadata
    manifest = SplitManifest.read(context.origin) if checkpoint_metadata else SplitManifest()
    splitter = splitter_for(config.data, _history(config, manifest, listing))
    if config.data.decode_first and not _is_settled(context, manifest, listing):
        listing = with_originals(listing, cache, *_absent_training_images(config, context, listing))
    if checkpoint_metadata:
        manifest = manifest.checked(listing.images, checkpoint_metadata)
    return listing, splitter, manifest


def select(
    config: ImageDataConfig, context: Context, listing: Listing, cache: ImageCache
) -> Selection:
    checkpoint_metadata = context.checkpoint_metadata
    listing, splitter, manifest = _before_splitting(config, context, listing, cache)
    if checkpoint_metadata and not context.training:
        selection = select_to_score(listing, splitter, manifest, checkpoint_metadata)
        return selection if config.data.decode_first else _scorable(selection, cache)
    selection = select_to_train(
        listing, splitter, manifest, (checkpoint_metadata or {}).get("fingerprint")
    )
    if checkpoint_metadata:
        require_same_data(selection, manifest, checkpoint_metadata, config.allow_data_change)
    elif listing.unmapped:
        raise listing.unmapped
    elif not splitter.history.is_whole:
        log.warning(
            "Onward cannot know which images %s was trained on. If any of them is among these "
            "val or test images, the scores are too high. A checkpoint has that record.",
            " and ".join(config.earlier_runs),
        )
    selection = selection if config.data.decode_first else _scorable(selection, cache)
    if context.folder:
        SplitManifest(splitter, selection.images).write(context.folder)
    return selection


def _scorable(selection: Selection, cache: ImageCache) -> Selection:
    """Where images are not decoded first, those that are scored still are."""
    scored = [p for p in selection.images if p.split != "train" and not p.is_unscored]
    if not (problems := cache.fill(scored)):
        return selection
    skipped = {cache.reader.store.describe(name): why for name, why in problems.items()}
    log.warning(
        "Not scoring %d files:%s", len(skipped), listed([f"{k}: {v}" for k, v in skipped.items()])
    )
    images = [p._replace(is_unscored=True) if p.name in problems else p for p in selection.images]
    return replace(selection, images=images, skipped=selection.skipped | skipped)


def splitter_for(data: ImageDataSettings, history: History) -> Splitter:
    kind = StableSplitter if data.split_by == "content" else Splitter
    fold = data.fold if data.folds else 0
    return kind(data.split_seed, data.val_fraction, data.folds, fold, history)


def _history(config: ImageDataConfig, manifest: SplitManifest, listing: Listing) -> History:
    """A run keeps its own copy, so that it does not depend on the runs before it."""
    history = manifest.splitter and manifest.splitter.history
    if config.earlier_runs and history in (None, History()):
        history = reduce(
            History.joined, (EarlierRun.of(r).history(listing) for r in config.earlier_runs)
        )
    return with_departed(history or History(), manifest, listing.images)


def _is_settled(context: Context, manifest: SplitManifest, listing: Listing) -> bool:
    """Whether the manifest says of every image where it lies, and if it is scored."""
    checkpoint_metadata = context.checkpoint_metadata or {}
    if (
        RECORD not in checkpoint_metadata
        or fingerprint(manifest.images) != checkpoint_metadata["fingerprint"]
    ):
        return False
    known = {(image.name, image.digest) for image in manifest.images}
    return known == {(composed(image.name), image.digest) for image in listing.images}


def _absent_training_images(
    config: ImageDataConfig, context: Context, listing: Listing
) -> list[Listing]:
    if context.checkpoint_metadata and not context.training:
        return EarlierRun.in_folder(context.origin).absent_training_images(listing)
    runs = map(EarlierRun.of, () if context.checkpoint_metadata else config.earlier_runs)
    return [absent for run in runs for absent in run.absent_training_images(listing)]


def _train_transform(config: ImageDataConfig) -> TrainTransform:
    data = config.data
    own = None if data.transform is None else build(data.transform, "data.transform")
    if data.transform is not None and not callable(own):
        raise UserError(
            f"data.transform={data.transform} is not something to call on an image.",
            "Give a _target_, such as torchvision.transforms.v2.RandAugment.",
        )
    if own and data.resident is True:
        raise UserError(
            "data.transform works on one image at a time, and data.resident makes whole batches.",
            "Set data.resident=false.",
        )
    if own and data.augment_on == "device":
        raise UserError(
            "data.transform works on one image at a time, and data.augment_on is device.",
            "Set data.augment_on=cpu.",
        )
    if isinstance(data.augment, str):
        require_choice("data.augment", data.augment, ["auto", *PRESETS])
        preset = PRESETS[data.augment]
        if data.fit != "crop" and "data.fit" not in config.resolved:  # the user wants it all seen
            preset = replace(preset, min_area=1.0, shift=0.0)
        return TrainTransform(preset, own, data.grow_epochs)
    return TrainTransform(Augmentation(**vars(data.augment)), own, data.grow_epochs)
