"""Pictures labelled by a table."""

import functools
import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward.engine.console import track
from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import tables
from onward.tasks.images.data.decode import is_picture
from onward.tasks.images.data.listing import SPLITS, Files, Listing, Picture, composed, split_named
from onward.tasks.images.data.tables import Columns, Row, read_sheets

log = logging.getLogger(__name__)
SAMPLE_ROWS = 500


class FileIndex:
    """Finds a file under `root` from its path, the end of its path, or either with no extension."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self.root = root
        self._files = set(files)
        self._depth = max((file.count("/") + 1 for file in files), default=1)
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for file in files:
            for cut, ending in enumerate(_endings(composed(file))):
                for key in {_key(ending), _key(_stem(ending))}:
                    self._by_ending[key].append(file)
                    if not cut:
                        self._by_path[key].append(file)
        # Thousands of files may share a name, and thousands of rows may ask for it.
        self._best = functools.cache(self._narrowed)

    def __contains__(self, cell: str) -> bool:
        return bool(self._candidates(_path(cell)))

    def matches(self, cell: str, split: str | None = None) -> list[str]:
        """The files that fit `cell` best. More than one means that it is ambiguous."""
        if cell in self._files:
            return [cell]
        path = _path(cell)
        choose = self._best if len(self._candidates(path)) > 1 else self._narrowed
        return choose(path, split)

    def _narrowed(self, path: str, split: str | None) -> list[str]:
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


@dataclass(frozen=True)
class LabelRow:
    row: int
    file: str
    label: str
    split: str | None = None
    group: str | None = None
    """Split and group are None where the table has no such column."""


def list_table(table: Path, root: Path, files: list[str], given: Columns) -> Listing:
    """List the pictures that `table` names among `files`, which are relative to `root`."""
    index = FileIndex(root, files)
    listing = Listing(Files(root), [])
    seen: dict[str, tuple[int, Picture]] = {}
    for entry in track(_entries(table, index, given), "Matching rows to files"):
        place = f"row {entry.row} of {table}"
        split = _split(entry, place)
        file = _file(entry, split, index, place)
        if file is None:
            listing.skipped[place] = f"no file {entry.file!r} under {root}"
        elif entry.label:
            picture = Picture(file, composed(entry.label), split, entry.group or None)
            first_row, first = seen.setdefault(file, (entry.row, picture))
            if first != picture:
                raise UserError(
                    f"Rows {first_row} and {entry.row} of {table} disagree about {file}.",
                    "Keep one of them: a picture has one label, one split and one group.",
                )
        elif (split or split_of(file)) != "test":  # a test set often comes without labels
            listing.skipped[place] = f"no label for {entry.file!r}"
    listing.pictures = _with_folder_splits([picture for _, picture in seen.values()])
    return listing


def _split(entry: LabelRow, place: str) -> str | None:
    if entry.split is None or not ((entry.file and entry.label) or entry.split):
        return None
    if split := split_named(entry.split):
        return split
    raise UserError(f"The split in {place} is {entry.split!r}.", suggest(entry.split, SPLITS))


def _file(entry: LabelRow, split: str | None, index: FileIndex, place: str) -> str | None:
    found = index.matches(entry.file, split)
    if len(found) > 1:
        raise UserError(
            f"{entry.file!r} in {place} could be {found[0]} or {found[1]}.",
            "Write the path in full, or set data.root to the folder that the table is about.",
        )
    return found[0] if found else None


def _with_folder_splits(pictures: list[Picture]) -> list[Picture]:
    """Without a split column, files that all lie in split folders keep those splits."""
    if not pictures or pictures[0].split:
        return pictures
    shared = len(posixpath.commonpath([posixpath.dirname(p.name) for p in pictures]))
    folders = [posixpath.dirname(p.name)[shared:].lstrip("/").partition("/")[0] for p in pictures]
    splits = list(map(split_named, folders))
    if None in splits:
        return pictures
    return [picture._replace(split=split) for picture, split in zip(pictures, splits, strict=True)]


def _entries(table: Path, index: FileIndex, given: Columns) -> Iterator[LabelRow]:
    header, rows = _header_and_body(_sheet(table, index), index, given)
    roles = _roles(header, rows, index, given, str(table))
    for number, cells in rows:
        filled = list(filter(None, cells))
        is_note = filled == cells[:1] and cells[0] not in index
        if is_note or cells == header[: len(cells)]:  # tables that were joined repeat their header
            continue
        used = {role: "".join(cells[column : column + 1]) for role, column in roles.items()}
        if any(cells[len(header) :]) or "\n" in "".join(used.values()):
            raise UserError(
                f"Row {number} of {table} does not fit: it has more than {len(header)} cells, "
                "or a line break inside one.",
                "Put quotation marks around a cell that holds the separator, and close them.",
            )
        yield LabelRow(number, **used)


def _sheet(table: Path, index: FileIndex) -> list[Row]:
    """The one sheet that names pictures."""
    sheets = {
        title: rows
        for title, rows in read_sheets(table).items()
        if any(_names_a_file(row, index) for row in rows[:SAMPLE_ROWS])
    }
    if not sheets:
        raise UserError(
            f"No row of {table} gives a file under {index.root} and a label.",
            "Set data.root to the folder that the table's file names are in. "
            "For pictures in class folders, set data.labels=null.",
        )
    if len(sheets) > 1:
        raise UserError(
            f"Several sheets of {table} name pictures: {', '.join(sheets)}.",
            "Put the labels on one sheet, with a split column if need be, and hide the others.",
        )
    return next(iter(sheets.values()))


def _names_a_file(row: Row, index: FileIndex) -> bool:
    cells = list(filter(None, row[1]))
    return len(cells) > 1 and any(cell in index for cell in cells)


def _header_and_body(
    rows: list[Row], index: FileIndex, given: Columns
) -> tuple[list[str], list[Row]]:
    """Titles may stand above the header, and there may be no header at all."""
    first = next(at for at, row in enumerate(rows) if _names_a_file(row, index))
    width = len(rows[first][1])

    def likeness(at: int) -> tuple[int, int, int]:
        cells = list(filter(None, rows[at][1]))
        known = sum(bool(tables.candidates(role, cells, given)) for role in tables.HEADERS)
        return known, len(cells), -at

    above = [at for at in range(first) if sum(map(bool, rows[at][1])) > 1]
    if not above:
        return [""] * max(len(cells) for _, cells in rows[first:][:SAMPLE_ROWS]), rows[first:]
    at = max(above, key=likeness)
    return rows[at][1] + [""] * (width - len(rows[at][1])), rows[at + 1 :]


def _roles(
    header: list[str], rows: list[Row], index: FileIndex, given: Columns, table: str
) -> dict[str, int]:
    padded = (cells + [""] * (len(header) - len(cells)) for _, cells in rows[:SAMPLE_ROWS])
    sample = [column[1:] for column in zip(header, *padded, strict=False)]
    roles = {"file": _file_column(header, sample, index, given, table)}
    for role in ("split", "group"):
        if (column := tables.find_column(role, header, given, table)) is not None:
            roles[role] = column
    free = [c for c in range(len(header)) if c not in roles.values() and any(sample[c])]
    if "split" not in roles:  # whatever its header, a column of nothing but splits is one
        splits = [c for c in free if all(map(split_named, filter(None, sample[c])))]
        if len(splits) == 1 < len(free):
            roles["split"] = free.pop(free.index(splits[0]))
    roles["label"] = tables.label_column(header, given, free, table)
    used = (f"{role} from column {c + 1} {header[c]}".strip() for role, c in roles.items())
    log.info("Reading %s: %s.", table, ", ".join(used))
    return roles


def _file_column(
    header: list[str], sample: list[tuple[str, ...]], index: FileIndex, given: Columns, table: str
) -> int:
    """The column of `sample` that names the most files; a fitting header comes first."""
    if given.get("file") is not None:
        return tables.find_column("file", header, given, table) or 0
    named = set(tables.candidates("file", header, given))
    scores = []
    for column in range(len(header)):
        cells = {cell for cell in set(sample[column]) if cell in index}
        # Row numbers fit files called 1.jpg, 2.jpg... by chance; names with letters do not.
        words = sum(not cell.isdecimal() for cell in cells)
        scores.append(
            (words > 0 and 2 * words > len(cells), bool(cells) and column in named, len(cells))
        )
    top = max(scores)
    best = [column for column, score in enumerate(scores) if score == top]
    pairs = {pair for c in best[1:] for pair in zip(sample[best[0]], sample[c], strict=True)}
    if any(index.matches(one) != index.matches(other) for one, other in pairs):
        raise tables.undecided("file", header, best, table)
    return best[0]
