"""Images labelled by the folders they are in, with or without split folders above those."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.engine.walk import JUNK
from onward.tasks.images.data.decode import is_image
from onward.tasks.images.data.listing import (
    SPLIT_WORDS,
    Files,
    ImageRecord,
    Listing,
    composed,
    split_named,
)

log = logging.getLogger(__name__)
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic")
STRAY = "not in a class folder"
LAYOUT = "Use one folder a class (photos/cat, photos/dog), or name a table with data.labels=FILE."


@dataclass
class Folder:
    path: Path
    files: list[str]
    """Every file below it, relative to it."""

    def subfolders(self) -> dict[str, "Folder"]:
        """Those that hold an image."""
        inside = defaultdict(list)
        for file in self.files:
            first, slash, rest = file.partition("/")
            if slash:
                inside[first].append(rest)
        folders = {name: Folder(self.path / name, files) for name, files in inside.items()}
        return {name: folder for name, folder in folders.items() if folder.holds_images()}

    def holds_images(self) -> bool:
        return any(_meant_as_image(self.path / file) for file in self.files)

    def loose_images(self) -> list[Path]:
        paths = (self.path / file for file in self.files if "/" not in file)
        return [path for path in paths if _meant_as_image(path)]


def list_folders(root: Path, files: list[str]) -> Listing:
    """List `files`, which are relative to `root`."""
    top, strays = _unwrapped(Folder(root, files))
    listing = Listing(Files(top.path), [], dict.fromkeys(map(str, strays), STRAY))
    splits = _split_folders(top)
    if not splits:
        _add_classes(listing, top, top, None)
    for split, folder in splits.items():
        if not (split == "test" and "train" in splits and _unlabelled(folder, splits["train"])):
            _add_classes(listing, top, folder, split)
    return listing


def in_class_folders(root: Path, files: list[str]) -> dict[str, ImageRecord]:
    """By their paths from `root`, the images of those splits that do have class folders."""
    top = _unwrapped(Folder(root, files))[0]
    try:
        splits: dict[Any, Folder] = _split_folders(top) or {None: top}
    except UserError:
        return {}
    images: dict[str, ImageRecord] = {}
    for split, folder in splits.items():
        if len(classes := folder.subfolders()) > 1:
            for name, inside in classes.items():
                prefix = inside.path.relative_to(root).as_posix()
                paths = (f"{prefix}/{file}" for file in inside.files)
                images |= {path: ImageRecord(path, composed(name), split) for path in paths}
    return images


def _meant_as_image(path: Path) -> bool:
    """A damaged image counts too, so that it is reported and not passed over."""
    return path.suffix.lower() in SUFFIXES or is_image(path)


def _unwrapped(folder: Folder) -> tuple[Folder, list[Path]]:
    """Step into the lone folder that an archive leaves. Also gives the images passed by."""
    strays = folder.loose_images()
    while len(inside := list(folder.subfolders().values())) == 1 and inside[0].subfolders():
        folder = inside[0]
        strays += folder.loose_images()
    return folder, strays


def _split_folders(top: Folder) -> dict[str, Folder]:
    """The split folders in `top`, or none if it holds classes. A class may be called train."""
    inside = top.subfolders()
    named = {name: split for name in inside if (split := split_named(name))}
    others = sorted(inside.keys() - named.keys())
    nested = any(split == "train" and inside[name].subfolders() for name, split in named.items())
    outright = sum(name.casefold() in SPLIT_WORDS[split] for name, split in named.items())
    if not named or (others and not nested and outright < 2):
        return {}
    if len(others) >= len(named):
        raise UserError(
            f"{top.path / min(named)} looks like a split, but {top.path / others[0]} "
            "beside it looks like a class.",
            "Name the split folders train, val and test, or set data.root to the folder of classes."
            " If it is a class, rename it or move its images out of their subfolders.",
        )
    splits: dict[str, Folder] = {}
    for name, split in named.items():
        if split in splits:
            raise UserError(
                f"{splits[split].path} and {inside[name].path} could both be the {split} split.",
                "Merge them, or move one away.",
            )
        # An archive of one split unpacks to train/train.
        twice = inside[name].subfolders()
        splits[split] = twice[name] if list(twice) == [name] else inside[name]
    return splits


def _unlabelled(test: Folder, train: Folder) -> bool:
    """Loose images, or one folder that is not a class, such as test/unknown."""
    names = list(map(composed, test.subfolders()))
    return len(names) <= 1 and not set(names).intersection(map(composed, train.subfolders()))


def _add_classes(listing: Listing, top: Folder, folder: Folder, split: str | None) -> None:
    classes = folder.subfolders()
    if not classes:
        problem = "has no class folders" if folder.holds_images() else "holds no images"
        raise UserError(f"{folder.path} {problem}.", LAYOUT)
    for name, inside in classes.items():
        prefix, label = inside.path.relative_to(top.path).as_posix(), composed(name)
        listing.images += [ImageRecord(f"{prefix}/{file}", label, split) for file in inside.files]
    for path in folder.loose_images():
        listing.skipped[str(path)] = STRAY
    beside = {path.name for path in folder.path.glob("[!.]*") if path.is_dir()} - classes.keys()
    if empty := sorted(name for name in beside if name.casefold() not in JUNK):
        log.warning("Not classes, as they hold no image, in %s: %s.", folder.path, some(empty, 20))
