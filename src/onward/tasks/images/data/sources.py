"""Choosing the lister for what the user pointed at."""

import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from onward.engine.cache import create_entry
from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.engine.files import cache_home, clear_temporaries, replacing, writing
from onward.engine.walk import walk_names
from onward.tasks.images.config import ImageDataSettings
from onward.tasks.images.data import inventory
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.corrections import corrected
from onward.tasks.images.data.decode import UnreadableImage, opened
from onward.tasks.images.data.file_names import list_file_names
from onward.tasks.images.data.folders import list_folders
from onward.tasks.images.data.label_values import settle
from onward.tasks.images.data.labels import list_table
from onward.tasks.images.data.layout import Layout, NamedTables
from onward.tasks.images.data.listing import LabelRules, Listing, composed

BRIGHTEST = 16
Labels = str | Path | list[str] | dict[Any, Any]
"""A table, several, or one for each split."""
WORD = r"(masks?|annotations?|trimaps?|seg|segmentations?|labels?|gt|ground[ _-]?truth)"
IN_PATH = re.compile(rf"(?<![a-z]){WORD}(?![a-z])|segmentation(class|object)", re.IGNORECASE)
ENDING = re.compile(rf"[ ._-]+{WORD}([ ._-]*\d+)?$", re.IGNORECASE)
SAMPLED = 8


def list_images(
    root: Path | None,
    labels: Labels | None = None,
    dataset: str | None = None,
    columns: Columns | None = None,
    rules: LabelRules | None = None,
) -> Listing:
    """Every labelled image, in an order that depends on the names alone."""
    named, rules = _named_tables(labels), rules or LabelRules()
    if dataset is None:
        beside = [table.parent for table in named]
        if len(set(beside)) > 1:
            beside = [Path(os.path.commonpath([folder.absolute() for folder in beside]))]
        root = root or (beside[0] if beside else digits_folder())
        listing = _list_files(root, named, columns or {}, rules)
    elif not named:
        from onward.tasks.images.data.named import list_named

        listing = replace(list_named(dataset, root), origin=dataset)
    else:
        raise UserError("data.dataset and data.labels are both set.", "Set one of them to null.")
    listing.images.sort(key=lambda image: composed(image.name))
    if not (rules.labels_from == "literal" and rules.problem == "multiclass"):
        listing = settle(listing, rules)
    return corrected(listing, rules.corrections) if rules.corrections else listing


def listing_for(data: ImageDataSettings, resolved: Collection[str] = ()) -> Listing:
    """`resolved` names the settings that were left open."""
    rules = LabelRules(
        data.problem,
        data.labels_from,
        data.name_pattern,
        data.separator,
        "data.problem" in resolved,
        tuple(Path(table).expanduser() for table in data.correction_tables if table),
    )
    root = Path(data.root).expanduser() if data.root else None
    return list_images(root, data.labels, data.dataset, data.columns.to_dict(), rules)


def _named_tables(labels: Labels | None) -> NamedTables:
    if isinstance(labels, dict):
        return {Path(table).expanduser(): split for split, table in labels.items() if table}
    tables = labels if isinstance(labels, list) else [labels]
    return {Path(table).expanduser(): None for table in tables if table}


def _list_files(root: Path, named: NamedTables, columns: Columns, rules: LabelRules) -> Listing:
    if root.is_file() and root.suffix.lower() == ".parquet":
        root, files = root.parent, [root.name]
    else:
        _require_folder(root)
        files = list(track(walk_names(root), "Listing files"))
    if apart := {os.path.relpath(table.resolve(), root.resolve()) for table in rules.corrections}:
        files = [file for file in files if file not in apart]
    is_literal = rules.labels_from == "literal"  # nothing is looked for, and nothing left out
    if is_literal and len(named) == 1:
        return list_table(next(iter(named)), root, files, columns)
    if not named and (shards := _image_shards(root, files)):
        from onward.tasks.images.data.parquet import list_parquet, of_known_splits

        return list_parquet(root, shards if is_literal else of_known_splits(root, shards), columns)
    if is_literal and not named:
        return list_folders(root, files)
    return _list_images_in(root, files, named, columns, rules)


