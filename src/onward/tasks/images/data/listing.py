"""What every kind of data is turned into: a list of labelled images and a store to fetch from."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.tasks.images.config import Problem
from onward.tasks.images.data.decode import Source

JOINER = ";"
UNLABELLED_TEST = "they are test images with no label, so they are not scored"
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
    """Of its content. Known once it has been read."""
    original: int = 0
    """If it has near duplicates, the lowest digest among them all."""
    twins: tuple[int, ...] = ()
    """The digests of those near duplicates that are this very image, resized or saved again."""
    is_unscored: bool = False
    """It lies in val or test, but the model is trained on it, so no score counts it."""

    def in_split(self, split: str | None) -> "ImageRecord":
        """`_replace` takes four times as long, which tells on a million images."""
        return tuple.__new__(ImageRecord, (*self[:2], split, *self[3:]))


class Question(UserError):
    """The data can be read in several ways. Each answer is the settings that choose one."""

    def __init__(self, cause: str, fix: str, answers: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(cause, fix)
        self.answers = list(answers)


class ImageStore(ABC):
    root: Any
    """What the images' names count from."""
    has_blocks = False
    """Whether its images are best read a block at a time."""

    @abstractmethod
    def fetch(self, name: str) -> Source:
        """Something that `decode` takes."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """Cheap to get, and different whenever the content may be."""

    def describe(self, name: str) -> str:
        """How to name the image to the user."""
        return str(self.root / name)

    @property
    def is_remote(self) -> bool:
        return "://" in str(self.root)

    def reserve(self) -> int:
        """Claim its room in the cache for what it downloads or unpacks. Returns the bytes."""
        return 0

    def known_digests(self, names: Sequence[str]) -> np.ndarray:
        """0 for each that only reading it can tell."""
        return np.zeros(len(names), np.uint64)

    def prefetched(self, names: Iterable[str | None], by_block: bool) -> Iterator[str | None]:
        """The same names, while a remote store fetches those that follow. None needs nothing.

        `by_block` says that the other images in their blocks will soon be wanted too.
        """
        return iter(names)

    def blocks(self, names: np.ndarray) -> np.ndarray:
        """For each of these encoded names, a number that the images of one block share."""
        return np.arange(len(names))


@dataclass
class Listing:
    store: ImageStore
    images: list[ImageRecord]
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each thing that the user may have meant as an image is left out, by its description."""
    problem: Problem = "multiclass"
    origin: str = "class folders"
    """Where the labels came from, as it reads after "labels from"."""
    tables: list[Any] = field(default_factory=list)
    """Those that the labels came from."""
    label_header: str = ""
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    """The source's other columns: by header, and then by the image's name."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of these images is not used, though nothing is wrong with it."""
    grouped_by: str = ""
    prefix: str = ""
    """What the names lack of their paths from data.root."""
    unmapped: UserError | None = None
    """data.label_map names a label that is not here. That is an error only in a new run."""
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
    label_map: dict[str, str | None] = field(default_factory=dict)
    groups: bool | str = True
    group_pattern: str | None = None

    @property
    def asked(self) -> str:
        return "auto" if self.was_detected else self.problem


@dataclass(frozen=True)
class Files(ImageStore):
    """The store of images that are files under `root`."""

    root: Path

    def fetch(self, name: str) -> Source:
        return f"{self.root}/{name}"

    def stamp(self, name: str) -> str:
        return file_stamp(f"{self.root}/{name}")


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


def words_in(text: str) -> list[str]:
    """Of a header or a file's name, in lower case: `trainLabels` has two."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def split_in(text: str) -> str | None:
    return split_named(" ".join(words_in(text)))


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", text)


def encoded_names(names: Sequence[str]) -> np.ndarray:
    """In UTF-8, which sorts as the text does."""
    return np.array([name.encode(errors="surrogateescape") for name in names], "S")


def decoded_name(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def listed(lines: list[str], most: int = 10) -> str:
    """Indented lines to end a message with."""
    return "\n  " + some(lines, most, "\n  ", "\n  ... and") if lines else ""
