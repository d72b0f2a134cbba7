"""The shape of a table of images: its sheet, its header, its rows, and the column of files."""

import re

from onward.engine.errors import UserError
from onward.tasks.images.data import columns
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.listing import Question
from onward.tasks.images.data.storage.volume import AnyPath
from onward.tasks.images.data.tables import Row, SpacedRows, read_sheets

SAMPLE_ROWS = 500
IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|bmp|gif|tiff?|heic)$", re.IGNORECASE)
REST = "rest of the line"


class NamesNoImage(UserError):
    """The file is not a table of these images."""


class NotATable(UserError):
    """The file cannot be read as a table of any kind."""


def read_sheet(
    path: AnyPath, index: FileIndex, given: Columns
) -> tuple[list[str], list[list[str]], list[int]]:
    """The header, the cells of each column, and the numbers of the rows."""
    rows = _image_sheet(path, index)
    header, body = _header_and_body(rows, index, given)
    if isinstance(rows, SpacedRows):
        header, body = _with_rest_of_line(header, body)
    kept = []
    for number, row in body:
        # An open quotation mark swallows the rows after it.
        long = "\n".join(cell for cell in row if "\n" in cell and cell not in index)
        runs_on = long and any(part in index for part in re.split("[,;\t|\n]", long)[1:])
        if runs_on or any(row[len(header) :]):
            raise UserError(
                f"Row {number} of {path} does not fit: it has more than {len(header)} cells, or "
                "runs on into the next row.",
                "Put quotation marks around a cell that holds the separator, and close them.",
            )
        is_note = len(header) > 1 and not any(row[1:]) and row[0] not in index
        if not is_note and row != header[: len(row)]:  # joined tables repeat their header
            kept.append((number, row + [""] * (len(header) - len(row))))
    cells = [[row[column] for _, row in kept] for column in range(len(header))]
    return header, cells, [number for number, _ in kept]


def _image_sheet(path: AnyPath, index: FileIndex) -> list[Row]:
    """The one sheet that names images."""
    try:
        stored = read_sheets(path)
    except UserError as error:
        raise NotATable(error.cause, error.fix) from error
    sheets = {t: rows for t, rows in stored.items() if _first_image_row(rows, index) is not None}
    if not sheets and all(len(rows) < 2 for rows in stored.values()):
        raise NamesNoImage(
            f"{path} has no rows of images.", "Write a file and its label on each row."
        )
    if not sheets:
        raise NamesNoImage(
            f"No row of {path} names a file under {index.root}.",
            "Set data.root to the folder that the table's file names are in.",
        )
    if len(sheets) > 1:
        raise UserError(
            f"Several sheets of {path} name images: {', '.join(sheets)}.",
            "Put the labels on one sheet, with a split column if need be, and hide the others.",
        )
    return next(iter(sheets.values()))


def _first_image_row(rows: list[Row], index: FileIndex) -> int | None:
    sample = [list(filter(None, cells)) for _, cells in rows[:SAMPLE_ROWS]]
    naming = [at for at, cells in enumerate(sample) if any(cell in index for cell in cells)]
    # In a table of several columns, a lone cell above the rest is a title or a count.
    is_title = len(naming) > 1 and len(sample[naming[0]]) == 1 < len(sample[naming[1]])
    return naming[is_title and naming[1] > naming[0] + 1] if naming else None


def _header_and_body(
    rows: list[Row], index: FileIndex, given: Columns
) -> tuple[list[str], list[Row]]:
    """Titles may stand above the header, and there may be no header at all."""
    first = _first_image_row(rows, index) or 0
    sample = (cells for _, cells in rows[first : first + SAMPLE_ROWS])
    widths = {max(at for at, cell in enumerate(cells, 1) if cell) for cells in sample}

    def likeness(at: int) -> tuple[int, int, int]:
        cells = list(filter(None, rows[at][1]))
        known = sum(bool(columns.headed(role, cells, given)) for role in columns.HEADERS)
        return known, len(cells), -at

    lost = [at for at in range(first) if any(map(IMAGE_NAME.search, rows[at][1]))]
    above = [at for at in range(first) if at not in lost and sum(map(bool, rows[at][1])) > 1]
    if not above:
        return [""] * max(widths), rows[min(lost, default=first) :]
    header = rows[at := max(above, key=likeness)][1]
    if widths == {len(header) + 1} and 0 not in columns.headed("file", header, given):
        header = ["", *header]  # R and CelebA give the first column no header
    elif not isinstance(rows, SpacedRows):
        header = header + [""] * (len(rows[first][1]) - len(header))
    return header, rows[at + 1 :]


def _with_rest_of_line(header: list[str], body: list[Row]) -> tuple[list[str], list[Row]]:
    """Where spaces part the cells, a label may have spaces too: `1025794 Cessna 172`."""
    if not any(header) and len(header) > 2 and {len(row) for _, row in body} == {len(header)}:
        return [*header, REST], [(number, [*row, " ".join(row[1:])]) for number, row in body]
    last = len(header := header if any(header) else header[:2]) - 1
    return header, [(number, [*row[:last], " ".join(row[last:])]) for number, row in body]


def file_column(
    header: list[str], sample: list[list[str]], index: FileIndex, given: Columns, path: AnyPath
) -> int:
    """The column of `sample` that names the most files; a fitting header comes first."""
    if given.get("file") is not None:
        return columns.find_column("file", header, given, path) or 0
    named, scores = columns.headed("file", header, given), []
    for column in range(len(header)):
        cells = {cell for cell in set(sample[column]) if cell in index}
        # Row numbers fit files called 1.jpg, 2.jpg... by chance; names with letters do not.
        words = sum(not cell.isdecimal() for cell in cells)
        scores.append((2 * words > len(cells), bool(cells) and column in named, len(cells)))
    best = [column for column, score in enumerate(scores) if score == max(scores)]
    pairs = {pair for c in best[1:] for pair in zip(sample[best[0]], sample[c], strict=True)}
    if any(index.matches(one) != index.matches(other) for one, other in pairs):
        raise columns.undecided("file", header, [[column] for column in best], path)
    for column, names in enumerate(sample) if not max(scores)[0] else ():
        if column != best[0] and 2 * sum(map(bool, map(IMAGE_NAME.search, names))) > len(names):
            raise Question(
                f"Column {column + 1} {header[column]} of {path} holds image names, such as "
                f"{max(names)!r}, but they are not the files under {index.root}.",
                "Set data.root to the folder of those images, unless the numbers name the files.",
                [{"data.columns.file": best[0] + 1}],
            )
    return best[0]
