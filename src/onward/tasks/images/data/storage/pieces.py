"""Bytes that were slow to get, kept in the cache under a key."""

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onward.engine.cache import MARK, SEAL_SIZE, Entry, create_entry, warn_of_damage
from onward.engine.files import cache_home

PAGE = 16_384
NOTES_LIMIT = 2 * 10**9


class Pieces:
    """Any number of processes may use one entry. When it is full, the oldest pieces go.

    Each page of a piece has a CRC-32, so a read checks only what it reads. The last page is short.
    """

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._room = 0  # what may be written before the folder is measured again

    def has(self, key: object) -> bool:
        """Asking counts as a use."""
        with suppress(OSError):
            os.utime(self._path(key))
            return True
        return False

    def read(self, key: object, offset: int = 0, length: int | None = None) -> bytes | None:
        """None if the piece is missing or damaged."""
        first, stride = offset // PAGE, PAGE + SEAL_SIZE
        count = None if length is None else ((offset + length) // PAGE - first + 1) * stride
        try:
            with open(path := self._path(key), "rb") as file:  # noqa: PTH123  (a Path is slower)
                file.seek(first * stride)
                stored = memoryview(file.read(count))
        except OSError:
            return None
        sealed = [stored[start : start + stride] for start in range(0, len(stored), stride)]
        pages = [one[:-SEAL_SIZE] for one in sealed]
        content = b"".join(pages)[offset % PAGE :][:length]
        is_whole = len(stored) % stride >= SEAL_SIZE if length is None else len(content) == length
        if is_whole and all(
            _seal(page, first + n) == sealed[n][-SEAL_SIZE:] for n, page in enumerate(pages)
        ):
            return content
        warn_of_damage(path)
        with suppress(OSError):
            os.remove(path)  # noqa: PTH107
        return None

    def write(self, key: object, content: bytes) -> None:
        """A piece that cannot be kept is only missing later."""
        if (size := size_on_disk(len(content))) > self.entry.claimed:
            return
        temporary = self.entry.folder / f"{os.getpid()}-{threading.get_ident()}"
        with suppress(OSError):
            if size > self._room:
                self._make_room(size)
            self._room -= size
            with temporary.open("wb") as file:
                for number, start in enumerate(range(0, len(content) + 1, PAGE)):
                    file.write(page := content[start : start + PAGE])
                    file.write(_seal(page, number))
            temporary.replace(self._path(key))

    def _make_room(self, size: int) -> None:
        create_entry(self.entry.folder)  # the cache may have been cleared
        found, bound = [], self.entry.claimed
        with os.scandir(self.entry.folder) as files:
            for file in (f for f in files if f.name != MARK and not f.name.endswith(".lock")):
                with suppress(FileNotFoundError):
                    found.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
        used = sum(own for _, own, _ in found)
        for _, own, path in sorted(found) if used + size > bound else ():
            if used + size <= 0.75 * bound:
                break
            used -= own
            with suppress(FileNotFoundError):
                os.remove(path)  # noqa: PTH107
        self._room = min(bound - used, bound // 16)  # other processes write too

    def _path(self, key: object) -> str:
        return f"{self.entry.folder}/{key_digest(key)}"


def size_on_disk(size: Any) -> Any:
    return size + (size // PAGE + 1) * SEAL_SIZE


def key_digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


class Notes:
    """What reading a data set has shown, part by part, so that a kill loses little of it."""

    def __init__(self) -> None:
        self.pieces = Pieces(Entry(cache_home() / "listings" / "notes", NOTES_LIMIT))
        self.pieces.entry.claim(NOTES_LIMIT)

    def recall(self, key: object, find_out: Callable[[], Any]) -> Any:
        """`key` must change whenever the answer may. An answer is anything that JSON holds."""
        if (stored := self.pieces.read(key)) is not None:
            return json.loads(stored)
        self.pieces.write(key, json.dumps(answer := find_out(), separators=(",", ":")).encode())
        return answer


def _seal(page: bytes | memoryview, number: int) -> bytes:
    return zlib.crc32(page, number + 1).to_bytes(SEAL_SIZE)
