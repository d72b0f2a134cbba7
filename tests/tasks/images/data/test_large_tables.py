"""Work is counted in lines of Python, which does not depend on the machine's load."""

import os
import sys

import openpyxl
import pytest
from openpyxl.styles import Font

from onward.engine.errors import UserError
from onward.tasks.images.data import tables
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.sources import list_images
from onward.tasks.images.data.tables import read_sheets
from onward.tasks.images.model.weights import read_weights
from tests.tasks.images.data.building import list_table

XFD, LAST_ROW = 16_384, 1_048_576


def counted(function, *arguments):
    lines, before = 0, sys.gettrace()

    def count(frame, *_):
        nonlocal lines
        lines += "charset_normalizer" not in frame.f_code.co_filename  # it reads a bounded sample
        return count

    sys.settrace(count)
    try:
        result = function(*arguments)
    finally:
        sys.settrace(before)
    return result, lines


@pytest.mark.parametrize(
    ("header", "row", "found", "missed"),
    [
        ("file,label", "p{n}/7.png,a\ngone{n}/7.png,a", 400, 400),
        ("file,label", "p{n}/7.png,a\n007,a", 400, 400),
        ("file,label,split", "7,a,train", 1, 0),
        ("one,other,label,split", "7,7.png,a,train", 1, 0),
    ],
    ids=["missing folders", "leading zeros", "settled by the split", "two file columns"],
)
def test_matching_is_linear_when_files_share_a_name(tmp_path, header, row, found, missed):
    table, work = tmp_path / "labels.csv", []
    for count in (100, 400):
        files = [f"p{n}/7.png" for n in range(count)] + ["train/7.png"]
        table.write_text("\n".join([header, *(row.format(n=n) for n in range(count))]))
        listing, lines = counted(list_table, table, tmp_path, files)
        work.append(lines)
    assert (len(listing.images), len(listing.skipped)) == (found, missed)
    assert work[1] < 4.4 * work[0]


def test_the_work_on_a_path_is_bounded_by_the_depth_of_the_files(tmp_path):
    table, work = tmp_path / "labels.csv", []
    for depth in (10, 10_000):
        table.write_text(f"file,label\n{'a/' * depth}b/c.png,cat")
        listing, lines = counted(list_table, table, tmp_path, ["b/c.png"])
        assert listing.images == [ImageRecord("b/c.png", "cat")]
        work.append(lines)
    assert work[1] <= work[0]


def workbook(path, styled=(), notes=()):
    book = openpyxl.Workbook()
    for row in [["file", "label"], *([f"{n}.png", "cat"] for n in range(20))]:
        book.active.append(row)
    for place in styled:
        book.active.cell(*place).font = Font(bold=True)
    for place in notes:
        book.active.cell(*place, "note")
    book.save(path)
    return path


@pytest.mark.parametrize(
    "styled", [[(row, XFD) for row in range(1, 22)], [(LAST_ROW, 1)], [(LAST_ROW, XFD)]]
)
def test_far_styled_cells_cost_no_more_than_near_ones(tmp_path, styled):
    near = [(min(row, 22), min(column, 3)) for row, column in styled]
    expected, usual = counted(read_sheets, workbook(tmp_path / "near.xlsx", near))
    sheets, lines = counted(read_sheets, workbook(tmp_path / "far.xlsx", styled))
    assert sheets == expected and sheets["Sheet"][-1] == (21, ["19.png", "cat"])
    assert lines < 1.1 * usual


def test_a_note_may_stand_under_a_blank_styled_header(tmp_path):
    table = workbook(tmp_path / "labels.xlsx", styled=[(1, XFD)], notes=[(9, 3)])
    assert len(list_table(table, tmp_path, [f"{n}.png" for n in range(20)]).images) == 20


def sparse(path):
    path.touch()
    os.truncate(path, 50 * 10**9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "a pipe or a device"),
        (lambda path: path.symlink_to("/dev/zero"), "a pipe or a device"),
        (sparse, "2,000,000,000 bytes"),
        (lambda path: workbook(path, notes=[(n, XFD) for n in range(1, 3100)]), "50,000,000 cells"),
    ],
    ids=["pipe", "device", "bytes", "cells"],
)
def test_a_table_beyond_the_limits_is_refused(tmp_path, make, message):
    make(table := tmp_path / "labels")
    with pytest.raises(UserError, match=f"labels is .*{message}"):
        list_images(None, table)
    table.unlink()


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    table = workbook(tmp_path / "labels.xlsx")
    monkeypatch.setattr(tables, "MAX_BYTES", table.stat().st_size)
    with pytest.raises(UserError, match="bytes unpacked"):
        read_sheets(table)


def test_a_pipe_is_no_parquet_file(tmp_path):
    os.mkfifo(tmp_path / "train.parquet")
    with pytest.raises(UserError, match=r"train\.parquet is a pipe"):
        list_images(tmp_path)


def test_a_pipe_is_no_weights_file(tmp_path):
    os.mkfifo(tmp_path / "weights.pt")
    with pytest.raises(UserError, match=r"weights\.pt is a pipe"):
        read_weights(tmp_path / "weights.pt")
