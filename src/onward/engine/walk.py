"""Every file under a folder that a person meant to put there."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward.engine.errors import UserError

Identity = tuple[int, int]

MAX_DEPTH = 100
MAX_VISITS = 1000
"""To one folder. Folders that link to each other multiply the paths without ever looping."""
JUNK = {
    *("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"),
    *("$recycle.bin", "system volume information", "lost+found"),
}
IGNORED = re.compile(rf"/(\.|({'|'.join(map(re.escape, sorted(JUNK)))})(/|$))")


def is_ignored(name: str) -> bool:
    """Whether a walk would pass over this path from its root."""
    return bool(IGNORED.search(f"/{name.lower()}"))


def walk_files(root: Path) -> Iterator[Path]:
    """The files under `root`, in the order of their paths as text."""
    return (root / name for name in walk_names(root))


def walk_names(root: Path) -> Iterator[str]:
    """As `walk_files`, relative to `root` and with forward slashes."""
    above = {_identity(folder) for folder in (root, *root.resolve().parents)}
    visits: Counter[Identity] = Counter()

    def walk(prefix: str, above: set[Identity]) -> Iterator[str]:
        for name in _entries(root / prefix):
            path = prefix + name
            if not name.endswith("/"):
                yield path
            elif (identity := _identity(root / path)) not in above:  # a link upwards is a loop
                visits[identity] += 1
                _require_within_limits(root, path.split("/")[:-1], visits[identity])
                yield from walk(path, above | {identity})

    return walk("", above)


def walk_folders(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk`, with a limit on depth in place of a RecursionError."""
    for folder, subfolders, files in os.walk(root):
        _require_within_limits(root, Path(folder).relative_to(root).parts)
        yield folder, subfolders, files


def _require_within_limits(root: Path, parts: Sequence[str], visits: int = 1) -> None:
    if len(parts) > MAX_DEPTH:
        raise UserError(
            f"{root.joinpath(*parts[:3])} goes on to more than {MAX_DEPTH} nested "
            f"folders below {root}, which is the limit.",
            "Move the files nearer to the top, or move that folder elsewhere.",
        )
    if visits > MAX_VISITS:
        raise UserError(
            f"Links under {root} lead to {root.joinpath(*parts).resolve()} in more than "
            f"{MAX_VISITS:,} ways, which is the limit.",
            "Remove the links between its folders.",
        )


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
        raise _unlistable(folder, error) from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, which the decoder will report
        return False


def _identity(folder: Path) -> Identity:
    try:
        status = folder.stat()
    except OSError as error:  # such as a path that is too long
        raise _unlistable(folder, error) from error
    return status.st_dev, status.st_ino


def _unlistable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"The folder {folder} cannot be listed: {error.strerror}.",
        "Make it readable, or move it out of the data.",
    )
