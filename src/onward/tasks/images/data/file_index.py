"""Finding the file that a table's cell names."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from urllib.parse import unquote

from onward.tasks.images.data.decode import is_image
from onward.tasks.images.data.listing import composed, split_named
from onward.tasks.images.data.storage.volume import AnyPath, name_in
from onward.tasks.images.data.tables import SUFFIXES

NOTES = (*SUFFIXES, ".xml", ".md")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts it before each uploaded name


class FileIndex:
    """Finds a file under `root` from its path, the end of its path, or either with no extension."""

    def __init__(self, root: AnyPath, files: list[str], unwanted: Collection[str] = ()) -> None:
        self.root = root
        self._unwanted = unwanted
        self._files = set(files)
        self._depth = max((file.count("/") + 1 for file in files), default=1)
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for file in files:
            if file.lower().endswith(NOTES):  # or the header `severity` would name severity.csv
                continue
            for cut, ending in enumerate(_endings(composed(file))):
                for key in {_key(ending), _key(_stem(ending))}:
                    self._by_ending[key].append(file)
                    if not cut:
                        self._by_path[key].append(file)
        # Thousands of files may share a name, and thousands of rows may ask for it.
        self._best = functools.cache(self._narrowed)

    def __contains__(self, cell: str) -> bool:
        return bool(self._candidates(self._spelling(cell)))

    def within(self, folder: AnyPath) -> "FileIndex | None":
        """Of the files below `folder` alone, if that is a part of the root."""
        if not (inside := name_in(self.root, folder)):
            return None
        files = sorted(file for file in self._files if file.startswith(f"{inside}/"))
        return FileIndex(self.root, files, self._unwanted)

    def matches(self, cell: str, split: str | None = None) -> list[str]:
        """The files that fit `cell` best. More than one means that it is ambiguous."""
        if cell in self._files:
            return [cell]
        path = self._spelling(cell)
        choose = self._best if len(self._candidates(path)) > 1 else self._narrowed
        return choose(path, split)

    def _spelling(self, cell: str) -> str:
        """As it is written; or else the name that the file had before a tool uploaded it."""
        path = _path(cell)
        if self._candidates(path):
            return path
        folder, name = posixpath.split(_path(unquote(cell).partition("?d=")[2] or unquote(cell)))
        if UPLOAD_PREFIX.match(name) and "." in name and not self._candidates(name):
            return UPLOAD_PREFIX.sub("", name)
        return posixpath.join(folder, name)

    def _narrowed(self, path: str, split: str | None) -> list[str]:
        found = self._candidates(path)
        if _stem(posixpath.basename(path)).startswith("0"):
            # A spreadsheet turns 007 into 7, but never 7 into 007.
            name = posixpath.basename(path).casefold()
            found = [f for f in found if posixpath.basename(f).casefold().startswith(name)]
        preferences = (
            lambda file: is_image(self.root / file),
            lambda file: file not in self._unwanted,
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
        for ending in _endings("/".join(path.split("/")[-self._depth :])):
            if found := self._by_path.get(_key(ending)):
                return found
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
