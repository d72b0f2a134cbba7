"""Writing files so that a kill or a power cut leaves the old content or the new, never a part."""

import errno
import hashlib
import json
import os
import re
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from onward.engine.errors import UserError

TEMPORARY_SUFFIX = ".partial"
CHUNK = 1 << 22
TEMPORARY_NAME = re.compile(rf"\.(upload|.+\.[0-9a-f]+){re.escape(TEMPORARY_SUFFIX)}")
CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
LONGEST_NAME = 255  # bytes, on nearly every file system
KEPT_ENDING = 32  # bytes of a shortened name: its suffixes, and a number before them
STAGING_NAME = re.compile(rf"\.onward-[0-9a-f]{{16}}{re.escape(TEMPORARY_SUFFIX)}")
STAGING_LOCK = ".lock"
_seeking = threading.Lock()
_own_stagings: set[str] = set()  # a process cannot see its own POSIX locks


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
    temporary = shortened(path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}"))
    try:
        yield temporary
        commit(temporary, path)
    finally:
        remove(temporary)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder in `folder`, and remove it. After a kill, `clear_abandoned` does.

    Its lock shows that the writer lives, also to another container or host, as a pid would not.
    """
    with ExitStack() as undo:
        while True:  # again only if another process clears the folder before it is locked
            aside = _new_staging_name(folder)
            _own_stagings.add(aside.name)
            undo.callback(_own_stagings.remove, aside.name)
            undo.callback(shutil.rmtree, aside, ignore_errors=True)
            aside.mkdir()
            with suppress(FileNotFoundError):
                lock = undo.enter_context((aside / STAGING_LOCK).open("ab"))
                with suppress(OSError, AttributeError):  # a mount without locks, or Windows
                    os.lockf(lock.fileno(), os.F_LOCK, 0)
            if aside.exists():
                break
        yield aside


def clear_abandoned(folder: Path) -> None:
    """Remove the staging folders whose writers are known to have died."""
    for aside in list(folder.glob(f".onward-*{TEMPORARY_SUFFIX}")):
        if STAGING_NAME.fullmatch(aside.name) and aside.name not in _own_stagings:
            with suppress(OSError):  # it is in use, another user's, or on a mount without locks
                if aside.is_dir() and not aside.is_symlink():
                    shutil.rmtree(_taken_over(aside))


def _taken_over(aside: Path) -> Path:
    with ExitStack() as held:
        if hasattr(os, "lockf"):  # Windows refuses the rename while the writer has its file open
            lock = held.enter_context((aside / STAGING_LOCK).open("ab"))
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        return aside.rename(_new_staging_name(aside.parent))


def _new_staging_name(folder: Path) -> Path:
    return folder / f".onward-{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"


def shortened(path: Path) -> Path:
    """`path`, with a hash in place of the middle of a name that is too long for its folder."""
    name, longest = os.fsencode(path.name), _longest_name(path)
    if len(name) <= longest:
        return path
    mark = f"~{hashlib.sha256(name).hexdigest()[:12]}~"
    start, end = name[: longest - len(mark) - KEPT_ENDING], name[-KEPT_ENDING:]
    return path.with_name(start.decode(errors="ignore") + mark + end.decode(errors="ignore"))


def _longest_name(path: Path) -> int:
    for folder in path.parents:
        with suppress(OSError, AttributeError):  # it is yet to be made, or this is Windows
            limit = os.pathconf(folder, "PC_NAME_MAX")  # an encrypted folder may have 143
            return limit if 2 * KEPT_ENDING < limit < LONGEST_NAME else LONGEST_NAME
    return LONGEST_NAME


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


def read_at(descriptor: int, offset: int, length: int) -> bytes:
    """Safe for threads, and for forked processes, which share the file's position."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, length, offset)
    with _seeking:  # Windows, which does not fork
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, length)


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
    return path.rename(next(name for name in map(shortened, names) if not os.path.lexists(name)))


def is_temporary(path: Path) -> bool:
    return bool(TEMPORARY_NAME.fullmatch(path.name))


def clear_temporaries(folder: Path) -> None:
    """Remove what killed writers left. Only for a folder that nobody else is writing to."""
    for leftover in list(filter(is_temporary, folder.glob(".*"))):
        remove(leftover)
    clear_abandoned(folder)
