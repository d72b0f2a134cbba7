import csv
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.engine.errors import UserError
from onward.engine.text import as_text
from onward.tasks.images.data.sources import list_images
from tests.tasks.images.data.building import build, list_table, write

FILES = ("img/007.png", "img/010.png", "img/café.png")
EXPECTED = dict(zip(FILES, ("NA", "01", "thé"), strict=True))
CLEAN = "file,label\nimg/007.png,NA\nimg/010.png,01\nimg/café.png,thé\n"


def read(root, content, files=FILES, **columns):
    table = write(root, *files) / "labels.csv"
    table.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list_images(None, table, columns=columns)


def labels(listing):
    return {image.name: image.label for image in listing.images}


FORMS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "titles": "Survey, spring\nsep=,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n,\n\n"),
    "header case": CLEAN.replace("file,label", "Image ID,CLASS"),
    "unknown headers": CLEAN.replace("file,label", "Bild,Art"),
    "no header": CLEAN.replace("file,label\n", ""),
    "footer": CLEAN + "\nExported on Monday\n",
    "joined": CLEAN + CLEAN,
    "ids": CLEAN.replace("img/", "").replace(".png", ""),
    "ids without their zeros": CLEAN.replace("img/007.png", "7").replace("img/010.png", "10"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "another machine": CLEAN.replace("img/", "C:\\Users\\me\\IMG\\"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "a JSON array": json.dumps(
        [{"file": file, "label": label} for file, label in EXPECTED.items()]
    ),
    "a JSON object": json.dumps(EXPECTED, indent=2),
    "no header for the files": "label,place\n007,NA,a\n010,01,b\ncafé,thé,c\n",
    "row numbers": "id,label,filename\n10,NA,007.png\n7,01,010.png\n3,thé,café.png\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_one(root, form):
    listing = read(root, FORMS[form])
    assert (labels(listing), listing.skipped) == (EXPECTED, {})


def test_a_workbook_is_read_as_it_is_shown(root):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "none"])
    sheet = book.create_sheet("labels")
    for row in (["Title"], [], ["ID", "Label"], [7, "NA"], [10.0, 1], ["café", "thé"]):
        sheet.append(row)
    sheet["B5"].number_format = "00"
    book.save(content := io.BytesIO())
    assert labels(read(root, content.getvalue())) == EXPECTED
    book.copy_worksheet(sheet)
    book.save(content := io.BytesIO())
    with pytest.raises(UserError, match="Several sheets"):
        read(root, content.getvalue())


def test_columns_can_be_named_or_numbered(root):
    content = "pic,kind,place\nimg/007.png,cat,Oslo\n"
    with pytest.raises(UserError, match=r"(?s)2 kind, 3 place.*data\.columns\.label"):
        read(root, content)
    assert labels(read(root, content, label="Place")) == {"img/007.png": "Oslo"}
    assert read(root, content, label=2, group="place").images[0][1:4] == ("cat", None, "Oslo")
    with pytest.raises(UserError, match="Did you mean kind"):
        read(root, content, label="knid")


def test_rows_that_cannot_be_used_are_named(root):
    listing = read(root, "file,label\ngone.png,cat\n007.png,cat\n010.png,\n0007,dog\n")
    assert labels(listing) == {"img/007.png": "cat"}
    places = [place.split(" of ")[0] for place in listing.skipped]
    assert places == ["row 2", "row 5", str(root / "img/010.png")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\n007,cat\n007.png,dog\n", "Rows 2 and 3 .* disagree about img/007.png"),
        ("file,label,split\n007,cat,trian\n", r"(?s)row 2 .*Did you mean train"),
        ("file,label,split\n007,cat,train\n010,cat,\n", "row 3"),
        ("file,label\n007,cat\n010,cat, tabby\n", "Row 3 .* does not fit"),
        ('file,label\n007,"cat\n010,dog\n', "Row 2 .* does not fit"),
        ("file,label,class\n007,cat,dog\n", "label column .* not clear"),
        ("file,label\nx.png,cat\n", "No row of"),
        ("file,label\n", "has no rows"),
        ("file,label\n007,\n010,\n", "label column .* is empty"),
        ("file,taken\n007,2024-01-02\n010,2024-01-02\n", "no column could be it"),
        ("file,label,split\n007,cat,train\n007,cat,val\n", "Rows 2 and 3 .* disagree"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\0", "Save it as xlsx"),
        (b"PK\x03\x04cut", "not a readable xlsx"),
    ],
)
def test_ambiguous_tables_are_refused(root, content, message):
    with pytest.raises(UserError, match=message):
        read(root, content)


