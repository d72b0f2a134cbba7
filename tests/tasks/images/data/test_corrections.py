import csv
import random

import pytest

from onward.engine.errors import UserError
from onward.engine.outputs import write_rows
from tests.tasks.images.data.building import build, write, write_classes


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "photos", cat=6, dog=6)


def labels(root, *tables, **data):
    corrections = list(map(str, tables))
    return {p.name: p.label for p in build(root, corrections=corrections, **data).selection.images}


@pytest.mark.parametrize(
    "content",
    [
        b"path,label,suggested,score\ncat/0.png,dog,cat,9\ncat/1.png,,dog,8\n",
        b"\xef\xbb\xbfPath;Label\r\ncat\\0.png; Dog \r\ncat/1.png;\r\n;\r\n",
        "label\tpath\ndog\t/moved/photos/cat/0.png\n\t/moved/photos/cat/1.png\n".encode("utf-16"),
        b"cat/0.png,dog\ncat/1.png,\n",
    ],
)
def test_a_label_is_replaced_and_a_blank_drops_the_image(root, content):
    (table := root / "fixes.csv").write_bytes(content)
    expected = {f"{name}/{n}.png": name for name in ("cat", "dog") for n in range(6)}
    del expected["cat/1.png"]
    assert labels(root, table) == expected | {"cat/0.png": "dog"}


def test_the_last_table_wins(root, tmp_path):
    (tmp_path / "a.csv").write_text("path,label\ncat/0.png,\ncat/1.png,dog\n")
    (tmp_path / "b.csv").write_text("path,label\ncat/0.png,dog\n")
    found = labels(root, tmp_path / "a.csv", tmp_path / "b.csv")
    assert (found["cat/0.png"], found["cat/1.png"]) == ("dog", "dog")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\ncat/0.png,dog\ncat/0.png,cat\n", "disagree about cat/0.png"),
        ("path,label\n0.png,dog\n", "could be cat/0.png or dog/0.png"),
        ("path,label\nowl/9.png,dog\n", "names an image"),
        ("path,label\ncat/0.png,dog,or cat\n", "more than 2 cells"),
        ("a,b,c\n1,2,3\n", "no paths and labels"),
    ],
)
def test_an_unclear_table_is_refused(root, tmp_path, text, cause):
    (tmp_path / "fixes.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        labels(root, tmp_path / "fixes.csv")


def test_whatever_a_review_writes_is_read_back(tmp_path):
    draw = random.Random(0)
    classes = ["=sum(1)", "-5", "@home", "a, b", 'say "hi"', "猫", "007", "x;y"]
    files = [f"{name}/{'=,é '[n]}{n}.png" for name in classes for n in range(4)]
    root = write(tmp_path / "photos", *files)
    wanted = {name: draw.choice(classes) for name in files[::4]}
    rows = [[str(root / name), label, "", 1.0] for name, label in wanted.items()]
    write_rows(tmp_path / "suspects.csv", [["path", "label", "suggested", "score"], *rows])
    assert wanted.items() <= labels(root, tmp_path / "suspects.csv").items()


def test_numbers_are_corrected_too(tmp_path):
    root = write(tmp_path / "photos", *(f"{n}.png" for n in range(12)))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label"), *((f"{n}.png", n / 8) for n in range(12))])
    write_rows(tmp_path / "fixes.csv", [("path", "label"), ("3.png", -2.5)])
    assert labels(root, tmp_path / "fixes.csv", problem="regression")["3.png"] == "-2.5"


def test_a_multi_label_image_can_be_given_no_label_or_be_dropped(tmp_path):
    root = write(tmp_path / "photos", *(f"{n}.png" for n in range(12)))
    rows = [(f"{n}.png", ["a", "b", "a;b"][n % 3]) for n in range(12)]
    write_rows(root / "labels.csv", [("file", "label"), *rows])
    fixes = [("path", "label"), ("0.png", "(none)"), ("1.png", ""), ("3.png", "b; a")]
    write_rows(tmp_path / "fixes.csv", fixes)
    found = labels(root, tmp_path / "fixes.csv", problem="multilabel")
    assert [found.get(f"{n}.png") for n in range(4)] == ["", None, "a;b", "a;b"]
