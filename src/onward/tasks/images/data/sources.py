"""Choosing the lister for what the user pointed at."""

import os
from collections.abc import Collection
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
from onward.tasks.images.config import PictureSettings
from onward.tasks.images.data import inventory
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.corrections import corrected
from onward.tasks.images.data.file_names import list_file_names
from onward.tasks.images.data.folders import list_folders
from onward.tasks.images.data.label_values import settle
from onward.tasks.images.data.labels import list_table
from onward.tasks.images.data.layout import Layout, NamedTables
from onward.tasks.images.data.listing import LabelRules, Listing, composed
from onward.tasks.images.data.masks import find_masks

BRIGHTEST = 16
Labels = str | Path | list[str] | dict[Any, Any]
"""A table, several, or one for each split."""


def list_pictures(
    root: Path | None,
    labels: Labels | None = None,
    dataset: str | None = None,
    columns: Columns | None = None,
    rules: LabelRules | None = None,
) -> Listing:
    """Every labelled picture, in an order that depends on the names alone."""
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
    listing.pictures.sort(key=lambda picture: composed(picture.name))
    if not (rules.labels_from == "literal" and rules.problem == "multiclass"):
        listing = settle(listing, rules)
    return corrected(listing, rules.corrections) if rules.corrections else listing


def listing_for(data: PictureSettings, resolved: Collection[str] = ()) -> Listing:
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
    return list_pictures(root, data.labels, data.dataset, data.columns.to_dict(), rules)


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
    if not named and (shards := _picture_shards(root, files)):
        from onward.tasks.images.data.parquet import list_parquet, of_known_splits

        return list_parquet(root, shards if is_literal else of_known_splits(root, shards), columns)
    if is_literal and not named:
        return list_folders(root, files)
    return _list_pictures_in(root, files, named, columns, rules)


def _picture_shards(root: Path, files: list[str]) -> list[str]:
    shards = [file for file in files if file.lower().endswith(".parquet")]
    # A Parquet file beside many pictures is only their metadata.
    if not shards or sum("/" in file for file in files) > 2 * len(shards) + 1:
        return []
    from onward.tasks.images.data.parquet import holds_pictures

    return shards if any(holds_pictures(root / shard) for shard in shards) else []


def _list_pictures_in(
    root: Path, files: list[str], named: NamedTables, columns: Columns, rules: LabelRules
) -> Listing:
    pictures = inventory.pictures_among(root, files)
    source = rules.labels_from or ("names" if rules.name_pattern else None)
    if named and source in ("names", "folders"):
        raise UserError(
            f"data.labels is set, and the labels are also to come from {source}.",
            "Set data.labels=null, or data.labels_from=null and data.name_pattern=null.",
        )
    masks = set() if source == "folders" else find_masks(root, pictures)
    photos = [file for file in pictures if file not in masks]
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
    inventory.report_unused(root, pictures, masks, listing)
    if len({picture.label for picture in listing.pictures}) < 2:
        listing.advice = inventory.advice(root, [f for f in files if f not in masks], photos)
    return listing


def _require_folder(root: Path) -> None:
    if root.is_dir():
        return
    if root.exists():
        raise UserError(
            f"data.root={root} is a file, not a folder.",
            "Give the folder of pictures. Unpack an archive first; a table goes in data.labels.",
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
    pictures = np.rint(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    for number, (pixels, digit) in enumerate(zip(pictures, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(digit) / f"{number:04d}.png")
