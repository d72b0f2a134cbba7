"""Choosing the lister for what the user pointed at."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from onward.engine.cache import create_entry
from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.engine.files import cache_home, clear_temporaries, replacing, writing
from onward.engine.walk import walk_names
from onward.tasks.images.data.folders import list_folders
from onward.tasks.images.data.labels import list_table
from onward.tasks.images.data.listing import Listing, composed
from onward.tasks.images.data.tables import Columns

BRIGHTEST = 16


def list_pictures(
    root: Path | None,
    labels: Path | None = None,
    dataset: str | None = None,
    columns: Columns | None = None,
) -> Listing:
    """Every labelled picture, in an order that depends on the names alone."""
    if dataset is None:
        root = root or (labels.parent if labels else digits_folder())
        listing = _list_files(root, labels, columns or {})
    elif labels is None:
        from onward.tasks.images.data.named import list_named

        listing = list_named(dataset, root)
    else:
        raise UserError("data.dataset and data.labels are both set.", "Set one of them to null.")
    listing.pictures.sort(key=lambda picture: composed(picture.name))
    return listing


def _list_files(root: Path, labels: Path | None, columns: Columns) -> Listing:
    if root.is_file() and root.suffix.lower() == ".parquet":
        root, files = root.parent, [root.name]
    else:
        _require_folder(root)
        files = list(track(walk_names(root), "Listing files"))
    if labels is not None:
        return list_table(labels, root, files, columns)
    shards = [file for file in files if file.lower().endswith(".parquet")]
    # A Parquet file beside many pictures is only their metadata.
    in_class_folders = sum("/" in file for file in files) > 2 * len(shards) + 1
    if shards and not in_class_folders:
        from onward.tasks.images.data.parquet import list_parquet

        return list_parquet(root, shards, columns)
    return list_folders(root, files)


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
