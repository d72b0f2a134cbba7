"""Rows of features on disk, in parts that each appear whole or not at all."""

import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from filelock import FileLock

from onward.engine.cache import make_room
from onward.engine.files import TEMPORARY_SUFFIX, cache_home, remove, replacing, writing

BYTES_A_VALUE = 4
_FIX = "Free some space, point ONWARD_CACHE at another folder, or set finetune.cache=false."


class FeatureStore:
    """One key's parts. Any number of ranks and runs may fill and read it at once."""

    def __init__(self, key: str) -> None:
        self.folder = cache_home() / "features" / key

    def make_room(self, needed: int, bound: int) -> None:
        """Delete the least recently used keys until `needed` bytes fit under `bound`."""
        with writing(self.folder, _FIX):
            self.folder.mkdir(parents=True, exist_ok=True)
            os.utime(self.folder)
            make_room(bound - needed, keep=self.folder)

    def part(
        self, name: str, shape: tuple[int, int], fill: Callable[[np.ndarray], None]
    ) -> np.ndarray:
        """Map a part, after having `fill` write its rows if it is missing or cut."""
        path = self.folder / f"{name}.npy"
        with writing(self.folder, _FIX), FileLock(self.folder / f"{name}.lock"):
            with suppress(OSError, ValueError, EOFError):
                if (rows := np.load(path, mmap_mode="r")).shape == shape:
                    return rows
            for leftover in self.folder.glob(f".{path.name}.*{TEMPORARY_SUFFIX}"):
                remove(leftover)
            rows = np.empty(shape, dtype=np.float32)
            fill(rows)
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.save(file, rows)
            return np.load(path, mmap_mode="r")