def test_a_name_in_two_folders_needs_its_split(root):
    files = ("train/1.png", "test/1.png")
    with pytest.raises(UserError, match=r"could be test/1\.png or train/1\.png"):
        read(root, "id,label\n1,cat\n", files)
    listing = read(root, "id,label,split\n1,cat,Train\n1,dog,TEST\n", files)
    assert labels(listing) == {"train/1.png": "cat", "test/1.png": "dog"}


def test_files_in_split_folders_keep_those_splits(root):
    files = ("train_data/train/a.png", "train_data/valid/b.png")
    listing = read(root, "id,label\na,cat\nb,cat\n", files)
    assert [image.split for image in listing.images] == ["train", "val"]


def test_split_and_group_columns_reach_the_data(root, said):
    write(root, *(f"{n}.png" for n in range(20)))
    rows = [f"{n},{'ab'[n % 2]},{'test' if n >= 16 else 'train'},g{n // 4}" for n in range(20)]
    table = root / "labels.csv"
    table.write_text("\n".join(["id,label,split,group", *rows]))
    data = build(root, labels=str(table))
    assert data.description()["counts"] == {"train": 12, "val": 4, "test": 4, "skipped": 0}
    assert len({image.group for image in data.selection.of("val")}) == 1
    table.write_text(table.read_text().replace("19,b,test,g4", "19,b,test,g0"))
    assert build(root, labels=str(table)).description()["counts"]["test"] == 4
    assert "1 of 4 test images share a group with train" in said.text


@pytest.mark.parametrize("cell", ["=1+1", "+x", "-x", "@x", "\t=x", " =x"])
def test_formulas_are_written_as_text(cell):
    assert (as_text(cell), as_text("a" + cell)) == ("'" + cell, "a" + cell)


cells = st.text('abNA01é€ ,;|"=-', min_size=1, max_size=6).filter(
    lambda cell: cell == cell.strip() and not cell.startswith('="')
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    values=st.lists(cells, min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    spelling=st.sampled_from(["a/{:03}.jpg", "a\\{:03}.JPG", "{:03}", "{}", "/old/a/{:03}.jpg"]),
    title=st.booleans(),
    order=st.sampled_from([1, -1]),
)
def test_any_written_table_reads_back(values, delimiter, encoding, ending, spelling, title, order):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    writer.writerows([["My labels"], []] * title + [["File", "Label"][::order]])
    writer.writerows([spelling.format(n), as_text(v)][::order] for n, v in enumerate(values))
    expected = {f"a/{n:03}.jpg": value for n, value in enumerate(values)}
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        table.write_bytes(text.getvalue().encode(encoding))
        assert labels(list_table(table, Path(folder), list(expected))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("words", [("thé", "crème"), ("niño", "año"), ("€5", "£3")])
def test_labels_that_encoding_detectors_misread(root, words, encoding):
    content = "file,label\nimg/007.png,{}\nimg/010.png,{}\n".format(*words)
    assert tuple(labels(read(root, content.encode(encoding))).values()) == words


@pytest.mark.parametrize("title", ["", "Survey, spring\n\nfile;label\n"])
def test_semicolons_that_a_sniffer_takes_for_commas(root, title):
    content = f"{title}img/007.png;cat, tabby\nimg/010.png;dog, small\n"
    assert list(labels(read(root, content)).values()) == ["cat, tabby", "dog, small"]