def _image_shards(root: Path, files: list[str]) -> list[str]:
    shards = [file for file in files if file.lower().endswith(".parquet")]
    # A Parquet file beside many images is only their metadata.
    if not shards or sum("/" in file for file in files) > 2 * len(shards) + 1:
        return []
    from onward.tasks.images.data.parquet import holds_images

    return shards if any(holds_images(root / shard) for shard in shards) else []


def _list_images_in(
    root: Path, files: list[str], named: NamedTables, columns: Columns, rules: LabelRules
) -> Listing:
    images = inventory.images_among(root, files)
    source = rules.labels_from or ("names" if rules.name_pattern else None)
    if named and source in ("names", "folders"):
        raise UserError(
            f"data.labels is set, and the labels are also to come from {source}.",
            "Set data.labels=null, or data.labels_from=null and data.name_pattern=null.",
        )
    masks = set() if source == "folders" else find_masks(root, images)
    photos = [file for file in images if file not in masks]
    try:
        if source == "names":
            listing = list_file_names(root, photos, rules.name_pattern)
        elif source == "folders":
            listing = list_folders(root, files)
        else:
            listing = Layout(root, files, masks, columns, rules).listing(named, photos)
    except UserError as error:
        if named and photos:  # the message is about a table that the user chose
            raise
        advice = inventory.advice(root, [file for file in files if file not in masks], photos)
        raise UserError(error.cause, error.fix + advice) from error
    inventory.report_unused(root, images, masks, listing)
    if len({image.label for image in listing.images}) < 2:
        listing.advice = inventory.advice(root, [f for f in files if f not in masks], photos)
    return listing


def _require_folder(root: Path) -> None:
    if root.is_dir():
        return
    if root.exists():
        raise UserError(
            f"data.root={root} is a file, not a folder.",
            "Give the folder of images. Unpack an archive first; a table goes in data.labels.",
        )
    beside = sorted(path for path in root.parent.glob("[!.]*") if path.is_dir())
    raise UserError(
        f"data.root={root} does not exist.",
        f"Check the path. {suggest(root.name, (path.name for path in beside)) if beside else ''}",
    )


def digits_folder() -> Path:
    folder = cache_home() / "built-in" / "digits"
    if folder.is_dir():
        return folder
    with writing(folder, "Set ONWARD_CACHE to a folder that you can write to."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                clear_temporaries(folder.parent)
                with replacing(folder) as temporary:
                    _write_digits(temporary)
    return folder


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    create_entry(folder)
    digits = load_digits()
    images = np.rint(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    for number, (pixels, digit) in enumerate(zip(images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(digit) / f"{number:04d}.png")


def find_masks(root: Path, images: list[str]) -> set[str]:
    """Those that are called masks, share a photo's name, and have few colours where it has many.

    All three are needed: photos of people with and without a mask meet the first two.
    """
    called = {file for file in images if IN_PATH.search(file)}
    photos = {_stem(file): file for file in images if called and file not in called}
    twins = {
        file: photos[stem]
        for file in sorted(called)
        if (stem := ENDING.sub("", _stem(file))) in photos
    }
    sample = list(twins.items())[:: max(1, len(twins) // SAMPLED)]
    votes = sum(_is_flat(root / mask) and not _is_flat(root / photo) for mask, photo in sample)
    return set(twins) if 2 * votes > len(sample) else set()


def _stem(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0]


def _is_flat(path: Path) -> bool:
    """Whether a few colours cover nearly all of it."""
    with suppress(UnreadableImage), opened(path) as image:
        small = image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
        counts = sorted((count for count, _ in small.getcolors(64 * 64) or []), reverse=True)
        return sum(counts[:8]) > 0.9 * 64 * 64
    return False
