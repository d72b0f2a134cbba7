"""Decode once: every image at working size, found again by its content."""

import hashlib
import logging
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from onward.engine.cache import Entry, warn_of_damage
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import cache_home, read_at, replacing
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.reader import Read, Reader
from onward.tasks.images.data.records import Records
from onward.tasks.images.data.storage.pieces import key_digest
from onward.tasks.images.preprocessing import PADDING, Preprocessing

log = logging.getLogger(__name__)
MOST_EARLIER = 8
VERSION = 4
"""Raise this when decoding or the files change, so that old entries are not used."""
RECIPE_DIGITS = 12
FEW = 20  # damaged images, which never stop a run
NOT_KEPT = -1
INDEX = np.dtype(
    [("digest", "u8"), ("offset", "i8"), ("height", "i4"), ("width", "i4"), ("crc", "u4")]
)


class PixelFile:
    """An entry's two files. Any process appends an image's pixels, and then fills in its row.

    A row's CRC-32 is checked with each read, so no lock is needed, and a kill loses one image.
    """

    def __init__(self, folder: Path, digests: np.ndarray | None = None) -> None:
        """With `digests`, which are sorted, it can be written to."""
        self.path = folder / "pixels.u8"
        self.index = np.asarray(np.load(folder / "index.npy", "r" if digests is None else "r+"))
        if self.index.dtype != INDEX or not (
            digests is None or np.array_equal(self.index["digest"], digests)
        ):
            raise ValueError("it is not this entry's index")
        self.digests = self.index["digest"].copy() if digests is None else digests
        self.is_damaged = False
        self._file, self._appenders = self._open(os.O_RDONLY), dict[tuple[int, int], int]()

    @classmethod
    def created(cls, folder: Path, digests: np.ndarray) -> "PixelFile":
        index = np.zeros(len(digests), INDEX)
        index["digest"] = digests
        (folder / "pixels.u8").unlink(missing_ok=True)  # a process that has it open reads on
        (folder / "pixels.u8").touch()
        with replacing(folder / "index.npy") as temporary, temporary.open("wb") as file:
            np.save(file, index)
        return cls(folder, digests)

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size

    def has(self, digest: int) -> bool:
        row = self._row(digest)
        return row is not None and self.index["height"][row] > 0 <= self.index["offset"][row]

    def get(self, digest: int) -> np.ndarray | None:
        if (row := self._row(digest)) is None:
            return None
        _, offset, height, width, crc = self.index.item(row)
        if not height or offset == NOT_KEPT:
            return None
        length = height * width * 3
        is_inside = 0 <= offset < offset + length <= self.size
        content = read_at(self._file, offset, length) if is_inside else b""
        if len(content) == length > 0 and _crc(content, digest, height) == crc:
            return np.frombuffer(content, np.uint8).reshape(height, width, 3)
        self.is_damaged = True
        return None

    def put(self, digest: int, pixels: np.ndarray, has_room: bool) -> None:
        if (row := self._row(digest)) is None:
            return
        offset, content, (height, width, _) = NOT_KEPT, pixels.tobytes(), pixels.shape
        with suppress(OSError):
            if has_room and os.write(file := self._appender(), content) == len(content):
                offset = os.lseek(file, 0, os.SEEK_CUR) - len(content)
        self.index[row] = digest, offset, 0, width, _crc(content, digest, height)
        self.index["height"][row] = height  # last, as another process may be reading the row

    def cut(self, size: int) -> None:
        """Give up the images that lie past `size` bytes."""
        index = self.index
        is_past = index["offset"] + 3 * index["height"].astype(np.int64) * index["width"] > size
        index["offset"][is_past] = NOT_KEPT
        os.truncate(self.path, size)

    def _appender(self) -> int:
        """Each writer needs a position of its own, which tells where its bytes have landed."""
        if (writer := (os.getpid(), threading.get_ident())) not in self._appenders:
            file = self._open(os.O_WRONLY | os.O_APPEND)
            # If the entry was made anew meanwhile, that file is not ours, and writing fails.
            self._appenders[writer] = file if os.path.sameopenfile(file, self._file) else -1
        return self._appenders[writer]

    def _open(self, flags: int) -> int:
        file = os.open(self.path, flags | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, file)
        return file

    def _row(self, digest: int) -> int | None:
        row = int(self.digests.searchsorted(np.uint64(digest)))
        return row if row < len(self.digests) and self.digests.item(row) == digest else None


