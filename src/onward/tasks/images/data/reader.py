"""From an image's name to its pixels at working size."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from onward.tasks.images.data.decode import Source, UnreadableImage, opened, reading
from onward.tasks.images.data.digests import digest_of
from onward.tasks.images.data.listing import ImageRecord, ImageStore
from onward.tasks.images.data.rasters import opened_raster
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.preprocessing import Preprocessing

SAMPLE = 64
CHUNK = 8
SIDE_WORTH_THREADS = 96
"""Smaller images spend their time in Python, where threads only get in each other's way."""


class Read(NamedTuple):
    digest: int
    """0 if the file cannot be opened."""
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

    def read(self, name: str) -> Read:
        digest = 0
        try:
            with reading(source := self.store.fetch(name)):
                digest = digest_of(source)
            return Read(digest, self._pixels(source))
        except UnreadableImage as error:
            return Read(digest, None, error.reason)

    def map(
        self, read: Callable[[ImageRecord], Read], images: Iterable[ImageRecord]
    ) -> Iterator[Read]:
        """In order, with only a few images a thread held in memory."""
        if self.threads == 1 or self.typical.short_side < SIDE_WORTH_THREADS:
            yield from map(read, images)
            return
        with ThreadPoolExecutor(self.threads) as pool:
            pending, left = deque[Future[list[Read]]](), iter(images)
            while chunk := list(islice(left, CHUNK)):
                pending.append(pool.submit(list, map(read, chunk)))
                if len(pending) > 2 * self.threads:
                    yield from pending.popleft().result()
            for reads in pending:
                yield from reads.result()

    def expected_bytes(self, count: int) -> int:
        short, long, *_ = self.typical
        long = long if self.preprocessing.fit_mode == "crop" else short
        return count * 3 * self.preprocessing.working_side(short) ** 2 * long // short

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
    for name in filter(None, store.prefetched(names[:: max(1, len(names) // (4 * SAMPLE))], False)):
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
