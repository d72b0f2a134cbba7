"""Finding, in a table as it was saved, the sheet, the header and the column that name pictures."""

import re
from pathlib import Path

from onward.engine.errors import UserError
from onward.tasks.images.data import columns
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.tables import Row, read_sheets

SAMPLE_ROWS = 500
PICTURE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|bmp|gif|tiff?|heic)$", re.IGNORECASE)


class NamesNoPicture(UserError):
    """The file is not a table of these pictures."""


def picture_sheet(table: Path, index: FileIndex) -> list[Row]:
    """The one sheet that names pictures."""
    sheets = {
        title: rows
        for title, rows in read_sheets(table).items()
        if any(_names_a_file(row, index) for row in rows[:SAMPLE_ROWS])
    }
    if not sheets:
        raise NamesNoPicture(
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


def header_and_body(
    rows: list[Row], index: FileIndex, given: Columns
) -> tuple[list[str], list[Row]]:
    """Titles may stand above the header, and there may be no header at all."""
    first = next(at for at, row in enumerate(rows) if _names_a_file(row, index))
    width = len(rows[first][1])

    def likeness(at: int) -> tuple[int, int, int]:
        cells = list(filter(None, rows[at][1]))
        known = sum(bool(columns.candidates(role, cells, given)) for role in columns.HEADERS)
        return known, len(cells), -at

    above = [at for at in range(first) if sum(map(bool, rows[at][1])) > 1]
    if not above:
        return [""] * max(len(cells) for _, cells in rows[first:][:SAMPLE_ROWS]), rows[first:]
    at = max(above, key=likeness)
    return rows[at][1] + [""] * (width - len(rows[at][1])), rows[at + 1 :]


def file_column(
    header: list[str], sample: list[tuple[str, ...]], index: FileIndex, given: Columns, table: str
) -> int:
    """The column of `sample` that names the most files; a fitting header comes first."""
    if given.get("file") is not None:
        return columns.find_column("file", header, given, table) or 0
    named = set(columns.candidates("file", header, given))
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
        raise columns.undecided("file", header, best, table)
    _refuse_chance_match(header, sample, index, best[0], table)
    return best[0]


def _refuse_chance_match(
    header: list[str], sample: list[tuple[str, ...]], index: FileIndex, chosen: int, table: str
) -> None:
    """Numbers are not taken for files while a column of picture names says otherwise."""
    numbers = sample[chosen]
    if not all(cell.isdecimal() for cell in numbers if cell in index):
        return
    for column, cells in enumerate(sample):
        if column != chosen and 2 * sum(map(bool, map(PICTURE_NAME.search, cells))) > len(cells):
            raise UserError(
                f"Column {column + 1} {header[column]} of {table} holds picture names, such as "
                f"{max(cells)!r}, but they are not the files under {index.root}.",
                "Set data.root to the folder of those pictures. If the numbers in column "
                f"{chosen + 1} are the files' names, set data.columns.file={chosen + 1}.",
            )
