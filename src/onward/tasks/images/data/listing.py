"""What every kind of data is turned into: a list of labelled images and a store to fetch from."""

import json
import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from onward.engine.text import FORMULA_STARTS, some
from onward.tasks.images.config import Problem
from onward.tasks.images.data.decode import Source

JOINER = ";"
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


class ImageRecord(NamedTuple):
    name: str
    """Its path inside the data, the same wherever the data is moved."""
    label: str
    """A class; or any number of labels, sorted and joined by `;`; or a number as `repr` has it."""
    split: str | None = None
    group: str | None = None
    digest: int = 0
    """Of its content. Known once it has been read, as is `slot`."""
    slot: int = -1
    """Its place in the cache."""
    original: int = 0
    """If it has near duplicates, the lowest digest among them all."""
    twins: tuple[int, ...] = ()
    """The digests of those near duplicates that are this very image, resized or saved again."""
    is_unscored: bool = False
    """It lies in val or test, but the model is trained on it, so no score counts it."""


class ImageStore(Protocol):
    def fetch(self, name: str) -> Source:
        """Something that `decode` takes."""

    def stamp(self, name: str) -> str:
        """Cheap to get, and different whenever the content may be."""

    def describe(self, name: str) -> str:
        """How to name the image to the user."""


@dataclass
class Listing:
    store: ImageStore
    images: list[ImageRecord]
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each thing that the user may have meant as an image is left out, by its description."""
    problem: Problem = "multiclass"
    origin: str = "class folders"
    """Where the labels came from, as it reads after "labels from"."""
    reported: set[str] = field(default_factory=set)
    """Files that `skipped` already speaks of, under another description."""
    advice: str = ""
    """What else was found in the folder, for a message that refuses these labels."""


@dataclass(frozen=True)
class LabelRules:
    """The `data` settings of the same names."""

    problem: str = "auto"
    labels_from: str | None = None
    name_pattern: str | None = None
    separator: str | None = None
    was_detected: bool = False
    """`problem` was not typed. A resume must then choose its tables as the first start did."""
    corrections: tuple[Path, ...] = ()
    """These tables may lie among the images, and are not their labels."""

    @property
    def asked(self) -> str:
        return "auto" if self.was_detected else self.problem


@dataclass(frozen=True)
class Files:
    """The store of images that are files under `root`."""

    root: Path

    def fetch(self, name: str) -> str:
        return f"{self.root}/{name}"

    def stamp(self, name: str) -> str:
        return file_stamp(self.fetch(name))

    def describe(self, name: str) -> str:
        return str(self.root / name)


def file_stamp(path: str | Path) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  (making a Path takes longer than the call)
    except OSError:
        return "missing"
    # Tools can restore the modification time, but not ctime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def split_named(text: str) -> str | None:
    """The split that a name such as `Valid`, `seg_test` or `train-00001` stands for."""
    words = set(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", text).casefold()))
    named = [split for split, spellings in SPLIT_WORDS.items() if words.intersection(spellings)]
    return named[0] if len(named) == 1 else None


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", text)


def listed(lines: list[str], most: int = 10) -> str:
    """Indented lines to end a message with."""
    return "\n  " + some(lines, most, "\n  ", "\n  ... and") if lines else ""


def as_cell(value: Any) -> str:
    """A typed value as text. A list becomes JSON, so that its items stay apart."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else tidy(str(value))


def tidy(cell: str) -> str:
    cell = cell.translate(INVISIBLE).strip()
    if cell.startswith('="') and cell.endswith('"'):  # how exports protect leading zeros
        return cell[2:-1]
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell
