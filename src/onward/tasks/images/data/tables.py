"""Reading tables as people save them, and telling which column is which."""

import codecs
import csv
import io
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.engine.errors import OnwardError, UserError, refuse_pipe, suggest
from onward.engine.text import FORMULA_STARTS

Row = tuple[int, list[str]]
"""A row's number as an editor shows it, and its cells."""
StoredRow = tuple[int, int, dict[int, str]]
"""A workbook row's number, its width, and the text in each column (from 1) that has any."""

MAX_BYTES = 2_000_000_000
MAX_CELLS = 50_000_000  # of a workbook, which stores its blank cells at no cost
SMALLER = "Keep only the rows and columns that are needed. Class folders need no table."
DELIMITERS = ",;\t|"
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
Columns = Mapping[str, str | int | None]
"""For each role, the header or the number (from 1) that the user gave."""

HEADERS = {
    "file": "file filename filepath path image imagename imagepath imagefile imagefilename imageid "
    "img imgname imgpath imgid picture photo fname name id",
    "label": "label labels labelname class classes classname category target",
    "split": "split set subset partition dataset",
    "group": "group groupid",
}


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """The rows that are not blank, as text, of each sheet. A text file is one sheet."""
    try:
        refuse_pipe(path)
        _require_at_most(MAX_BYTES, path.stat().st_size, "bytes", path)
        content = path.read_bytes()
        if content.startswith(b"PK\x03\x04"):
            return _workbook(content, path)
        return {path.name: _delimited(_text(content, path), path)}
    except OSError as error:
        raise UserError(
            f"The table {path} cannot be read: {error.strerror}.",
            "Set data.labels to a CSV, TSV or xlsx file.",
        ) from error
    except MemoryError as error:
        raise OnwardError(f"There is not enough memory to read {path}.", SMALLER) from error


def _require_at_most(limit: int, count: int, unit: str, path: Path) -> None:
    if count > limit:
        raise UserError(f"{path} is over the limit for a table: {limit:,} {unit}.", SMALLER)


def _text(content: bytes, path: Path) -> str:
    """By fixed rules: detectors misread short tables, turning `crème` into `crčme`."""
    for encoding in _encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise UserError(
        f"{path} is neither an xlsx workbook nor text in UTF-8, UTF-16 or Windows-1252.",
        "Save it as xlsx or as CSV UTF-8.",
    )


def _encodings(content: bytes) -> list[str]:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if b"\0" in content[:2]:  # UTF-16 without its mark
        return ["utf-16-le" if content[0] else "utf-16-be"]
    return ["utf-8-sig"] if content.startswith(codecs.BOM_UTF8) else ["utf-8", "cp1252"]


def _delimited(text: str, path: Path) -> list[Row]:
    start = text[:65536]  # csv.Sniffer fails on titles, footers and commas inside labels
    delimiter = max(DELIMITERS, key=lambda candidate: _regularity(start, candidate))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows, number = [], 1
    try:
        for cells in reader:
            rows.append((number, [cell and _tidy(cell) for cell in cells]))
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Row {number} of {path} cannot be read: {error}.",
            "Look there for a quotation mark that is never closed.",
        ) from error
    return [row for row in rows if any(row[1])]


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many rows `delimiter` cuts into the same number of cells; then, the rarer one wins."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    widths = [len(cells) for cells in reader if len(cells) > 1]
    return max(map(widths.count, set(widths)), default=0), DELIMITERS.index(delimiter)


def _workbook(content: bytes, path: Path) -> dict[str, list[Row]]:
    import openpyxl

    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        _require_at_most(MAX_BYTES, unpacked, "bytes unpacked", path)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return _filled_in({sheet.title: list(_stored_rows(sheet)) for sheet in visible}, path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # zip, XML and openpyxl's own errors share no base
        raise UserError(
            f"{path} is not a readable xlsx workbook ({error}).",
            "Save it again as xlsx or as CSV UTF-8.",
        ) from error


def _stored_rows(sheet: Any) -> Iterator[StoredRow]:
    """By openpyxl's private parser: `iter_rows` makes up every cell before a far, styled one."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    dates = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as source:
        for number, cells in WorkSheetParser(source, sheet._shared_strings, True, *dates).parse():
            shown = {cell["column"]: _shown(ReadOnlyCell(sheet, **cell)) for cell in cells}
            if texts := {column: text for column, text in shown.items() if text}:
                yield number, max(shown), texts


def _filled_in(sheets: dict[str, list[StoredRow]], path: Path) -> dict[str, list[Row]]:
    """With their blank cells, except in the columns beyond a sheet's last value."""
    filled: dict[str, list[Row]] = {title: [] for title in sheets}
    count = 0
    for title, rows in sheets.items():
        widest = max((max(texts) for _, _, texts in rows), default=0)
        count += sum(min(width, widest) for _, width, _ in rows)
        _require_at_most(MAX_CELLS, count, "cells", path)
        for number, width, texts in rows:
            cells = [""] * min(width, widest)
            for column, text in texts.items():
                cells[column - 1] = text
            filled[title].append((number, cells))
    return filled


def _shown(cell: Any) -> str:
    """A cell as its author saw it: 7 is not 7.0, and is 007 under the format 000."""
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        return "" if value is None else _tidy(str(value))
    return str(int(value)).zfill(len(re.sub(r".*[^0].*", "", cell.number_format)))


def _tidy(cell: str) -> str:
    cell = cell.translate(INVISIBLE).strip()
    if cell.startswith('="') and cell.endswith('"'):  # how exports protect leading zeros
        return cell[2:-1]
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


def plain(header: object) -> str:
    """A header without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(header).casefold())


def candidates(role: str, header: Sequence[str], given: Columns) -> list[int]:
    """The columns whose header fits `role`. One that the user gave another role does not."""
    if given.get(role) is None:
        taken = {plain(name) for name in given.values() if name is not None}
        names = set(HEADERS[role].split()) - taken
    else:
        names = {plain(given[role])}
    return [column for column, name in enumerate(header) if plain(name) in names]


def find_column(role: str, header: Sequence[str], given: Columns, table: str) -> int | None:
    """The one column for `role`, if there is one."""
    found, wanted = candidates(role, header, given), given.get(role)
    if not found and isinstance(wanted, int) and 1 <= wanted <= len(header):
        return wanted - 1
    if not found and wanted is not None:
        raise UserError(
            f"data.columns.{role}={wanted} is not a column of {table}.",
            suggest(wanted, filter(None, header)) if any(header) else "Give the column's number.",
        )
    if len(found) > 1:
        raise undecided(role, header, found, table)
    return found[0] if found else None


def label_column(header: Sequence[str], given: Columns, free: list[int], table: str) -> int:
    """The column headed as labels, or else the only one that is `free` of another role."""
    column = find_column("label", header, given, table)
    if column is None and len(free) != 1:
        raise undecided("label", header, free, table)
    return free[0] if column is None else column


def undecided(role: str, header: Sequence[str], columns: list[int], table: str) -> UserError:
    names = ", ".join(f"{column + 1} {header[column]}".strip() for column in columns)
    choices = f"it could be any of columns {names}" if columns else "no column is left for it"
    return UserError(
        f"The {role} column of {table} is not clear: {choices}.",
        f"Give its header or its number: data.columns.{role}=...",
    )
