"""Archives and remote files as one tree of files, which is read in place."""

import errno
import io
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from onward.tasks.images.data.listing import decoded_name
from onward.tasks.images.data.storage.archives import unzipped
from onward.tasks.images.data.storage.contents import contents_of
from onward.tasks.images.data.storage.location import BLOCK, Location, absolute
from onward.tasks.images.data.storage.prefetching import ahead
from onward.tasks.images.data.storage.ranges import LOOSE, ZIP, Columns, Piece, Ranges

IMAGES_AHEAD = 1024
SHARE_AHEAD = 8
"""What is fetched ahead takes at most this part of the room for downloads."""


class Volume:
    def __init__(self, ranges: Ranges, members: Columns) -> None:
        """`members` is as `contents_of` gives it."""
        self.ranges, self.members, self.location = ranges, members, ranges.location

    @classmethod
    def at(cls, location: Location, names: list[str], limit: int) -> "Volume":
        """Of these files in it. `limit` bounds the cache, in bytes."""
        return cls(ranges := Ranges.of(location, names, limit), contents_of(ranges))

    @property
    def root(self) -> "VolumePath":
        return VolumePath(self, "")

    @cached_property
    def url(self) -> str:
        """Without its secrets."""
        return self.location.describe(self.location.pattern * self.location.is_one_archive)

    def names(self) -> list[str]:
        return list(map(decoded_name, self.members["name"].tolist()))

    def find(self, name: str) -> int | None:
        """Its row in `members`."""
        names, key = self.members["name"], name.encode(errors="surrogateescape")
        row = int(names.searchsorted(key)) if len(key) <= names.itemsize else len(names)
        return row if row < len(names) and names[row] == key else None

    def rows(self, names: np.ndarray) -> np.ndarray:
        """Of encoded names that are all here."""
        return self.members["name"].searchsorted(names.astype(self.members["name"].dtype))

    def archives_of(self, rows: list[int]) -> list[str]:
        files = self.members["file"][rows].tolist()
        names = {file: self.ranges.name(file) for file in set(files)}
        return [names[file] for file in files]

    def read(self, name: str) -> bytes:
        file, offset, length = self._span(row := self._row(name))
        stored = self.ranges.read(file, offset, length)
        if self.ranges.kind(file) != ZIP:
            return stored
        return unzipped(stored, self.members["size"].item(row), self.members["check"].item(row))

    def open(self, name: str) -> BinaryIO:
        file = self.members["file"].item(self._row(name))
        is_loose = self.ranges.kind(file) == LOOSE
        return self.ranges.open(file) if is_loose else io.BytesIO(self.read(name))

    def size(self, name: str) -> int:
        file = self.members["file"].item(row := self._row(name))
        is_loose = self.ranges.kind(file) == LOOSE
        return self.ranges.size(file) if is_loose else self.members["size"].item(row)

    def identity(self, name: str) -> str:
        """Different whenever the member's content may be."""
        file, offset, _ = self._span(self._row(name))
        return f"{self.ranges.identity(file).decode()} {offset}"

    def digests(self, names: np.ndarray) -> np.ndarray:
        """Those that scanning a tar has found. The others are 0."""
        rows = self.rows(names)
        kinds = self.ranges.files["kind"][self.members["file"][rows]]
        return np.where(kinds == ZIP, 0, self.members["check"][rows])

    def blocks(self, names: np.ndarray) -> np.ndarray:
        """For each member, a number that stands for the block in which it begins."""
        rows = self.rows(names)
        files, offsets = (self.members[key][rows].astype(np.int64) for key in ("file", "offset"))
        return files << 32 | offsets // BLOCK

    def prefetched(self, names: Iterable[str | None], by_block: bool) -> Iterator[str | None]:
        """`by_block` fetches each one's whole block, once. Else only its own bytes are fetched."""
        fetched = set[Piece]() if by_block else None

        def request(name: str | None) -> str | None:
            if name:
                self.ranges.prefetch(*self._span(self._row(name)), fetched)
            return name

        usual = int(self.members["length"][:IMAGES_AHEAD].mean()) + 1
        count = min(IMAGES_AHEAD, self.ranges.room // (SHARE_AHEAD * usual))
        return ahead(map(request, names), count) if count else iter(names)

    def _row(self, name: str) -> int:
        if (row := self.find(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return row

    def _span(self, row: int) -> tuple[int, int, int]:
        """The file, the offset and the length."""
        members = self.members
        return members["file"].item(row), members["offset"].item(row), members["length"].item(row)


@dataclass(frozen=True, eq=False)
class VolumePath:
    """As much of a Path as listing images and reading tables needs."""

    volume: Volume
    inner: str

    def __str__(self) -> str:
        return f"{self.volume.url}/{self.inner}" if self.inner else self.volume.url

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "VolumePath":
        return VolumePath(self.volume, f"{self.inner}/{name}".strip("/"))

    @property
    def parent(self) -> "VolumePath":
        return VolumePath(self.volume, self.inner.rpartition("/")[0])

    @property
    def prefix(self) -> str:
        return self.inner and f"{self.inner}/"

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def is_file(self) -> bool:
        return self.volume.find(self.inner) is not None

    def stat(self) -> os.stat_result:
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self.volume.size(self.inner), 0, 0, 0))

    def open(self, mode: str) -> BinaryIO:
        return self.volume.open(self.inner)

    def read_bytes(self) -> bytes:
        return self.volume.read(self.inner)


AnyPath = Path | VolumePath


def name_in(root: AnyPath | str, path: AnyPath) -> str | None:
    """The path from `root`, if it lies below it."""
    top, own = absolute(root).rstrip("/") + "/", absolute(path)
    return own.removeprefix(top) if own.startswith(top) else None
