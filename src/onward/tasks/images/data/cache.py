"""Decode once: every image at working size, end to end in one memory-mapped file."""

import hashlib
import json
import logging
import shutil
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import PIL
from PIL import Image

from onward.engine.cache import (
    SEAL_SIZE,
    create_entry,
    entry_lock,
    is_intact,
    is_sealed,
    make_room,
    mark_used,
    seal,
    size_of,
    warn_of_damage,
)
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import cache_home, replacing
from onward.tasks.images.data.decode import Source, UnreadableImage, open_file, opened, reading
from onward.tasks.images.data.listing import ImageStore, Listing
from onward.tasks.images.data.rasters import opened_raster
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.preprocessing import Preprocessing

MOST_EARLIER = 8
log = logging.getLogger(__name__)
SAMPLE = 64
CHUNK = 8
SIDE_WORTH_THREADS = 96
"""Smaller images spend their time in Python, where threads only get in each other's way."""
VERSION = 3
"""Raise this when decoding or the files change, so that old entries are not used."""
DISK_RESERVE = 2 * 10**9
"""Left free for checkpoints."""
STREAMED = -1
RECIPE_DIGITS = 12
FILES = ("pixels.u8", "index.npy", "problems.json")
INDEX = np.dtype([("digest", "u8"), ("offset", "i8"), ("height", "i4"), ("width", "i4")])


class EarlierEntry:
    """Its pixels by the digests of their files, so a moved or renamed image is found too."""

    def __init__(self, folder: Path) -> None:
        index = np.load(folder / "index.npy")
        self.index = np.sort(index[index["offset"] >= 0], order="digest")
        self.digests = self.index["digest"].copy()
        self.sealed = np.asarray(np.memmap(folder / "pixels.u8", mode="r"))

    @cached_property
    def is_intact(self) -> bool:
        """Asked only of an entry that has something to give."""
        return is_sealed(self.sealed.data)

    def get(self, digest: int) -> np.ndarray | None:
        at = np.searchsorted(self.digests, np.uint64(digest))
        if at == len(self.digests) or self.digests[at] != digest or not self.is_intact:
            return None
        _, offset, height, width = self.index[at].item()
        return self.sealed[offset : offset + height * width * 3].reshape(height, width, 3)


def earlier_entries(cache: Path, recipe: str) -> list[EarlierEntry]:
    """The entries with the same recipe that were used last."""
    used, found = {}, []
    for folder in cache.glob(f"{recipe}*/"):
        with suppress(OSError):  # another process may be making room
            used[folder] = folder.stat().st_mtime_ns
    for folder in sorted(used, key=used.__getitem__)[-MOST_EARLIER:]:
        with suppress(OSError, ValueError):
            if is_intact(folder / "index.npy"):
                found.append(EarlierEntry(folder))
    return found[::-1]


def pixels_among(entries: list[EarlierEntry], digest: int) -> np.ndarray | None:
    return next((pixels for entry in entries if (pixels := entry.get(digest)) is not None), None)


class Read(NamedTuple):
    digest: int
    pixels: np.ndarray | None
    problem: str = ""


class Header(NamedTuple):
    short_side: int
    long_side: int
    grey: bool
    aspect: float = 1
    """The width over the height."""
    is_uniform: bool = True
    """Whether the images of a set all have that shape."""


