"""Where the members of a tar or a zip lie in it. No member is ever written under its own name."""

import bz2
import gzip
import hashlib
import io
import lzma
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from onward.engine.errors import UserError

HEADER = 512
END = bytes(HEADER)
ZIP_HEADER = struct.Struct("<8xH16xHH")
DECOMPRESSORS = {"gz": gzip.open, "z2": bz2.open, "xz": lzma.open}
SIDECARS = (".cls", ".class", ".label", ".txt", ".json")
"""Small files beside an image. Their text is noted in passing, as it may be its label."""
LARGEST_SIDECAR, LARGEST_MEMBER, LONGEST_NAME = 2**16, 2 * 10**9, 1024
MOST_GROWTH, SMALL = 200, 64 * 10**6
SEGMENT = 2**28
"""Bytes of a tar that are scanned at a time."""
UNPACK = "Unpack it, and give the folder."


Member = tuple[str, int, int, int, int, str | None, str | None]
FIELDS = ("name", "offset", "length", "size", "check", "text", "link")
"""`length` is that of its bytes in the archive, and `size` that of its content. `check` is a zip's
CRC-32, or in a tar its digest. `text` is a sidecar's, and `link` the member that has its content.
"""


def digest_of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def decompressed(stream: BinaryIO, name: str) -> Any:
    """By the name's last letters, as in `.tar.gz` and `.tgz`."""
    opener: Any = DECOMPRESSORS[name[-2:].lower()]
    return opener(stream)


def refuse_bomb(place: str, packed: int, unpacked: int) -> None:
    if unpacked > SMALL + MOST_GROWTH * packed:
        raise UserError(
            f"{place} unpacks to more than {MOST_GROWTH} times its size, which is the limit.",
            "If you trust it, unpack it yourself, and give the folder.",
        )


@contextmanager
def explaining_damage(place: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OSError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise UserError(
            f"{place} is cut short or damaged, or is not such an archive ({error}).",
            "Download it again. A clone made without Git LFS holds only pointers to the files.",
        ) from error


def scan_tar(stream: BinaryIO, start: int, place: str) -> tuple[list[Member], int | None]:
    """The members of one segment, and where the next begins. tarfile takes ten times as long."""
    members, at, extended = list[Member](), stream.seek(start), dict[bytes, bytes]()
    while extended or at < start + SEGMENT:
        if (header := stream.read(HEADER)) == END:
            if stream.read(2**20).strip(b"\0"):
                raise ValueError(f"it ends at byte {at}, and more follows")
            return members, None
        kind, size = header[156:157], _size_in(header, at)
        is_about_next = kind in b"xXLK"
        size = int(extended[b"size"]) if b"size" in extended and not is_about_next else size
        if not 0 <= size <= (2**20 if is_about_next else LARGEST_MEMBER):
            raise UserError(f"{place} has a member of {size:,} bytes, which is too large.", UNPACK)
        offset, padded = at + HEADER, stream.read(size + -size % HEADER)
        content, at = padded[:size], offset + len(padded)
        if len(content) < size or at % HEADER:
            raise EOFError("it ends inside a member")
        if kind in b"LK":
            extended[b"path" if kind == b"L" else b"linkpath"] = content.rstrip(b"\0")
        elif is_about_next:
            if b"path=" in content or b"size=" in content:  # most hold only a time
                extended |= _pax_records(content)
        elif kind == b"S" or b"GNU.sparse" in extended:
            raise UserError(f"{place} has sparse files, which cannot be read in place.", UNPACK)
        else:
            if kind in b"0\x00712":
                members.append(_tar_member(header, extended, offset, content))
            extended = {}
    return members, at


def _size_in(header: bytes, at: int) -> int:
    """The low half of Adler-32 is the sum of the bytes, and is much quicker than `sum`."""
    stored, size = header[148:156], header[124:136]
    total = (zlib.adler32(header, 0) & 0xFFFF) - (zlib.adler32(stored, 0) & 0xFFFF) + 8 * ord(" ")
    try:
        if len(header) == HEADER and not (total - int(stored.rstrip(b" \0"), 8)) % 65521:
            is_large = size[0] == 0x80  # GNU writes those in binary
            return int.from_bytes(size[1:]) if is_large else int(size.rstrip(b" \0") or b"0", 8)
    except ValueError:
        pass
    raise ValueError(f"there is no tar header at byte {at}")


def _tar_member(header: bytes, extended: dict[bytes, bytes], offset: int, content: bytes) -> Member:
    path = extended.get(b"path") or header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0" and b"path" not in extended:
        path = header[345:500].partition(b"\0")[0] + b"/" + path
    name, size = _tidy(path.decode("utf-8", "surrogateescape")), len(content)
    if header[156] in b"12":
        target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
        folder = posixpath.dirname(name) if header[156:157] == b"2" else ""
        link = posixpath.join(folder, target.decode("utf-8", "surrogateescape"))
        return name, offset, 0, 0, 0, None, _tidy(link)
    if size <= LARGEST_SIDECAR and name.endswith(SIDECARS):
        return name, offset, size, size, 0, content.decode("utf-8", "replace"), None
    return name, offset, size, size, digest_of_bytes(content), None, None


def _pax_records(content: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE` and a line break."""
    records, at = {}, 0
    while at < len(content) and content[at]:
        space = content.index(b" ", at)
        if (end := at + int(content[at:space])) <= space:
            raise ValueError("an extended header has no length")
        key, _, value = content[space + 1 : end - 1].partition(b"=")
        records[b"GNU.sparse" if key.startswith(b"GNU.sparse") else key], at = value, end
    return records


def scan_zip(stream: BinaryIO, place: str) -> list[Member]:
    size = stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    refuse_bomb(place, size, sum(entry.file_size for entry in entries))
    ends, members = [*(entry.header_offset for entry in entries), size][1:], list[Member]()
    for entry, end in zip(entries, ends, strict=True):
        name, start = entry.filename.replace("\\", "/"), entry.header_offset
        if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise UserError(f"{place} has a password, or an unusual compression.", UNPACK)
        if entry.file_size > LARGEST_MEMBER:
            raise UserError(f"{name} in {place} is too large.", UNPACK)
        if not entry.flag_bits & 0x800:  # macOS writes UTF-8, and does not say so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        length = min(end - start, entry.compress_size + 2**17, LARGEST_MEMBER)
        if not name.endswith("/"):
            members.append((_tidy(name), start, length, entry.file_size, entry.CRC, None, None))
    return members


def unzipped(stored: bytes, size: int, crc: int) -> bytes:
    """From a member's header and what follows it."""
    with suppress(struct.error, zlib.error):
        method, *lengths = ZIP_HEADER.unpack_from(stored)
        content = stored[ZIP_HEADER.size + sum(lengths) :]
        content = (
            zlib.decompressobj(-15).decompress(content, size + 1) if method else content[:size]
        )
        if len(content) == size and zlib.crc32(content) == crc:
            return content
    raise OSError(0, "it is damaged inside the zip")


def _tidy(name: str) -> str:
    """Without the `./`, `../` and `/` that unpacking would drop."""
    if name.startswith((".", "/")) or "/." in name or "//" in name:
        return posixpath.normpath(f"/{name}").lstrip("/")
    return name
