"""Every file under a folder that a person meant to put there."""

import os
from collections.abc import Iterator
from pathlib import Path

from onward.engine.errors import UserError

JUNK = {
    *("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"),
    *("$recycle.bin", "system volume information", "lost+found"),
}


def walk_files(root: Path) -> Iterator[Path]:
    """The files under `root`, in the order of their paths as text."""
    return (root / name for name in walk_names(root))


def walk_names(root: Path) -> Iterator[str]:
    """As `walk_files`, relative to `root` and with forward slashes."""
    above = {_identity(folder) for folder in (root, *root.resolve().parents)}
    return _walk(root, "", above)


def _walk(folder: Path, prefix: str, above: set[tuple[int, int]]) -> Iterator[str]:
    for name in _entries(folder):
        if not name.endswith("/"):
            yield prefix + name
        elif (identity := _identity(folder / name)) not in above:  # a link upwards is a loop
            yield from _walk(folder / name, prefix + name, above | {identity})


def _entries(folder: Path) -> list[str]:
    """Sorted names, those of folders ending in a slash."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                entry.name + "/" * _is_folder(entry)
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in JUNK
            )
    except OSError as error:
        raise UserError(
            f"The folder {folder} cannot be listed: {error.strerror}.",
            "Make it readable, or move it out of the data.",
        ) from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, which the decoder will report
        return False


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
