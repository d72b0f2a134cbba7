"""Cache entries: which are Onward's, whether they are intact, and keeping them under a size.

An entry is a folder. A process that works on one holds `entry_lock`, or a `*.lock` file inside it.
"""

import logging
import os
import shutil
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from filelock import FileLock, Timeout

from onward.engine.files import TEMPORARY_SUFFIX, checksum, is_temporary, remove

log = logging.getLogger(__name__)
MARK = ".made-by-onward"
SEAL_SIZE = 4
DISK_RESERVE = 2 * 10**9
"""Left free for checkpoints."""


class Entry:
    """An entry that is in use. Others of this process leave it the room that it has claimed.

    So whichever claims first is served first, and a later one may get nothing.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        """`limit` bounds all the entries beside it together."""
        self.folder, self.limit, self.claimed = folder, limit, 0
        self._is_full = not limit
        _in_use.add(self)

    def claim(self, size: int) -> bool:
        """Evict unused entries until this one can have `size` bytes. It may get fewer."""
        if size <= self.claimed or self._is_full:
            return size <= self.claimed
        beside = [e for e in list(_in_use) if e.folder.parent == self.folder.parent]
        others = {e.folder: e.claimed for e in beside if e.claimed and e.folder != self.folder}
        free = max(0, self.limit - sum(others.values()))
        try:
            create_entry(self.folder)
            mark_used(self.folder)
            make_room(free - min(size, free), self.folder, spared=others)
            disk = shutil.disk_usage(self.folder).free - DISK_RESERVE
            self.claimed = min(
                size, free, size if size <= disk else max(disk, 0) + size_of(self.folder)
            )
        except OSError as error:
            self.warn_unusable(error)
        self._is_full = self.claimed < size
        return not self._is_full

    def grow(self, size: int) -> bool:
        """`claim` in large steps, as each one measures the cache."""
        return size <= self.claimed or self.claim(size + size // 4) or size <= self.claimed

    def warn_unusable(self, error: OSError) -> None:
        log.warning("No cache in %s: %s. ONWARD_CACHE moves it.", self.folder.parent, error)

    def lock(self) -> FileLock:
        return entry_lock(self.folder)

    def discard(self) -> None:
        self.claimed = 0
        if is_ours(self.folder):
            shutil.rmtree(self.folder, ignore_errors=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _in_use.add(self)


_in_use: WeakSet[Entry] = WeakSet()


def create_entry(folder: Path) -> None:
    """Make `folder` and mark it as Onward's. One that is there already may be the user's."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        folder.mkdir()
        (folder / MARK).touch()


def is_ours(entry: Path) -> bool:
    """The cache may share its folders with the user's data, so nothing else is ever deleted."""
    if entry.is_symlink() or not os.access(entry, os.R_OK | os.X_OK) or not entry.is_dir():
        return False
    return is_temporary(entry) or (entry / MARK).exists()


def seal(path: Path) -> None:
    """Append the file's CRC-32 to it."""
    with path.open("a+b") as file:
        file.write(checksum(file, path.stat().st_size).to_bytes(SEAL_SIZE))


def is_intact(path: Path) -> bool:
    """Whether a sealed file is there, and has the bytes that were written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return checksum(file, path.stat().st_size - SEAL_SIZE).to_bytes(SEAL_SIZE) == file.read()
    return False


def warn_of_damage(path: Path | str) -> None:
    log.warning("The cached file %s is damaged, so it is made again.", path)


def entry_lock(entry: Path, timeout: float = -1) -> FileLock:
    """The lock on an entry, or on the unfinished folder that will become it."""
    return FileLock(entry.parent / f"{entry.name.lstrip('.').partition('.')[0]}.lock", timeout)


def make_room(allowed: int, keep: Path, spared: Collection[Path] = ()) -> None:
    """Shrink the entries beside `keep` to `allowed` bytes, the least recently used going first.

    What killed builders left goes too. A run that has mapped a deleted file keeps reading it.
    """
    found = []
    for entry in keep.parent.iterdir():
        with suppress(FileNotFoundError):  # another process is making room too
            if entry != keep and entry not in spared and is_ours(entry):
                found.append((entry.stat().st_mtime_ns, entry, size_of(entry)))
    for _, entry, size in sorted(found, reverse=True):
        unfinished = is_temporary(entry)
        allowed -= 0 if unfinished else size
        if entry.name.startswith(f".{keep.name}."):
            remove(entry)  # the caller holds its lock
        elif unfinished or allowed < 0:
            remove_unless_locked(entry)


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # some mounts refuse; the entry then only seems older
        os.utime(entry)


def size_of(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # its user is making room in it
            size += path.stat().st_size * path.is_file()
    return size


def remove_unless_locked(entry: Path) -> None:
    lock = entry_lock(entry, timeout=0)
    held = lock if Path(lock.lock_file).exists() else nullcontext()
    with suppress(Timeout, FileNotFoundError), held:
        for inner in entry.glob("*.lock"):
            with FileLock(inner, timeout=0):
                pass
        # Renamed first, so that a kill cannot leave half of an entry looking like all of it.
        remove(entry.rename(entry.with_name(f".{entry.name}.{os.getpid()}{TEMPORARY_SUFFIX}")))
