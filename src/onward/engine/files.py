"""Writing files so that a kill or a power cut leaves the old content or the new, never a part."""

import errno
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from onward.engine.errors import UserError

TEMPORARY_SUFFIX = ".partial"
CHUNK = 1 << 22
TEMPORARY_NAME = re.compile(rf"\.(upload|.+\.[0-9a-f]+){re.escape(TEMPORARY_SUFFIX)}")
CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def cache_home() -> Path:
    """Where Onward keeps what it can make again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onward"
    return Path(os.environ.get("ONWARD_CACHE") or default)


@contextmanager
def writing(
    path: Path | str, fix: str = "Name a place that you can write to and that has free space."
) -> Iterator[None]:
    """Turn an OSError in the block into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror or error}.", fix) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling path to write to. On success it is synced and renamed to `path`."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        commit(temporary, path)
    finally:
        remove(temporary)


def commit(written: Path, path: Path) -> None:
    """Rename a finished file or folder into place, durably."""
    for part in (*written.rglob("*"), written):
        sync(part)
    if written.is_dir() or (path.is_dir() and path.suffix == ".ckpt"):
        remove(path)  # a rename cannot replace a folder, which a sharded checkpoint is
    written.replace(path)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def sync(path: Path, access: int = os.O_RDONLY) -> None:
    try:
        descriptor = os.open(path, access)
    except PermissionError:
        if path.is_dir():  # Windows opens no folder
            return
        raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno == errno.EBADF and access == os.O_RDONLY and path.is_file():
            sync(path, os.O_RDWR)  # Windows syncs only what is open for writing
        elif error.errno not in CANNOT_SYNC:  # many FUSE and network mounts cannot, for a folder
            raise
    finally:
        os.close(descriptor)


def checksum(file: BinaryIO, length: int) -> int:
    """The CRC-32 of a file's first `length` bytes."""
    file.seek(0)
    value = 0
    for start in range(0, length, CHUNK):
        value = zlib.crc32(file.read(min(CHUNK, length - start)), value)
    return value


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def copy(
    source: Path, target: Path, copy_file: Callable[[Path, Path], object] = shutil.copyfile
) -> None:
    """A file or a folder, without its modes and times, which some mounts refuse to set."""
    if not source.is_dir():
        copy_file(source, target)
        return
    target.mkdir()
    for part in source.iterdir():
        copy(part, target / part.name, copy_file)


def set_aside(path: Path, suffix: str) -> Path:
    """Rename `path` to `NAME.suffix`, with a number if that is taken."""
    names = (path.with_name(f"{path.name}.{suffix}{number or ''}") for number in count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def is_temporary(path: Path) -> bool:
    return bool(TEMPORARY_NAME.fullmatch(path.name))


def clear_temporaries(folder: Path) -> None:
    """Remove what killed writers left. Only for a folder that nobody else is writing to."""
    for leftover in list(filter(is_temporary, folder.glob(".*"))):
        remove(leftover)
