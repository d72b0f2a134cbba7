"""Reading pictures at working size, one or many at a time."""

import hashlib
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from onward.tasks.images.data.decode import Source, UnreadablePicture, open_file, opened
from onward.tasks.images.data.listing import PictureStore
from onward.tasks.images.preprocessing import Preprocessing

SAMPLE = 64
CHUNK = 8
SIDE_WORTH_THREADS = 96
"""Smaller pictures spend their time in Python, where threads only get in each other's way."""


class Read(NamedTuple):
    digest: int
    pixels: np.ndarray | None
    problem: str = ""


class Header(NamedTuple):
    short_side: int
    long_side: int
    grey: bool


@dataclass(frozen=True)
class Reader:
    store: PictureStore
    preprocessing: Preprocessing
    typical: Header
    threads: int = 1

    def read(self, name: str) -> Read:
        try:
            source = self.store.fetch(name)
            return Read(pixels=self._pixels(source), digest=_digest(source))
        except UnreadablePicture as error:
            return Read(0, None, error.reason)

    def read_all(self, names: Sequence[str]) -> Iterator[Read]:
        """In order, with only a few pictures a thread held in memory."""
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
        short, long, _ = self.typical
        return len(names) * 3 * self.preprocessing.working_side(short) ** 2 * long // short

    def _pixels(self, source: Source) -> np.ndarray:
        if isinstance(source, np.ndarray):  # uint8, grey or RGB, and usually tiny
            side = len(source)
            if source.shape[1] == side == self.preprocessing.working_side(side):
                return source if source.ndim == 3 else source[..., None].repeat(3, axis=-1)
        return np.asarray(self.preprocessing.reduced(source))


def typical_header(store: PictureStore, names: Sequence[str]) -> Header:
    """The medians of an evenly spread sample."""
    headers = []
    for name in names[:: max(1, len(names) // SAMPLE)]:
        with suppress(UnreadablePicture), opened(store.fetch(name)) as picture:
            grey = Image.getmodebase(picture.mode) == "L"
            headers.append(Header(min(picture.size), max(picture.size), grey))
    if not headers:
        return Header(1, 1, grey=False)  # the scan will say why none can be read
    return Header._make(map(statistics.median_low, zip(*headers, strict=True)))


def _digest(source: Source) -> int:
    if isinstance(source, Image.Image | np.ndarray):
        source = source.tobytes()
    if isinstance(source, bytes):
        return int.from_bytes(hashlib.sha256(source).digest()[:8])
    with open_file(source) as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
