"""The memory that decoding takes: shared among threads, and named as the cause when it is short."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import psutil
from PIL import Image, ImageMode

from onward.engine.hardware.cores import cgroup_memory

PIXELS_AT_ONCE = 250_000_000
LARGE = 4_000_000  # pixels
PADDED_RGB = 4  # bytes that Pillow keeps for a pixel of several bands
CODEC_BYTES = 24
"""The most that a codec takes for a pixel, beside the image itself. JPEG 2000 comes near it."""


class PixelBudget:
    """Bounds the pixels that all threads hold together. A larger image goes alone."""

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels
        self.reset()

    def reset(self) -> None:
        self._held, self._freed = 0, threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + pixels <= self.pixels)
            self._held += pixels
        try:
            yield
        finally:
            with self._freed:
                self._held -= pixels
                self._freed.notify_all()


budget = PixelBudget(PIXELS_AT_ONCE)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=budget.reset)  # the threads that held a share are gone


def room_for(image: Image.Image) -> AbstractContextManager[None]:
    mode = ImageMode.getmode(image.mode)
    stored = PADDED_RGB if len(mode.bands) > 1 else np.dtype(mode.typestr).itemsize
    return room_for_pixels(image.width * image.height, stored)


@contextmanager
def room_for_pixels(pixels: int, bytes_each: int) -> Iterator[None]:
    """Wait for other threads' large images. A failure for lack of memory is a `MemoryError`."""
    share = pixels * max(bytes_each, PADDED_RGB) // PADDED_RGB  # many bands count as more pixels
    if share < LARGE:
        yield
        return
    with budget.holding(share):
        # Linux would raise nothing: it kills the process.
        if _exceeds_container(pixels * (bytes_each + PADDED_RGB)):
            raise MemoryError
        try:
            yield
        except OSError as error:
            # A codec that gets no memory calls the file broken. Believe it only if there is room.
            if "truncated" not in str(error):
                np.empty(pixels * CODEC_BYTES, np.uint8)
            raise


def _exceeds_container(needed: int) -> bool:
    if not (limits := cgroup_memory()):
        return False
    used = psutil.Process().memory_info()
    return used.rss - used.shared + needed > min(limits)