@dataclass(frozen=True)
class Reader:
    store: ImageStore
    preprocessing: Preprocessing
    typical: Header
    threads: int = 1
    known: Callable[[int], np.ndarray | None] | None = None
    """The pixels of a file with this digest, if they need not be decoded."""

    def read(self, name: str) -> Read:
        try:
            source = self.store.fetch(name)
            if self.known and not isinstance(source, Image.Image | np.ndarray):
                with reading(source):
                    digest = digest_of(source)
                pixels = self.known(digest)
                return Read(digest, self._pixels(source) if pixels is None else pixels)
            return Read(pixels=self._pixels(source), digest=digest_of(source))
        except UnreadableImage as error:
            return Read(0, None, error.reason)

    def read_all(self, names: Sequence[str]) -> Iterator[Read]:
        """In order, with only a few images a thread held in memory."""
        if self.threads == 1 or self.typical.short_side < SIDE_WORTH_THREADS:
            yield from map(self.read, names)
            return
        with ThreadPoolExecutor(self.threads) as pool:
            pending: deque[Future[list[Read]]] = deque()
            for start in range(0, len(names), CHUNK):
                pending.append(pool.submit(list, map(self.read, names[start : start + CHUNK])))
                if len(pending) > 2 * self.threads:
                    yield from pending.popleft().result()
            for chunk in pending:
                yield from chunk.result()

    def expected_bytes(self, names: Sequence[str]) -> int:
        short, long, *_ = self.typical
        long = long if self.preprocessing.fit_mode == "crop" else short
        return len(names) * 3 * self.preprocessing.working_side(short) ** 2 * long // short

    def _pixels(self, source: Source) -> np.ndarray:
        if isinstance(source, np.ndarray) and not self.preprocessing.bands:  # uint8, grey or RGB
            side = len(source)
            is_square = source.shape[1] == side and isinstance(self.preprocessing.size, int)
            if is_square and side == self.preprocessing.working_side(side):
                return source if source.ndim == 3 else source[..., None].repeat(3, axis=-1)
        return np.asarray(self.preprocessing.reduced(source))


