"""Images labelled by the folders they are in, with or without split folders."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.engine.walk import JUNK
from onward.tasks.images.data.decode import is_image
from onward.tasks.images.data.groups import PARTS, TAGGED
from onward.tasks.images.data.listing import (
    SPLIT_WORDS,
    ImageRecord,
    Listing,
    Question,
    composed,
    split_named,
)
from onward.tasks.images.data.storage.volume import AnyPath

log = logging.getLogger(__name__)
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic")
CLASS_WORD = re.compile(r"^.{0,2}$|class|label|cat|type|kind|grade|level|stage|score|digit|species")
LAYOUT = "Use one folder a class (photos/cat, photos/dog), or name a table with data.labels=FILE."
BY_FOLDERS, BY_SUBFOLDERS = {"data.labels_from": "folders"}, {"data.labels_from": "subfolders"}


@dataclass
class Folder:
    root: AnyPath
    prefix: str
    """Its path from `root`, with a slash at the end."""
    files: list[str]
    """Every file below it, by its path from `root`."""

    @property
    def path(self) -> AnyPath:
        return self.root / self.prefix

    @cached_property
    def subfolders(self) -> dict[str, "Folder"]:
        """Those that hold an image."""
        inside = defaultdict(list)
        for file in self.files:
            name, slash, _ = file[len(self.prefix) :].partition("/")
            if slash:
                inside[name].append(file)
        folders = {n: Folder(self.root, f"{self.prefix}{n}/", files) for n, files in inside.items()}
        return {name: f for name, f in folders.items() if any(map(f.is_meant_as_image, f.files))}

    def is_meant_as_image(self, file: str) -> bool:
        """A damaged image counts too, so that it is reported and not passed over."""
        return file.lower().endswith(SUFFIXES) or is_image(self.root / file)

    def unwrapped(self) -> "Folder":
        """Inside the lone folder that an archive leaves."""
        inside = list(self.subfolders.values())
        return inside[0].unwrapped() if len(inside) == 1 and inside[0].subfolders else self


@dataclass
class ClassFolders:
    top: Folder
    images: dict[str, ImageRecord] = field(default_factory=dict)
    classes: set[str] = field(default_factory=set)
    """Empty if the folders cannot be classes."""
    doubt: UserError | None = None
    """Why the folders alone do not label the data."""
    empty: list[str] = field(default_factory=list)
    """Folders beside the classes that hold no image."""

    def report(self, listing: Listing, images: list[str]) -> None:
        """Where they give all the labels: what lies beside them."""
        above = {folder for file in self.images for folder in _folders_of(file)}
        for file in images:
            if file not in self.images and file.rpartition("/")[0] in above:
                listing.skipped[str(self.top.root / file)] = "not in a class folder"
        left_out = {folder for file in listing.left_out for folder in _folders_of(file)}
        if empty := [folder for folder in self.empty if folder not in left_out]:
            log.warning("Not classes, as they hold no image: %s.", some(empty, 20))


def class_folders(root: AnyPath, files: list[str], source: str | None = None) -> ClassFolders:
    """`files` are relative to `root`. `source` is data.labels_from."""
    found = ClassFolders(Folder(root, "", files).unwrapped())
    try:
        splits = _split_folders(found.top)
    except UserError as error:
        return ClassFolders(found.top, doubt=error)
    for split, folder in splits.items():
        names = set(map(composed, folder.subfolders))
        is_unlabelled = len(names) <= 1 and not names & found.classes  # as test/unknown is
        if not (split == "test" and "train" in splits and is_unlabelled):
            _add_classes(found, folder, split, source)
    return found


def _split_folders(top: Folder) -> dict[str | None, Folder]:
    """By split, with train first; or `top` itself if it holds classes. One may be called train."""
    inside = top.subfolders
    named = {name: split for name in inside if (split := split_named(name))}
    others = sorted(inside.keys() - named.keys())
    nested = any(split == "train" and inside[name].subfolders for name, split in named.items())
    outright = sum(name.casefold() in SPLIT_WORDS[split] for name, split in named.items())
    if not named or (others and not nested and outright < 2):
        return {None: top}
    if len(others) >= len(named):
        raise Question(
            f"{top.path / min(named)} looks like a split, but {others[0]} beside it does not.",
            "Name the split folders train, val and test, or set data.root to the classes.",
            [{"data.root": str(top.path / name)} for name in (*named, *others)],
        )
    splits: dict[str | None, Folder] = {}
    for name, split in sorted(named.items(), key=lambda pair: pair[1] != "train"):
        if split in splits:
            raise UserError(
                f"{splits[split].path} and {inside[name].path} could both be the {split} split.",
                "Merge them, or move one away.",
            )
        # An archive of one split unpacks to train/train.
        twice = inside[name].subfolders
        splits[split] = twice[name] if list(twice) == [name] else inside[name]
    return splits


def _add_classes(
    found: ClassFolders, folder: Folder, split: str | None, source: str | None
) -> None:
    outer = folder.subfolders
    inner = [one.unwrapped().subfolders for one in outer.values()]
    is_grid = len(inner) > 1 and len(inner[0]) > 1 and len(set(map(frozenset, inner))) == 1
    has_splits = is_grid and not split and all(map(split_named, inner[0]))  # as cat/train is
    are_parts = not source and len(outer) > 1 and all(map(_is_numbered, outer))
    classes = list(outer.items())
    if source == "subfolders" or are_parts:
        classes = [pair for one in inner for pair in one.items()]
    names, shown = {composed(name) for name, _ in classes}, f"{folder.path} ({some(outer, 3)})"
    doubt: UserError | None = None
    if are_parts and not (all(inner) and len(names) > 1 and not all(map(_is_numbered, names))):
        cause = f"The folders in {shown} look like numbered parts, not classes."
        doubt, classes, names = Question(cause, LAYOUT, [BY_FOLDERS]), [], set()
    elif not classes:
        has_images = any(map(folder.is_meant_as_image, folder.files))
        problem = "has no class folders" if has_images else "holds no images"
        doubt = UserError(f"{folder.path} {problem}.", LAYOUT)
    elif (
        is_grid
        and not (source or are_parts or has_splits)
        and _are_ids(inner[0]) <= _are_ids(outer)
    ):
        doubt = Question(
            f"The classes could be the folders in {shown}, or those in each ({some(inner[0], 3)}).",
            "Say which with data.labels_from, or set data.root to one of the folders.",
            [BY_FOLDERS, BY_SUBFOLDERS, {"data.root": str(folder.path / min(outer))}],
        )
    elif not (source or are_parts) and _are_counted(outer):
        cause = f"The folders in {shown} could be classes, or numbered parts."
        doubt = Question(cause, LAYOUT, [BY_FOLDERS])
    for name, inside in classes:
        for side, part in inside.unwrapped().subfolders.items() if has_splits else [("", inside)]:
            label, own = composed(name), split or split_named(side)
            found.images |= {file: ImageRecord(file, label, own) for file in part.files}
    found.doubt = found.doubt or doubt
    found.classes |= names if len(names) > 1 else set()
    entries = folder.path.glob("[!.]*") if isinstance(folder.path, Path) else ()
    beside = {path.name for path in entries if path.is_dir()} - outer.keys()
    found.empty += [folder.prefix + name for name in sorted(beside) if name.casefold() not in JUNK]


def _folders_of(file: str) -> list[str]:
    parts = file.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _is_numbered(name: str) -> bool:
    return bool(PARTS.search(name) or TAGGED.fullmatch(name))


def _are_counted(folders: dict[str, Folder]) -> bool:
    """Several share one word and a number, and that word is none for a class: kos01, kos02..."""
    words = {re.sub(r"[\W_]*\d+$", "", name).casefold() for name in folders}
    return len(folders) > 3 and len(words) == 1 and not CLASS_WORD.search(words.pop())


def _are_ids(folders: dict[str, Folder]) -> bool:
    return all(re.search(r"\d", name) for name in folders)
