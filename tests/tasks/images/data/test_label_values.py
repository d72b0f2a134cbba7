"""Cells as classes, as sets of labels, and as numbers."""

import csv
import json
import random

import pytest

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import LabelRules
from onward.tasks.images.data.sources import list_images


def read(root, rows, header=("label",), columns=None, **rules):
    root.mkdir(exist_ok=True)
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", *header])
        for number, row in enumerate(rows):
            (root / f"p{number:02}.jpg").touch()
            writer.writerow([f"p{number:02}.jpg", *([row] if isinstance(row, str) else row)])
    listing = list_images(root, root / "labels.csv", None, columns, LabelRules(**rules))
    return listing, [image.label for image in listing.images]


def test_columns_of_0_and_1_are_labels_and_an_image_may_have_none(root):
    listing, labels = read(root, [(1, 1), (0, 0), (0, 1)], ["wet", "dirty"])
    assert (listing.problem, labels) == ("multilabel", ["dirty;wet", "", "dirty"])


def test_another_value_in_such_a_column_is_refused(root):
    with pytest.raises(UserError, match="wet holds '-1' in row 10"):
        read(root, [(1, 0), (0, 1)] * 4 + [(-1, 1)], ["wet", "dirty"])


def test_flags_beside_a_column_of_classes_need_a_choice(root):
    rows, header = [("cat", 1, 1), ("dog", 0, 1)] * 4, ["kind", "wet", "dirty"]
    with pytest.raises(UserError, match=r"data.columns.label=\[wet,dirty\]"):
        read(root, rows, header)
    assert read(root, rows, header, {"label": ["wet", "dirty"]})[1][:2] == ["dirty;wet", "dirty"]
    assert read(root, rows, header, {"label": "kind"})[1][:2] == ["cat", "dog"]


@pytest.mark.parametrize("seed", range(12))
def test_any_way_to_write_a_list_gives_the_same_labels(root, seed):
    chance, names = random.Random(seed), ["glass", "crème", "7", "dirty"]
    sets = [names, *(chance.sample(names, chance.randrange(4)) for _ in range(20))]
    for write in (";".join, ", ".join, " | ".join, " ".join, json.dumps, repr):
        _, labels = read(root, list(map(write, sets)), problem="multilabel")
        assert labels == [";".join(sorted(chosen)) for chosen in sets]


def test_a_label_may_have_spaces_or_commas(root, caplog):
    cells = ["great dane", "tabby cat"]
    assert read(root, cells, problem="multilabel")[1] == cells
    assert "'great dane' is taken as one label" in caplog.text
    assert read(root, ["b, c;a", "a"], problem="multilabel")[1] == ["a;b, c", "a"]
    assert read(root, cells, separator="space")[1] == ["dane;great", "cat;tabby"]


def test_mixed_separators_are_refused(root):
    with pytest.raises(UserError, match="'a,b' is a list with another sign"):
        read(root, ["a;b", "a,b"], problem="multilabel")


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["glass", "paper", "glass;dirty"], "data.problem=multilabel"),
        (["clear primary", "clear", "haze primary", "haze"], "data.problem=multilabel"),
        (["0.5", "1.25", "3"], "data.problem=regression"),
        (["tench, Tinca tinca", "goldfish, Carassius"], None),
        (["red car", "red bike", "blue car", "blue bike"], None),
        (["0", "1", "2"], None),
    ],
)
def test_labels_that_look_like_another_problem_are_pointed_out(root, said, cells, advice):
    assert read(root, cells)[1] == cells
    assert (advice in said.text) if advice else ("data.problem" not in said.text)


def test_numbers_as_people_write_them(root):
    listing, labels = read(root, ["3", "-0,5", "1e3", "NA", "", "\u22122"], problem="regression")
    assert labels == ["3.0", "-0.5", "1000.0", "-2.0"]
    assert len(listing.skipped) == 2


@pytest.mark.parametrize("cell", ["3 kg", "inf", "1e999", "1,500", "1_0", "1.000,5"])
def test_what_is_not_surely_a_number_is_refused(root, cell):
    with pytest.raises(UserError, match=cell):
        read(root, ["1", cell], problem="regression")


def test_a_row_of_totals_below_such_columns_is_skipped_and_reported(root):
    read(root, [(1, 1), (0, 1)] * 4, ["wet", "dirty"])
    with (root / "labels.csv").open("a") as file:
        file.write("Total,4,8\n")
    listing = list_images(root, root / "labels.csv", None, None, LabelRules())
    assert [image.label for image in listing.images] == ["dirty;wet", "dirty"] * 4
    assert [reason[:15] for reason in listing.skipped.values()] == ["no file 'Total'"]
