"""From the `data` settings to an ImageData, in two steps, with the model chosen in between."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.validation import auto, check, flag, null, number, one_of, text, whole
from onward.commands.wiring.components import build
from onward.commands.wiring.parts import Context
from onward.engine.errors import UserError, require_choice
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.memory import workers_that_fit
from onward.tasks.images.data.augment import NONE, PRESETS, Augmentation, usual_preset
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.columns import HEADERS
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.dataset import TrainTransform
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.data.manifest import (
    SplitManifest,
    require_same_data,
    select_to_score,
    select_to_train,
)
from onward.tasks.images.data.reader import Header, Reader, typical_header
from onward.tasks.images.data.selection import Selection, readable
from onward.tasks.images.data.sources import list_pictures
from onward.tasks.images.data.split import Splitter, usual_val_fraction
from onward.tasks.images.preprocessing import Preprocessing

log = logging.getLogger(__name__)

RULES = {
    "data.root": text | null,
    "data.labels": text | null,
    "data.dataset": text | null,
    **{f"data.columns.{role}": text | whole(1) | null for role in HEADERS},
    "data.max_skipped": number(0, 1),
    "data.batch_size": whole(1),
    "data.val_fraction": number(0.001, 0.9) | auto,
    "data.split_seed": whole(0) | auto,
    "data.folds": whole(2) | null,
    "data.fold": whole(0),
    "data.cache_gb": number(0, 10**6),
    "data.augment_on": one_of("cpu", "device") | auto,
    "data.balanced": flag,
    "data.grow_epochs": whole(0),
}


@dataclass(frozen=True)
class Survey:
    """What is known before any picture is decoded. Unreadable files are still counted."""

    listing: Listing
    splitter: Splitter
    typical: Header
    count: int
    class_count: int
    built_in: bool

    @property
    def typical_side(self) -> int:
        return self.typical.short_side


def survey(settings: Settings, context: Context) -> Survey:
    _validate(settings)
    root, labels = (_path(settings[key]) for key in ("data.root", "data.labels"))
    listing = list_pictures(root, labels, settings["data.dataset"], settings["data.columns"])
    pool = [picture for picture in listing.pictures if picture.split != "test"]
    train = [picture for picture in pool if picture.split != "val"]
    has_val = len(train) < len(pool)
    splitter = _splitter(settings, len(pool), has_val)
    if splitter.folds:
        count = len(pool) - len(pool) // splitter.folds
    else:
        count = len(train) - (0 if has_val else round(len(train) * splitter.val_fraction))
    return Survey(
        listing,
        splitter,
        typical_header(listing.store, [picture.name for picture in listing.pictures]),
        count,
        class_count=len({picture.label for picture in train}),
        built_in=not (root or labels or settings["data.dataset"]),
    )


def build_data(
    settings: Settings, context: Context, survey: Survey, preprocessing: Preprocessing
) -> ImageData:
    variation = _variation(settings, survey.typical)
    on_device = _augment_on_device(settings, context, variation)
    reader = Reader(survey.listing.store, preprocessing, survey.typical, available_cores())
    cache = PictureCache(survey.listing, reader, int(settings["data.cache_gb"] * 10**9))
    listing = readable(survey.listing, cache, settings["data.max_skipped"])
    batch_bytes = settings["data.batch_size"] * 3 * preprocessing.resize**2
    data = ImageData(
        _select(settings, context, listing, survey.splitter),
        cache,
        variation,
        batch_size=settings["data.batch_size"],
        num_workers=workers_that_fit(settings["data.num_workers"], batch_bytes),
        balanced=settings["data.balanced"],
        augment_on_device=on_device,
        pin_memory=context.device == "cuda",
    )
    if context.remembered and not context.training:
        data.class_counts = context.remembered["class_counts"]  # the loss may be weighted by them
    return data


def _validate(settings: Settings) -> None:
    check(settings, RULES)
    folds, fold = settings["data.folds"], settings["data.fold"]
    if fold >= (folds or 1):
        raise UserError(
            f"data.fold={fold} does not exist with data.folds={folds or 'null'}.",
            "Folds are counted from 0: with data.folds=5, data.fold is 0 to 4.",
        )


def _path(value: str | None) -> Path | None:
    return None if value is None else Path(value).expanduser()


def _splitter(settings: Settings, count: int, has_val: bool) -> Splitter:
    folds, resolved = settings["data.folds"], settings.get("resolved", [])
    chosen = settings["data.val_fraction"] != AUTO and "data.val_fraction" not in resolved
    if chosen and (folds or has_val):
        reason = "data.folds is set" if folds else "the data has its own validation split"
        log.warning("data.val_fraction is ignored: %s.", reason)
    if folds and has_val:
        log.info("The %d folds are made from the train and val splits together.", folds)
    seed = settings.resolve("data.split_seed", settings["seed"])
    fraction = settings.resolve("data.val_fraction", usual_val_fraction(count))
    return Splitter(seed, fraction, folds, settings["data.fold"])


def _select(
    settings: Settings, context: Context, listing: Listing, splitter: Splitter
) -> Selection:
    manifest = SplitManifest.read(context.origin if context.remembered else None)
    if context.remembered and not context.training:
        return select_to_score(listing, splitter, manifest, context.remembered)
    selection = select_to_train(listing, splitter, manifest)
    if context.remembered:
        require_same_data(selection, manifest, context.remembered, settings["allow_data_change"])
    if context.folder:
        SplitManifest(splitter, selection.pictures).write(context.folder)
    return selection


def _variation(settings: Settings, typical: Header) -> TrainTransform:
    chosen = settings.resolve("data.augment", usual_preset(typical.short_side, typical.grey))
    node = settings["data.transform"]
    transform = None if node is None else build(node, "data.transform")
    if node is not None and not callable(transform):
        raise UserError(
            f"data.transform={node} is not something to call on a picture.",
            "Give a _target_, such as torchvision.transforms.v2.RandAugment.",
        )
    return TrainTransform(_augmentation(settings, chosen), transform, settings["data.grow_epochs"])


def _augmentation(settings: Settings, chosen: Any) -> Augmentation:
    """A preset by name, or the user's own values."""
    if not isinstance(chosen, dict):
        require_choice("data.augment", chosen, [AUTO, *PRESETS])
        return PRESETS[chosen]
    rules = {f.name: flag if f.type is bool else number(0, 1) for f in fields(Augmentation)}
    rules["min_area"] = number(0.01, 1)
    for name in chosen:
        require_choice("data.augment", name, rules)
    check(settings, {f"data.augment.{name}": rules[name] for name in chosen})
    return Augmentation(**chosen)


def _augment_on_device(settings: Settings, context: Context, variation: TrainTransform) -> bool:
    usual = "cpu" if context.device == "cpu" or variation.transform else "device"
    on_device = settings.resolve("data.augment_on", usual) == "device"
    if on_device and variation.transform:
        raise UserError(
            "data.transform works on one picture at a time, and data.augment_on is device.",
            "Set data.augment_on=cpu.",
        )
    return on_device and variation.augmentation != NONE
