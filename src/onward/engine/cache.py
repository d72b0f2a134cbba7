"""A folder of cache entries that is kept under a size. Each entry is a folder of files.

A process that works on an entry holds `entry_lock`, or a `*.lock` file inside the entry.
"""

from contextlib import nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from onward.engine.files import remove


def entry_lock(entry: Path, timeout: float = -1) -> FileLock:
    """The lock on an entry, or on the unfinished folder that will become it."""
    return FileLock(entry.parent / f"{entry.name.lstrip('.').partition('.')[0]}.lock", timeout)


def make_room(allowed: int, keep: Path) -> None:
    """Shrink the entries beside `keep` to `allowed` bytes, the least recently used going first.

    What killed builders left goes too. A run that has mapped a deleted file keeps reading it.
    """
    found = []
    for entry in keep.parent.iterdir():
        with suppress(FileNotFoundError):  # another process is making room too
            if entry != keep and entry.is_dir():
                found.append((entry.stat().st_mtime_ns, entry, size_of(entry)))
    for _, entry, size in sorted(found, reverse=True):
        unfinished = entry.name.startswith(".")
        allowed -= 0 if unfinished else size
        if entry.name.startswith(f".{keep.name}."):
            remove(entry)  # the caller holds its lock
        elif unfinished or allowed < 0:
            _remove_unless_locked(entry)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _remove_unless_locked(entry: Path) -> None:
    lock = entry_lock(entry, timeout=0)
    held = lock if Path(lock.lock_file).exists() else nullcontext()
    with suppress(Timeout, FileNotFoundError), held:
        for inner in entry.glob("*.lock"):
            with FileLock(inner, timeout=0):
                pass
        remove(entry)