def typical_header(store: ImageStore, names: Sequence[str], sensor: Sensor | None = None) -> Header:
    """The medians of an evenly spread sample."""
    headers = []
    for name in names[:: max(1, len(names) // (4 * SAMPLE))]:
        with suppress(UnreadableImage):
            headers.append(_header(store.fetch(name), sensor))
    if not headers:
        return Header(1, 1, grey=False)  # the scan will say why none can be read
    typical = Header._make(map(statistics.median_low, zip(*headers, strict=True)))
    return typical._replace(
        is_uniform=all(abs(h.aspect / typical.aspect - 1) < 0.05 for h in headers)
    )


def _header(source: Source, sensor: Sensor | None) -> Header:
    if sensor:
        with opened_raster(source) as raster:
            size, grey = (raster.width, raster.height), len(set(sensor.chosen(raster))) == 1
    else:
        with opened(source) as image:
            size, grey = image.size, Image.getmodebase(image.mode) == "L"
    return Header(min(size), max(size), grey, size[0] / size[1])


def digest_of(source: Source) -> int:
    if isinstance(source, Image.Image | np.ndarray):
        source = source.tobytes()
    if isinstance(source, bytes):
        return int.from_bytes(hashlib.sha256(source).digest()[:8])
    with open_file(source) as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


class ImageCache:
    """The pixels of a listing's images. Those that did not fit are decoded again when asked for.

    The same pass finds each image's digest, and the `problems` of those that cannot be read.
    """

    def __init__(self, listing: Listing, reader: Reader, limit: int) -> None:
        self.reader = reader
        self.limit = limit
        self.names = [image.name for image in listing.images]
        self.entry = cache_home() / "pictures" / self._key()
        self.index = np.zeros(0, INDEX)
        self.problems: dict[int, str] = {}
        self._pixels: np.ndarray | None = None
        try:
            self._open_or_build()
        except OSError as error:
            log.warning("No image cache in %s: %s. ONWARD_CACHE moves it.", self.entry, error)
            self._scan(reader, None, room=0)

    def __getitem__(self, slot: int) -> np.ndarray:
        """HWC uint8 pixels, not to be written to."""
        digest, offset, height, width = self.index[slot].item()
        if offset != STREAMED and self._pixels is not None:
            return self._pixels[offset : offset + height * width * 3].reshape(height, width, 3)
        read = self.reader.read(self.names[slot])
        if read.pixels is None or read.digest != digest:
            raise UserError(
                f"{self.reader.store.describe(self.names[slot])} changed during the run.",
                "Put it back and resume, or resume with allow_data_change=true.",
            )
        return read.pixels

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker maps the file itself."""
        return vars(self) | {"_pixels": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with suppress(OSError, ValueError):  # cleared meanwhile: decoding gives the same pixels
            if np.array_equal(np.load(self.entry / "index.npy"), self.index):
                self._map()

    def _key(self) -> str:
        """It begins with the recipe, by which the entries of earlier data are found."""
        fit = self.reader.preprocessing
        recipe = (VERSION, PIL.__version__, fit.resize, fit.interpolation, *fit.options().items())
        start = hashlib.sha256(repr(recipe).encode()).hexdigest()[:RECIPE_DIGITS]
        digest = hashlib.sha256(repr(self.limit).encode())
        for name in track(self.names, "Checking files"):
            digest.update(f"\0{name}\0{self.reader.store.stamp(name)}".encode(errors="replace"))
        return start + digest.hexdigest()[:32]

    def _open_or_build(self) -> None:
        self.entry.parent.mkdir(parents=True, exist_ok=True)
        was_damaged = self._damaged_file()  # outside the lock, so that ranks read side by side
        with entry_lock(self.entry):  # a second builder waits, then finds the entry there
            if (damaged := was_damaged and self._damaged_file()) and self.entry.exists():
                warn_of_damage(damaged)
            if damaged or not self._open():
                self._build()
            mark_used(self.entry)
        streamed = np.count_nonzero(self.index["offset"] == STREAMED) - len(self.problems)
        if streamed and self.limit:
            room = "the cache (data.cache_gb, or the free disk space)"
            log.info("%d images do not fit in %s and are decoded each time.", streamed, room)

    def _damaged_file(self) -> Path | None:
        return next((path for name in FILES if not is_intact(path := self.entry / name)), None)

    def _open(self) -> bool:
        try:
            self.index = np.load(self.entry / "index.npy")
            self.problems = dict(
                json.loads((self.entry / "problems.json").read_bytes()[:-SEAL_SIZE])
            )
            self._map()
        except (OSError, ValueError, EOFError):
            return False
        # A problem can go away with the file unchanged: an extra is installed, a mount is back.
        return all(self.reader.read(self.names[slot]).pixels is None for slot in self.problems)

    def _map(self) -> None:
        stored = self.index[self.index["offset"] != STREAMED]
        size = int(np.sum(stored["height"].astype(np.int64) * stored["width"])) * 3
        if size:  # np.memmap refuses a file that is too short
            self._pixels = np.asarray(np.memmap(self.entry / "pixels.u8", mode="r", shape=size))

    def _build(self) -> None:
        # Mapped now, as making room may delete them.
        earlier = earlier_entries(self.entry.parent, self.entry.name[:RECIPE_DIGITS])
        known = partial(pixels_among, earlier) if earlier else None
        make_room(self.limit - self.reader.expected_bytes(self.names), keep=self.entry)
        room = min(self.limit, shutil.disk_usage(self.entry.parent).free - DISK_RESERVE)
        with replacing(self.entry) as folder:
            create_entry(folder)
            with (folder / "pixels.u8").open("wb") as file:
                self._scan(replace(self.reader, known=known), file, room)
            np.save(folder / "index.npy", self.index)
            (folder / "problems.json").write_text(json.dumps(list(self.problems.items())))
            for name in FILES:
                seal(folder / name)
        self._map()
        make_room(self.limit - size_of(self.entry), keep=self.entry)

    def _scan(self, reader: Reader, file: BinaryIO | None, room: int) -> None:
        self.index, self.problems, self._pixels = np.zeros(len(self.names), INDEX), {}, None
        self.index["offset"], used = STREAMED, 0
        reads = track(reader.read_all(self.names), "Reading images", len(self.names))
        for slot, (digest, pixels, problem) in enumerate(reads):
            if pixels is None:
                self.problems[slot] = problem
            elif file is not None and used + pixels.nbytes <= room:
                self.index[slot] = (digest, used, *pixels.shape[:2])
                used += file.write(pixels.data)
            else:
                self.index[slot] = (digest, STREAMED, *pixels.shape[:2])
