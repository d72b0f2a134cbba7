"""The feature cache's files."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from onward.engine.cache import (
    create_entry,
    is_intact,
    make_room,
    mark_used,
    seal,
    warn_of_damage,
)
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
            create_entry(self.folder)
            mark_used(self.folder)
            make_room(bound - needed, keep=self.folder)

    def part(
        self, name: str, shape: tuple[int, int], fill: Callable[[np.ndarray], None]
    ) -> np.ndarray:
        """Map a part, after having `fill` write its rows if it is missing or damaged."""
        path = self.folder / f"{name}.f32"
        with writing(self.folder, _FIX), FileLock(self.folder / f"{name}.lock"):
            if not is_intact(path):
                self._write(path, np.empty(shape, dtype=np.float32), fill)
            return _mapped(path, shape)

    def _write(self, path: Path, rows: np.ndarray, fill: Callable[[np.ndarray], None]) -> None:
        if path.exists():
            warn_of_damage(path)
        for leftover in self.folder.glob(f".{path.name}.*{TEMPORARY_SUFFIX}"):
            remove(leftover)
        fill(rows)
        with replacing(path) as temporary:
            temporary.write_bytes(rows.data)
            seal(temporary)


@dataclass(frozen=True)
class KeyedRows:
    """Rows that lie anywhere in mapped parts."""

    parts: list[np.ndarray]
    places: np.ndarray
    """For each row, its part and its number in that."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> torch.Tensor:
        part, row = self.places[index]
        return torch.from_numpy(np.array(self.parts[part][row]))


class KeyedStore(FeatureStore):
    """Each row has a key, so it is found again whatever data it is part of.

    A part is named by the digest of its keys, which lie beside it.
    """

    def __init__(self, key: str, width: int) -> None:
        super().__init__(key)
        self.width = width
        self.parts: list[np.ndarray] = []
        self.places: dict[int, tuple[int, int]] = {}

    def open(self, wanted: set[int], bound: int) -> None:
        """Map the parts that have `wanted` rows, and make room for the rest under `bound`."""
        row_bytes, stored = self.width * BYTES_A_VALUE, list(self._stored(wanted))
        missing = wanted.difference(*(keys for _, keys in stored))
        rows = len(missing) + sum(len(keys) for _, keys in stored)
        while stored and rows * row_bytes > bound:
            path, keys = stored.pop(0)
            rows -= len(keys) - len(wanted.intersection(keys))
            self._discard(path)
        self.make_room(rows * row_bytes, bound)
        for path, keys in reversed(stored):
            if any(key in wanted and key not in self.places for key in keys):
                self._reuse(path, keys)

    def has(self, wanted: set[int]) -> set[int]:
        """Those of `wanted` that are on disk."""
        return wanted & {key for _, keys in self._stored(wanted) for key in keys}

    def add(self, keys: list[int], fill: Callable[[np.ndarray], None]) -> None:
        listed = np.array(keys, np.uint64).tobytes()
        path = self.folder / f"{_name(listed)}.keys"
        rows = self.part(path.stem, (len(keys), self.width), fill)
        with writing(self.folder, _FIX), replacing(path) as temporary:
            temporary.write_bytes(listed)
        self._register(rows, keys)

    def rows(self, keys: Sequence[int]) -> KeyedRows:
        return KeyedRows(self.parts, np.array([self.places[key] for key in keys]))

    def _stored(self, wanted: set[int]) -> Iterator[tuple[Path, list[int]]]:
        """The parts with their keys: the least wanted first, and of those the oldest."""
        found = []
        for path in self.folder.glob("*.keys"):
            with suppress(FileNotFoundError):  # another run is making room
                if _name(listed := path.read_bytes()) != path.stem:
                    warn_of_damage(path)
                    self._discard(path)
                    continue
                keys = np.frombuffer(listed, np.uint64).tolist()
                share = len(wanted.intersection(keys)) / len(keys)
                found.append((share, path.stat().st_mtime_ns, path.with_suffix(".f32"), keys))
        return ((path, keys) for _, _, path, keys in sorted(found))

    def _reuse(self, path: Path, keys: list[int]) -> None:
        with writing(self.folder, _FIX), FileLock(path.with_suffix(".lock")):
            if is_intact(path):
                mark_used(path.with_suffix(".keys"))
                self._register(_mapped(path, (len(keys), self.width)), keys)
                return
            if path.exists():
                warn_of_damage(path)
        self._discard(path)

    def _register(self, rows: np.ndarray, keys: list[int]) -> None:
        self.places |= {key: (len(self.parts), row) for row, key in enumerate(keys)}
        self.parts.append(rows)

    def _discard(self, path: Path) -> None:
        """A run that has mapped the part keeps reading it."""
        with writing(self.folder, _FIX), FileLock(path.with_suffix(".lock")):
            for suffix in (".keys", ".f32"):
                remove(path.with_suffix(suffix))


def _name(keys: bytes) -> str:
    return hashlib.sha256(keys).hexdigest()[:32]


def _mapped(path: Path, shape: tuple[int, int]) -> np.ndarray:
    # NumPy's map keeps a descriptor, and macOS allows 256. Only a shared map closes it.
    try:
        rows = torch.from_file(str(path), True, math.prod(shape), dtype=torch.float32)
    except RuntimeError as error:
        raise OSError(str(error)) from error
    return rows.view(shape).numpy()
