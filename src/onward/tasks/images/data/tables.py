"""Reading tables as people save them."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import charset_normalizer

from onward.engine.errors import OnwardError, UserError, refuse_pipe
from onward.tasks.images.data.cells import INVISIBLE, as_cell, tidy
from onward.tasks.images.data.storage.volume import AnyPath

Row = tuple[int, list[str]]
"""A row's number as an editor shows it, and its cells."""
StoredRow = tuple[int, int, dict[int, str]]
"""A workbook row's number, its width, and the text in each column (from 1) that has any."""

MAX_BYTES = 2_000_000_000
MAX_CELLS = 50_000_000  # of a workbook, which stores its blank cells at no cost
SMALLER = "Keep only the rows and columns that are needed. Class folders need no table."
ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
DELIMITERS = ",;\t|"
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


class SpacedRows(list[Row]):
    """Rows whose cells were parted by spaces, so that one value may lie in several cells."""


def read_sheets(path: AnyPath) -> dict[str, list[Row]]:
    """The rows that are not blank, as text, of each sheet. A text file is one sheet."""
    try:
        if isinstance(path, Path):
            refuse_pipe(path)
        _require_at_most(MAX_BYTES, path.stat().st_size, "bytes", path)
        content = path.read_bytes()
        if content.startswith(b"PK\x03\x04"):
            return _workbook(content, path)
        if content.startswith(b"PAR1"):
            from onward.tasks.images.data.parquet import read_records

            return {path.name: _from_records(enumerate(read_records(path), 1))}
        text = _text(content, path)
        parse = _json if re.match(r'\s*(\[\s*)?(\{\s*"|\[\s*"|\])', text) else _delimited
        return {path.name: parse(text, path)}
    except OSError as error:
        raise UserError(
            f"The table {path} cannot be read: {error.strerror}.",
            "Set data.labels to a CSV, TSV, xlsx, JSON or Parquet file.",
        ) from error
    except MemoryError as error:
        raise OnwardError(f"There is not enough memory to read {path}.", SMALLER) from error


def _require_at_most(limit: int, count: int, unit: str, path: AnyPath) -> None:
    if count > limit:
        raise UserError(f"{path} is over the limit for a table: {limit:,} {unit}.", SMALLER)


def _text(content: bytes, path: AnyPath) -> str:
    """With more encodings to choose from, short tables are misread: `crème` becomes `crčme`.

    The library's own ranking misreads `€5`, so UTF-8 and then Windows-1252 go first.
    """
    readings = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1)
    ranked = sorted(
        readings, key=lambda r: [e not in r.could_be_from_charset for e in ENCODINGS[:2]]
    )
    if (text := next((str(one) for one in ranked if "\0" not in str(one)), None)) is None:
        raise UserError(
            f"{path} is neither an xlsx workbook nor text in UTF-8, UTF-16 or Windows-1252.",
            "Save it as xlsx or as CSV UTF-8.",
        )
    return text


def _json(text: str, path: AnyPath) -> list[Row]:
    """An array of objects or of rows, an object from files to labels, or an object on each line."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        whole = json.loads(text.translate(INVISIBLE))
        if isinstance(whole, dict) and len(whole) > 1 and "." in next(iter(whole)):
            whole = list(map(list, whole.items()))
        if isinstance(whole, list) and all(isinstance(row, list) for row in whole):
            return [(n, list(map(as_cell, row))) for n, row in enumerate(whole, 1) if any(row)]
        return _from_records(enumerate(whole if isinstance(whole, list) else [whole], 1))
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.translate(INVISIBLE).strip():
                records.append((number, {**json.loads(line)}))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                f"Line {number} of {path} is not a JSON object.",
                'Write one object a line, such as {"file_name": "1.jpg", "label": "cat"}.',
            ) from error
    return _from_records(records)


def _from_records(numbered: Iterable[tuple[int, dict[str, Any]]]) -> list[Row]:
    records = list(numbered)
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [as_cell(record.get(key)) for key in header]) for number, record in records]
    return [row for row in [(0, header), *rows] if any(row[1])]


def _list_file(text: str) -> list[Row]:
    """Cells between spaces. A file's name may have spaces too: it ends at its extension."""
    rows = SpacedRows()
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if (line := tidy(line)) and not line.startswith("#"):
            named = re.match(r"(\D.*?\.[A-Za-z]{3,4})( .*|$)", line)
            rows.append((number, [named[1], *named[2].split()] if named else line.split()))
    return rows


def _delimited(text: str, path: AnyPath) -> list[Row]:
    start = text[:65536]  # csv.Sniffer fails on titles, footers and commas inside labels
    delimiter = max(DELIMITERS, key=lambda candidate: _regularity(start, candidate))
    if not _regularity(start, delimiter)[0] or _is_list_file(start, delimiter):
        return _list_file(text)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows, number = [], 1
    try:
        for cells in reader:
            rows.append((number, [cell and tidy(cell) for cell in cells]))
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Row {number} of {path} cannot be read: {error}.",
            "Look there for a quotation mark that is never closed.",
        ) from error
    return [row for row in rows if any(row[1])]


def _is_list_file(text: str, delimiter: str) -> bool:
    """Whether most lines have a space after a file's name, before any `delimiter`."""
    firsts = [line.partition(delimiter)[0].strip() for line in text.splitlines() if line.strip()]
    spaced = sum(bool(re.search(r"\.[A-Za-z]{3,4} +[^.]+$", first)) for first in firsts)
    lacking = sum(delimiter not in line and " " in line.strip() for line in text.splitlines())
    return 2 * spaced > len(firsts) or 10 * lacking > 9 * len(firsts)


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many rows `delimiter` cuts into the same number of cells; then, the rarer one wins."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    widths = [len(cells) for cells in reader if len(cells) > 1]
    return max(map(widths.count, set(widths)), default=0), DELIMITERS.index(delimiter)


def _workbook(content: bytes, path: AnyPath) -> dict[str, list[Row]]:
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


def _filled_in(sheets: dict[str, list[StoredRow]], path: AnyPath) -> dict[str, list[Row]]:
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
        return "" if value is None else tidy(str(value))
    return str(int(value)).zfill(len(re.sub(r".*[^0].*", "", cell.number_format)))