def _crc(content: bytes, digest: int, height: int) -> int:
    return zlib.crc32(content, (digest ^ height) & 0xFFFFFFFF)


class ImageCache:
    """The pixels of a set of images. Those that are not in it yet are decoded when asked for."""

    def __init__(self, reader: Reader, digests: Iterable[int] | np.ndarray, limit: int) -> None:
        """`digests` are those of the whole set, and `limit` bounds the cache, in bytes."""
        self.reader, self.limit = reader, limit
        self.digests = _sorted_set(digests)
        fit = reader.preprocessing
        recipe = (VERSION, PIL.__version__, fit.resize, fit.interpolation, *fit.options().items())
        name = key_digest(recipe)[:RECIPE_DIGITS]
        name += hashlib.sha256(self.digests.data).hexdigest()[:32]
        self.entry = Entry(cache_home() / "pictures" / name, limit)
        self.max_damaged: float | None = None
        """The share that may turn out to be unreadable, in a set that was not decoded first."""
        self._damaged, self._asked, self._has_warned = set[str](), 0, False
        reader.store.reserve()  # first, as pixels would take all the room that is left
        self._file = self._opened() if limit else None

    def at(self, preprocessing: Preprocessing) -> "ImageCache":
        """Of the same images."""
        return ImageCache(
            replace(self.reader, preprocessing=preprocessing), self.digests, self.limit
        )

    def __getitem__(self, image: ImageRecord) -> np.ndarray:
        """HWC uint8 pixels, not to be written to."""
        self._asked += 1
        if self._file and (pixels := self._file.get(image.digest)) is not None:
            return pixels
        if self._file and self._file.is_damaged and not self._has_warned:
            self._has_warned = True
            warn_of_damage(self._file.path)
        self._keep(image, read := self._read(image))
        return self._stand_in(image, read) if read.pixels is None else read.pixels

    def fill(
        self,
        images: Sequence[ImageRecord],
        use: Callable[[ImageRecord, np.ndarray], Any] | None = None,
    ) -> dict[str, str]:
        """Decode those that never were. Returns why each that cannot be read cannot, by name."""
        records, problems = Records.of(images), {}
        with self.entry.lock() if self._file else nullcontext():  # a second process finds them done
            wanted = records[self._rows(records, "height") == 0]
            are_most = 2 * len(wanted) > len(self.digests)
            names = self.reader.store.prefetched((image.name for image in wanted), are_most)
            fetched = (image for image, _ in zip(wanted, names, strict=True))
            reads = track(self.reader.map(self._read, fetched), "Reading images", len(wanted))
            for image, read in zip(wanted, reads, strict=True):
                self._keep(image, read)
                if read.pixels is None:
                    problems[image.name] = read.problem
                elif use:
                    use(image, read.pixels)
        if self._file and (count := np.count_nonzero(self._rows(records, "offset") == NOT_KEPT)):
            room = "the cache (data.cache_gb, or the free disk space)"
            log.info("%d images do not fit in %s and are decoded each time.", count, room)
        if len(records) >= len(self.digests):
            self._earlier = []  # so that the disk gets back those that were evicted
        return problems

    def warm(self, images: Sequence[ImageRecord]) -> None:
        """`fill`, for images that are about to be asked for."""
        if self._file:
            self.fill(images)

    def read_ahead(self, images: Iterable[ImageRecord], by_block: bool) -> Iterator[Any]:
        """Take a step before each of the images is asked for."""
        file = self._file
        if not self.reader.store.is_remote:
            return iter(())
        names = (None if file and file.has(image.digest) else image.name for image in images)
        return self.reader.store.prefetched(names, by_block)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker opens the files itself."""
        return vars(self) | {"_file": None, "_earlier": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with suppress(OSError, ValueError, EOFError):  # cleared: decoding gives the same pixels
            self._file = PixelFile(self.entry.folder, self.digests) if self.limit else None

    @cached_property
    def _earlier(self) -> list[PixelFile]:
        """The entries last used with the same recipe, if they have any of these images."""
        used, found, own = {}, [], self.entry.folder
        for folder in own.parent.glob(f"{own.name[:RECIPE_DIGITS]}*/") if self.limit else ():
            with suppress(OSError):  # another process may be making room
                used[folder] = folder.stat().st_mtime_ns
        for folder in sorted(used.keys() - {own}, key=used.__getitem__)[-MOST_EARLIER:]:
            with suppress(OSError, ValueError, EOFError):
                file = PixelFile(folder)
                if np.isin(file.digests, self.digests, assume_unique=True).any():
                    found.append(file)
        return found[::-1]

    def _opened(self) -> PixelFile | None:
        folder, expected = self.entry.folder, self.reader.expected_bytes(len(self.digests))
        if not folder.is_dir():
            self._earlier  # noqa: B018  (opened now, as making room may delete them)
        self.entry.claim(expected)
        try:
            with self.entry.lock() if self.entry.claimed else nullcontext():
                try:
                    if not self.entry.claim((file := PixelFile(folder, self.digests)).size):
                        file.cut(self.entry.claimed)
                    return file
                except (ValueError, EOFError):
                    warn_of_damage(folder / "index.npy")
                except FileNotFoundError:
                    pass
                return PixelFile.created(folder, self.digests) if self.entry.claimed else None
        except OSError as error:
            self.entry.warn_unusable(error)
            return None

    def _rows(self, records: Records, field: str) -> np.ndarray:
        if not self._file:
            return np.zeros(len(records))
        return self._file.index[field][self.digests.searchsorted(records.column("digest"))]

    def _read(self, image: ImageRecord) -> Read:
        for file in self._earlier:
            if (pixels := file.get(image.digest)) is not None:
                return Read(image.digest, pixels)
        return self.reader.read(image.name)

    def _keep(self, image: ImageRecord, read: Read) -> None:
        if read.digest and read.digest != image.digest:
            raise self._changed(image)
        if self._file and read.pixels is not None:
            has_room = self.entry.grow(self._file.size + read.pixels.nbytes)
            self._file.put(image.digest, read.pixels, has_room)

    def _changed(self, image: ImageRecord) -> UserError:
        return UserError(
            f"{self.reader.store.describe(image.name)} changed during the run.",
            "Put it back and resume, or resume with allow_data_change=true.",
        )

    def _stand_in(self, image: ImageRecord, read: Read) -> np.ndarray:
        """Only for a few, and for none that is scored. More would mean a fault of this machine."""
        if not read.digest:
            raise self._changed(image)
        place = self.reader.store.describe(image.name)
        is_scored = image.split != "train" and not image.is_unscored
        are_many = len(self._damaged) > FEW + (self.max_damaged or 0) * self._asked
        if self.max_damaged is None or is_scored or are_many:
            raise UserError(
                f"{place} cannot be decoded: {read.problem}.",
                "Install what this machine lacks to read it. Or remove the damaged images, and "
                "resume with allow_data_change=true.",
            )
        if image.name not in self._damaged:
            self._damaged.add(image.name)
            log.warning("%s: %s. Training sees a grey image in its place.", place, read.problem)
        return np.full((*self.reader.preprocessing.shape, 3), PADDING, np.uint8)


def _sorted_set(digests: Iterable[int] | np.ndarray) -> np.ndarray:
    """An array is taken to be one already."""
    if isinstance(digests, np.ndarray):
        return digests
    return np.array(sorted(set(digests)), np.uint64)
