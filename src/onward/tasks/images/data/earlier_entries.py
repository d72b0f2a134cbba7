"""Taking the pixels of unchanged pictures from the cache entries of earlier data."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from onward.engine.cache import is_intact, is_sealed

MOST_EARLIER = 8


class EarlierEntry:
    """Its pixels by the digests of their files, so a moved or renamed picture is found too."""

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
