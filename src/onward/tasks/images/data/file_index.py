"""Which file a table's cell means."""

import posixpath
from collections import defaultdict
from pathlib import Path

from onward.tasks.images.data.decode import is_picture
from onward.tasks.images.data.listing import composed, split_named


class FileIndex:
    """Finds a file under `root` from its path, the end of its path, or either with no extension."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self.root = root
        self._files = set(files)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for file in files:
            for ending in _endings(composed(file)):
                for key in {_key(ending), _key(_stem(ending))}:
                    self._by_ending[key].append(file)

    def __contains__(self, cell: str) -> bool:
        return bool(self._candidates(_path(cell)))

    def matches(self, cell: str, split: str | None = None) -> list[str]:
        """The files that fit `cell` best. More than one means that it is ambiguous."""
        if cell in self._files:
            return [cell]
        path = _path(cell)
        found = self._candidates(path)
        if _stem(posixpath.basename(path)).startswith("0"):
            # A spreadsheet turns 007 into 7, but never 7 into 007.
            name = posixpath.basename(path).casefold()
            found = [f for f in found if posixpath.basename(f).casefold().startswith(name)]
        preferences = (
            lambda file: is_picture(self.root / file),
            lambda file: split is not None and split_of(file) == split,
            lambda file: path in (composed(file), _stem(composed(file))),
            lambda file: path in _endings(composed(file)) + _endings(_stem(composed(file))),
        )
        for preferred in preferences:
            if len(found) > 1:
                found = list(filter(preferred, found)) or found
        return found

    def _candidates(self, path: str) -> list[str]:
        """The files that end with `path`; for a path from elsewhere, those that it ends with."""
        if found := self._by_ending.get(_key(path)):
            return found
        for ending in _endings(path)[1:]:
            key = _key(ending)
            whole = [f for f in self._by_ending.get(key, ()) if f.count("/") == key.count("/")]
            if whole:
                return whole
        return []


def split_of(file: str) -> str | None:
    """The split named by one of the folders that `file` is in."""
    return next(filter(None, map(split_named, file.split("/")[:-1])), None)


def _path(cell: str) -> str:
    return posixpath.normpath(composed(cell).replace("\\", "/"))


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def _key(path: str) -> str:
    """Windows ignores case, and a spreadsheet drops the leading zeros of a number."""
    folder, slash, name = path.casefold().rpartition("/")
    return folder + slash + ((name.lstrip("0") or "0") if name.isdecimal() else name)
