"""Rows of features on disk, in parts that each appear whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from onward.engine.errors import UserError
from onward.engine.files import TEMPORARY_SUFFIX, cache_home, remove, replacing

BYTES_A_VALUE = 4


class FeatureStore:
    """One key's parts. Any number of ranks and runs may fill and read it at once."""

    def __init__(self, key: str) -> None:
        self.folder = cache_home() / "features" / key

    def make_room(self, needed: int, bound: int) -> None:
        """Delete the least recently used keys until `needed` bytes fit under `bound`.

        A run that has mapped a deleted part keeps reading it.
        """
        with _writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            os.utime(self.folder)
        others = [folder for folder in self.folder.parent.iterdir() if folder != self.folder]
        with suppress(FileNotFoundError):  # another process is making room too
            for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime):
                needed += sum(part.stat().st_size for part in folder.glob("*"))
                if needed > bound:
                    _remove_unless_filling(folder)

    def part(
        self, name: str, shape: tuple[int, int], fill: Callable[[np.ndarray], None]
    ) -> np.ndarray:
        """Map a part, after having `fill` write its rows if it is missing or cut."""
        path = self.folder / f"{name}.npy"
        with _writing(), FileLock(self.folder / f"{name}.lock"):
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


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not store features under {cache_home()}: {error}",
            "Free some space, point ONWARD_CACHE at another folder, or set finetune.cache=false.",
        ) from error


def _remove_unless_filling(folder: Path) -> None:
    with suppress(Timeout):
        for lock in folder.glob("*.lock"):
            with FileLock(lock, timeout=0):
                pass
        remove(folder)
