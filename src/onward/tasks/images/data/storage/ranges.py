"""Byte ranges of a location's files. What is downloaded or unpacked is kept in the cache."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from onward.engine.cache import Entry
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import cache_home, digest, writing
from onward.tasks.images.data.listing import decoded_name, encoded_names, file_stamp
from onward.tasks.images.data.storage import archives
from onward.tasks.images.data.storage.location import ARCHIVE, BLOCK, File, Location, absolute
from onward.tasks.images.data.storage.pieces import Notes, Pieces, key_digest, size_on_disk
from onward.tasks.images.data.storage.prefetching import Prefetcher

Columns = dict[str, np.ndarray]
LOOSE, TAR, ZIP, COMPRESSED = range(4)
BLOCKS_AHEAD, SCANS_AT_ONCE = 4, 8
LEAST_BLOCKS = 8
"""If fewer fit into the cache, a block would be evicted before it is read."""


class Piece(NamedTuple):
    """The key of some bytes in the cache."""

    identity: bytes
    offset: int
    length: int


class Ranges:
    """A file is known by its row in `files`. A compressed tar reads as if it were unpacked."""

    def __init__(self, location: Location, files: Columns, limit: int) -> None:
        """`limit` bounds the cache, in bytes."""
        self.location, self.files, self.limit = location, files, limit
        self._prefetcher = Prefetcher()

    @classmethod
    def of(cls, location: Location, names: list[str], limit: int) -> "Ranges":
        """It unpacks the compressed tars that it meets for the first time."""
        found, notes = list(map(location.file, names)), Notes()
        files = {
            "name": encoded_names(names),
            "size": np.array([file.size for file in found], "u8"),
            "kind": np.array(list(map(_kind, names)), "u1"),
            "identity": np.array([_identity(location, file, notes) for file in found], "S32"),
            "unpacked": np.zeros(len(found), "u8"),
        }
        ranges = cls(location, files, limit)
        for file in np.flatnonzero(files["kind"] == COMPRESSED).tolist():
            key = "unpacked", ranges.identity(file)
            files["unpacked"][file] = notes.recall(key, partial(ranges._unpack, file))
            ranges._require_room(file, _room_for(files["unpacked"]))
        return ranges

    def name(self, file: int) -> str:
        return decoded_name(self.files["name"].item(file))

    def kind(self, file: int) -> int:
        return self.files["kind"].item(file)

    def size(self, file: int) -> int:
        return self.files["unpacked" if self.kind(file) == COMPRESSED else "size"].item(file)

    def identity(self, file: int) -> bytes:
        """Different whenever its content may be."""
        return self.files["identity"].item(file)

    @property
    def room(self) -> int:
        """The bytes that it may keep."""
        return self._pieces.entry.claimed

    def read(self, file: int, offset: int, length: int) -> bytes:
        if not (self.location.is_remote or self.kind(file) == COMPRESSED):
            return self._read_source(file, offset, length)
        parts = self._by_block(file, offset, length)
        return b"".join(self._read_in_block(file, block, part) for block, part in parts)

    def open(self, file: int) -> BinaryIO:
        return _stream(partial(self.read, file), self.size(file), 2**16)

    def open_to_scan(self, file: int) -> BinaryIO:
        """A remote file's blocks are fetched ahead and kept, as their images are wanted next."""

        def read(offset: int, length: int) -> bytes:
            room = self.room // (2 * SCANS_AT_ONCE) if self._is_downloaded(file) else 0
            for block, _ in self._by_block(file, offset, BLOCKS_AHEAD * BLOCK):
                if (room := room - block.length) >= 0:
                    self._fetch(file, block)
            return self.read(file, offset, length)

        return _stream(read, self.size(file), BLOCK)

    def prefetch(self, file: int, offset: int, length: int, fetched: set[Piece] | None) -> None:
        """With `fetched`, the whole blocks around it, unless that shows that they were before."""
        for block, part in (
            self._by_block(file, offset, length) if self._is_downloaded(file) else ()
        ):
            fits = LEAST_BLOCKS * block.length <= self.room
            if fetched is not None and fits and block not in fetched:
                fetched.add(block)
                self._fetch(file, block)
            elif not (self._prefetcher.is_pending(block) or self._pieces.has(block)):
                self._fetch(file, part)

    @cached_property
    def _pieces(self) -> Pieces:
        """Downloads get up to half of the cache. Compressed tars get all that they need."""
        location, is_compressed = self.location, self.files["kind"] == COMPRESSED
        source: object = self.files["identity"][is_compressed].tolist()
        downloads = 0
        if location.is_remote:
            source = location.describe(location.pattern)
            downloads = min(2 * int(self.files["size"][~is_compressed].sum()), self.limit // 2)
        entry = Entry(cache_home() / "pictures" / f"copies-{key_digest(source)}", self.limit)
        entry.claim(downloads + _room_for(self.files["unpacked"]))
        return Pieces(entry)

    def _is_downloaded(self, file: int) -> bool:
        return self.location.is_remote and self.kind(file) != COMPRESSED

    def _by_block(self, file: int, offset: int, length: int) -> Iterator[tuple[Piece, Piece]]:
        """Each block that the range touches, with the part of the range that lies in it."""
        identity, size = self.identity(file), self.size(file)
        end = min(offset + length, size)
        while offset < end:
            start = offset - offset % BLOCK
            part = Piece(identity, offset, min(start + BLOCK, end) - offset)
            yield Piece(identity, start, min(BLOCK, size - start)), part
            offset += part.length

    def _read_source(self, file: int, offset: int, length: int) -> bytes:
        source = File(self.name(file), self.files["size"].item(file), "")
        return self.location.read(source, offset, length)

    def _read_in_block(self, file: int, block: Piece, part: Piece) -> bytes:
        self._prefetcher.wait(block, part)
        kept = partial(self._pieces.read, block, part.offset - block.offset, part.length)
        if content := kept():
            return content
        if self.kind(file) != COMPRESSED:
            return self._pieces.read(part) or self._read_source(file, part.offset, part.length)
        with writing(self._pieces.entry.folder), self._pieces.entry.lock():
            if not kept():  # another process may have been at it
                self._unpack(file)
        if not (content := kept()):
            raise self._too_large(file)
        return content

    def _fetch(self, file: int, piece: Piece) -> None:
        def download() -> None:
            self._pieces.write(piece, self._read_source(file, piece.offset, piece.length))

        if not self._pieces.has(piece):
            self._prefetcher.start(piece, download)

    def _unpack(self, file: int) -> int:
        """Into the cache, block by block. Returns the size."""
        name, packed, done = self.name(file), self.files["size"].item(file), 0
        place, others = self.location.describe(name), np.delete(self.files["unpacked"], file)
        source = _stream(partial(self._read_source, file), packed, BLOCK)
        try:
            with archives.explaining_damage(place), archives.decompressed(source, name) as stream:
                for content in track(iter(partial(stream.read, BLOCK), b""), f"Unpacking {name}"):
                    piece, done = (
                        Piece(self.identity(file), done, len(content)),
                        done + len(content),
                    )
                    archives.refuse_bomb(place, packed, done)
                    self._require_room(file, _room_for(others) + _room_for(np.array([done])))
                    self._pieces.write(piece, content)
        except UserError:
            self._pieces.entry.discard()
            raise
        return done

    def _require_room(self, file: int, size: int) -> None:
        if not self._pieces.entry.grow(size):
            raise self._too_large(file)

    def _too_large(self, file: int) -> UserError:
        return UserError(
            f"{self.location.describe(self.name(file))} is compressed, and does not fit into the "
            f"cache in {cache_home()} once it is unpacked.",
            "Raise data.cache_gb, or free some disk space. Or decompress it: a plain .tar is read "
            "in place.",
        )


def content_digest(path: Path, notes: Notes) -> str:
    """What is unpacked from a local file goes by this, so that a copy of the file finds it too."""
    return notes.recall(("content", absolute(path), file_stamp(path)), lambda: digest(path)[:32])


def _kind(name: str) -> int:
    if not ARCHIVE.search(name):
        return LOOSE
    return {"zip": ZIP, "tar": TAR}.get(name[-3:].lower(), COMPRESSED)


def _identity(location: Location, file: File, notes: Notes) -> str:
    if location.is_remote or _kind(file.name) != COMPRESSED:
        return key_digest((absolute(location.describe(file.name)), file.stamp))
    with archives.explaining_damage(location.describe(file.name)):
        return content_digest(Path(location.base, file.name), notes)


def _room_for(sizes: np.ndarray) -> int:
    """On disk, for files of these sizes in blocks."""
    count, rest = np.divmod(sizes[sizes > 0], BLOCK)
    return int(count.sum()) * size_on_disk(BLOCK) + int(np.sum(size_on_disk(rest)))


class _RawStream(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._at, len(buffer))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def _stream(read: Callable[[int, int], bytes], size: int, buffer: int) -> BinaryIO:
    return io.BufferedReader(_RawStream(read, size), buffer)
