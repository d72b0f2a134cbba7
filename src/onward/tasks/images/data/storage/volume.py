"""A location's files and the members of its archives, as one tree that is read in place.

An archive among other files stands for a folder of its name, less the extension.
"""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from onward.engine.cache import Entry
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import cache_home, digest, writing
from onward.engine.walk import is_ignored
from onward.tasks.images.data.listing import decoded_name, encoded_names, file_stamp
from onward.tasks.images.data.storage import archives
from onward.tasks.images.data.storage.archives import compression_of
from onward.tasks.images.data.storage.location import ARCHIVE, BLOCK, File, Location
from onward.tasks.images.data.storage.pieces import Notes, Pieces, key_digest, size_on_disk
from onward.tasks.images.data.storage.prefetching import Prefetcher, ahead

Columns = dict[str, np.ndarray]
LOOSE, TAR, ZIP, COMPRESSED = range(4)
NUMBERS = {"offset": "u8", "length": "u4", "size": "u4", "check": "u8"}
IMAGES_AHEAD, BLOCKS_AHEAD, SCANS_AHEAD = 1024, 4, 8


class Volume:
    def __init__(self, location: Location, files: Columns, members: Columns, limit: int) -> None:
        """Both tables are sorted by `name`. `limit` bounds the cache, in bytes."""
        self.location, self.files, self.members, self.limit = location, files, members, limit
        self.texts: list[str | None] = []
        """Of each member that is a sidecar. Only a volume that has just been scanned has them."""
        self.prefetcher = Prefetcher()

    @classmethod
    def scanned(cls, location: Location, found: list[File], limit: int) -> "Volume":
        notes = Notes()
        files = {
            "name": encoded_names([file.name for file in found]),
            "size": np.array([file.size for file in found], "u8"),
            "kind": np.array([_kind(file.name) for file in found], "u1"),
            "identity": np.array([_identity(location, file, notes) for file in found], "S32"),
            "unpacked": np.zeros(len(found), "u8"),
        }
        volume = cls(location, files, {}, limit)
        volume._index(notes)
        return volume

    @property
    def root(self) -> "VolumePath":
        return VolumePath(self, "")

    @cached_property
    def url(self) -> str:
        """Without its secrets."""
        return self.location.describe(self.location.pattern * self.location.is_one_archive)

    @cached_property
    def pieces(self) -> Pieces:
        """Up to half of the cache. Only compressed tars, which need it, may take more."""
        location, files = self.location, self.files
        is_local = not location.is_remote
        key = key_digest(
            files["identity"][files["kind"] == COMPRESSED].tolist() if is_local else self.url
        )
        entry = Entry(cache_home() / "pictures" / f"copies-{key}", self.limit)
        copied = int(files["size"][files["kind"] != COMPRESSED].sum()) * location.is_remote
        entry.claim(min(2 * copied, self.limit // 2) + _room_for(files["unpacked"]))
        return Pieces(entry)

    def names(self) -> list[str]:
        return list(map(decoded_name, self.members["name"].tolist()))

    def archives_of(self, places: list[int]) -> list[str]:
        names = np.array(list(map(decoded_name, self.files["name"].tolist())), object)
        return names[self.members["file"][places]].tolist()

    def find(self, name: str) -> int | None:
        names, key = self.members["name"], name.encode(errors="surrogateescape")
        at = int(names.searchsorted(key)) if len(key) <= names.itemsize else len(names)
        return at if at < len(names) and names[at] == key else None

    def places(self, names: np.ndarray) -> np.ndarray:
        """Of names that are all here."""
        return self.members["name"].searchsorted(names.astype(self.members["name"].dtype))

    def read(self, name: str) -> bytes:
        file, offset, length = self._span(place := self._place(name))
        stored = self._read(file, offset, length)
        if self.files["kind"][file] != ZIP:
            return stored
        return archives.unzipped(stored, *(int(self.members[k][place]) for k in ("size", "check")))

    def open(self, name: str) -> BinaryIO:
        file, _, _ = self._span(self._place(name))
        if self.files["kind"][file] != LOOSE:
            return io.BytesIO(self.read(name))
        return _stream(partial(self._read, file), self.size(name))

    def size(self, name: str) -> int:
        file, _, _ = self._span(place := self._place(name))
        is_loose = self.files["kind"][file] == LOOSE
        return int(self.files["size"][file] if is_loose else self.members["size"][place])

    def identity(self, name: str) -> str:
        """Different whenever the member's content may be."""
        file, offset, _ = self._span(self._place(name))
        return f"{self.files['identity'][file].decode()} {offset}"

    def digests(self, names: np.ndarray) -> np.ndarray:
        """Those that scanning a tar has found. The others are 0."""
        places = self.places(names)
        kinds = self.files["kind"][self.members["file"][places]]
        return np.where(kinds == ZIP, 0, self.members["check"][places])

    def blocks(self, names: np.ndarray) -> np.ndarray:
        """For each member, a number that stands for the block in which it begins."""
        places = self.places(names)
        files, offsets = (self.members[key][places].astype(np.int64) for key in ("file", "offset"))
        return files << 32 | offsets // BLOCK

    def prefetched(self, names: Iterable[str | None], by_block: bool) -> Iterator[str | None]:
        """`by_block` fetches each one's whole block, once. Else only its own bytes are fetched."""
        if not self.location.is_remote:
            return iter(names)
        room, asked = self.pieces.entry.claimed, set[tuple[int, int]]()

        def request(name: str | None) -> str | None:
            file, offset, length = self._span(self._place(name)) if name else (0, 0, 0)
            for number, start, size in _in_blocks(offset, length):
                key = block = self._block(file, number)
                if self.files["kind"][file] == COMPRESSED or self.pieces.has(block):
                    continue
                if by_block and 8 * block[2] <= room and (file, number) not in asked:
                    asked.add((file, number))
                elif not self.prefetcher.is_pending(block):
                    key = block[0], number * BLOCK + start, size
                if key == block or not self.pieces.has(key):
                    self.prefetcher.start(key, partial(self._keep, file, key))
            return name

        usual = int(self.members["length"][:IMAGES_AHEAD].mean()) + 1
        count = min(IMAGES_AHEAD, room // (8 * usual))
        return ahead(map(request, names), count) if count else iter(names)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"texts": []}

    def _place(self, name: str) -> int:
        if (place := self.find(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return place

    def _span(self, place: int) -> tuple[int, int, int]:
        members = self.members
        file = members["file"].item(place)
        if self.files["kind"][file] == LOOSE:
            return file, 0, self.files["size"].item(file)
        return file, members["offset"].item(place), members["length"].item(place)

    def _file(self, file: int) -> File:
        return File(decoded_name(self.files["name"].item(file)), self.files["size"].item(file), "")

    def _block(self, file: int, number: int) -> tuple[bytes, int, int]:
        """A piece's key: the file's identity, an offset and a length."""
        size = self.files["unpacked" if self.files["kind"][file] == COMPRESSED else "size"].item(
            file
        )
        return self.files["identity"].item(file), number * BLOCK, min(BLOCK, size - number * BLOCK)

    def _read(self, file: int, offset: int, length: int) -> bytes:
        if not (self.location.is_remote or self.files["kind"][file] == COMPRESSED):
            return self.location.read(self._file(file), offset, length)
        return b"".join(self._read_in_block(file, *part) for part in _in_blocks(offset, length))

    def _read_in_block(self, file: int, number: int, start: int, size: int) -> bytes:
        block = self._block(file, number)
        own = block[0], block[1] + start, size
        self.prefetcher.wait(block, own)
        if (content := self.pieces.read(block, start, size)) is not None:
            return content
        if self.files["kind"][file] != COMPRESSED:
            return self.pieces.read(own) or self.location.read(self._file(file), *own[1:])
        with writing(self.pieces.entry.folder), self.pieces.entry.lock():
            if (content := self.pieces.read(block, start, size)) is None:
                self._unpack(file)
        if (content := content or self.pieces.read(block, start, size)) is None:
            raise self._too_large(file)
        return content

    def _keep(self, file: int, key: tuple[bytes, int, int]) -> None:
        self.pieces.write(key, self.location.read(self._file(file), *key[1:]))

    def _unpack(self, file: int) -> int:
        """Into the cache, block by block. Returns the size."""
        packed, identity, done = self._file(file), self.files["identity"].item(file), 0
        place, entry = self.location.describe(packed.name), self.pieces.entry
        others = _room_for(np.delete(self.files["unpacked"], file))
        raw = _stream(partial(self.location.read, packed), packed.size, BLOCK)
        decompressor: Any = archives.DECOMPRESSORS[str(compression_of(packed.name))]
        try:
            with archives.explaining_damage(place), decompressor(raw) as stream:
                for content in track(
                    iter(partial(stream.read, BLOCK), b""), "Unpacking", unit="blocks"
                ):
                    archives.refuse_bomb(place, packed.size, done + len(content))
                    if not entry.grow(others + _room_for(np.array([done + len(content)]))):
                        raise self._too_large(file)
                    self.pieces.write((identity, done, len(content)), content)
                    done += len(content)
        except UserError:
            entry.discard()
            raise
        return done

    def _too_large(self, file: int) -> UserError:
        return UserError(
            f"{self.location.describe(self._file(file).name)} is compressed, and does not fit into "
            f"the cache in {cache_home()} once it is unpacked.",
            "Raise data.cache_gb, or free some disk space. Or decompress it: a plain .tar is read "
            "in place.",
        )

    def _index(self, notes: Notes) -> None:
        kinds, parts = self.files["kind"], []
        for file in np.flatnonzero(kinds == COMPRESSED).tolist():
            key = "unpacked", self.files["identity"].item(file)
            self.files["unpacked"][file] = notes.recall(key, partial(self._unpack, file))
            if not self.pieces.entry.grow(_room_for(self.files["unpacked"])):
                raise self._too_large(file)
        packed = np.flatnonzero(kinds != LOOSE).tolist()
        scans: Iterable[Any] = (self._scan(file, notes) for file in packed)
        if self.location.is_remote:  # one request at a time would leave the network idle
            scanner = Prefetcher()
            started = (scanner.start(file, partial(self._scan, file, notes)) for file in packed)
            scans = (future.result() for future in ahead(started, SCANS_AHEAD))
        texts: list[str | None] = []
        for columns, own_texts in track(scans, "Reading archives", len(packed)):
            parts.append(columns)
            texts += own_texts
        loose = np.flatnonzero(kinds == LOOSE)
        sizes = self.files["size"][loose].clip(max=archives.LARGEST_MEMBER)
        blank = {key: np.zeros(len(loose), kind) for key, kind in NUMBERS.items()}
        parts.append(
            blank
            | {
                "name": self.files["name"][loose],
                "file": loose.astype("u4"),
                "length": sizes.astype("u4"),
            }
        )
        texts += [None] * len(loose)
        order = np.concatenate([part["name"] for part in parts]).argsort(kind="stable")
        self.members = {
            key: np.concatenate([p.pop(key) for p in parts])[order] for key in list(parts[0])
        }
        self.texts = np.array(texts, object)[order].tolist()
        names = self.members["name"]
        for place in np.flatnonzero(names[1:] == names[:-1])[:1].tolist():
            one, other = (self._file(file).name for file in self.members["file"][place : place + 2])
            raise UserError(
                f"{one} and {other} in {self.url} hold the same files.", "Keep one of them."
            )

    def _scan(self, file: int, notes: Notes) -> tuple[Columns, list[str | None]]:
        archive, identity = self._file(file), self.files["identity"].item(file)
        place = self.location.describe(archive.name)
        size = self.files["unpacked"].item(file) or archive.size
        with archives.explaining_damage(place):
            if self.files["kind"][file] == ZIP:
                stream = _stream(partial(self._read, file), size)
                found = notes.recall(("zip", identity), partial(archives.scan_zip, stream, place))
            else:
                stream, found, start = _stream(partial(self._read_on, file), size, BLOCK), [], 0
                while start is not None:
                    scan = partial(archives.scan_tar, stream, start, place)
                    members, start = notes.recall(("tar", identity, start), scan)
                    found += members
        folder = "" if self.location.is_one_archive else ARCHIVE.sub("", archive.name) + "/"
        by_name = {member[0]: member for member in found}  # the last one counts, as in unpacking
        may_ignore = is_ignored("/".join(by_name))  # one search is quicker than one for each
        kept = {
            name: by_name.get(member[-1], member)  # a link to elsewhere is an empty file
            for name, member in by_name.items()
            if name and not (may_ignore and is_ignored(name))
        }
        if max(map(len, kept), default=0) > archives.LONGEST_NAME:
            raise UserError(
                f"{place} has a name of over {archives.LONGEST_NAME} letters.", archives.UNPACK
            )
        values = dict(zip(archives.FIELDS, zip(*kept.values(), strict=True), strict=False))
        columns = {key: np.array(values.get(key, ()), kind) for key, kind in NUMBERS.items()}
        columns["name"] = encoded_names([folder + name for name in kept])
        columns["file"] = np.full(len(kept), file, "u4")
        return columns, list(values.get("text", ()))

    def _read_on(self, file: int, offset: int, length: int) -> bytes:
        """For a scan. The blocks are kept, as their images are wanted next."""
        is_plain = self.files["kind"][file] == TAR
        if self.location.is_remote and is_plain:
            room = self.pieces.entry.claimed // (2 * (SCANS_AHEAD + 1))
            for number in range(offset // BLOCK, offset // BLOCK + BLOCKS_AHEAD):
                block = self._block(file, number)
                if 0 < block[2] <= (room := room - block[2]) and not self.pieces.has(block):
                    self.prefetcher.start(block, partial(self._keep, file, block))
        return self._read(file, offset, length)


@dataclass(frozen=True, eq=False)
class VolumePath:
    """As much of a Path as listing images and reading tables needs."""

    volume: Volume
    inner: str

    def __str__(self) -> str:
        return f"{self.volume.url}/{self.inner}" if self.inner else self.volume.url

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "VolumePath":
        return VolumePath(self.volume, f"{self.inner}/{name}".strip("/"))

    @property
    def parent(self) -> "VolumePath":
        return VolumePath(self.volume, self.inner.rpartition("/")[0])

    @property
    def prefix(self) -> str:
        return self.inner and f"{self.inner}/"

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def is_file(self) -> bool:
        return self.volume.find(self.inner) is not None

    def stat(self) -> os.stat_result:
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self.volume.size(self.inner), 0, 0, 0))

    def open(self, mode: str) -> BinaryIO:
        return self.volume.open(self.inner)

    def read_bytes(self) -> bytes:
        return self.volume.read(self.inner)


AnyPath = Path | VolumePath


def absolute(path: AnyPath | str) -> str:
    return text if "://" in (text := str(path)) else Path(text).absolute().as_posix()


def name_in(root: AnyPath | str, path: AnyPath) -> str | None:
    """The path from `root`, if it lies below it."""
    top, own = absolute(root).rstrip("/") + "/", absolute(path)
    return own.removeprefix(top) if own.startswith(top) else None


class _Ranges(io.RawIOBase):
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
        content = self._read(self._at, max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def _stream(read: Callable[[int, int], bytes], size: int, buffer: int = 2**16) -> BinaryIO:
    return io.BufferedReader(_Ranges(read, size), buffer)


def _in_blocks(offset: int, length: int) -> Iterator[tuple[int, int, int]]:
    """A range as parts of blocks: each one's number, and the start and the size within it."""
    end = offset + length
    while offset < end:
        number, start = divmod(offset, BLOCK)
        yield number, start, (size := min(BLOCK - start, end - offset))
        offset += size


def _kind(name: str) -> int:
    if not ARCHIVE.search(name):
        return LOOSE
    return COMPRESSED if compression_of(name) else ZIP if name.lower().endswith(".zip") else TAR


def _identity(location: Location, file: File, notes: Notes) -> str:
    if location.is_remote or _kind(file.name) != COMPRESSED:
        return key_digest((absolute(location.describe(file.name)), file.stamp))
    return content_digest(Path(location.base, file.name), notes)


def content_digest(path: Path, notes: Notes) -> str:
    """What is unpacked from a local file goes by this, so that a copy of the file finds it too."""
    return notes.recall(("content", absolute(path), file_stamp(path)), lambda: digest(path)[:32])


def _room_for(sizes: np.ndarray) -> int:
    return sum(size_on_disk(size) + size // 2**16 for size in sizes[sizes > 0].tolist())
