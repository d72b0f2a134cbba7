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


@pytest.mark.parametrize("no, yes", [("-1", "1"), ("0.0E+00", "1.0E+00"), ("No", "Yes"), ("", "1")])
def test_any_way_to_say_yes_and_no(root, no, yes):
    assert read(root, [(yes, yes), (no, no), (no, yes)], ["wet", "dirty"])[1] == [
        "dirty;wet",
        "",
        "dirty",
    ]


@pytest.mark.parametrize(("meaning", "last"), [("0", ["dirty"]), ("1", ["dirty;wet"]), (None, [])])
def test_an_uncertain_value_means_what_the_user_says(root, meaning, last):
    rows, header = [(1, 1), (0, 0)] * 4 + [("-1.0", 1)], ["wet", "dirty"]
    with pytest.raises(UserError, match=r"wet holds '-1.0'"):
        read(root, rows, header)
    assert read(root, rows, header, label_map={"-1": meaning})[1] == ["dirty;wet", ""] * 4 + last


def test_flags_beside_a_column_of_classes_need_a_choice(root):
    rows, header = [("cat", 1, 1), ("dog", 0, 1)] * 4, ["kind", "wet", "dirty"]
    with pytest.raises(UserError, match=r'data.columns.label=\["wet","dirty"\]'):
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


def test_a_label_may_have_spaces_or_commas(root, said):
    cells = ["great dane", "tabby cat"]
    assert read(root, cells, problem="multilabel")[1] == cells
    assert "'great dane' is taken as one label" in said.text
    assert read(root, ["b, c;a", "a"], problem="multilabel")[1] == ["a;b, c", "a"]
    assert read(root, cells, separator="space")[1] == ["dane;great", "cat;tabby"]


def test_mixed_separators_are_refused(root):
    with pytest.raises(UserError, match="'a,b' is a list with another sign"):
        read(root, ["a;b", "a,b"], problem="multilabel")


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["glass", "paper", "glass;dirty"], "multilabel"),
        (["clear primary", "clear", "haze primary", "haze"], None),
        (["0.5", "1.25", "3"], None),
        ([str(7 * n) for n in range(30)], None),
        ([str(n / 7) for n in range(30)], "regression"),
        (["tench, Tinca tinca", "goldfish, Carassius"], "multiclass"),
        (["red car", "red bike", "blue car", "blue bike"], "multiclass"),
        (["collie", "Border collie", "hot dog", "dog"], "multiclass"),
        ([str(n % 25) for n in range(100)], "multiclass"),
    ],
)
def test_the_problem_is_read_from_the_labels_or_asked_for(root, cells, problem):
    if problem:
        assert read(root, cells)[0].problem == problem
    else:
        with pytest.raises(UserError, match=r"(?s)could be classes or.*data.problem=multiclass"):
            read(root, cells)
        assert read(root, cells, problem="multiclass")[1] == cells


@pytest.mark.parametrize("cell", ["NaN", "n/a", "#DIV/0!", "?"])
def test_a_missing_value_among_numbered_classes_is_reported(root, cell):
    listing, labels = read(root, ["0", "1", "0", "1", cell])
    assert labels == ["0", "1", "0", "1"] and repr(cell) in str(listing.skipped)


@pytest.mark.parametrize(
    ("usual", "odd"), [("0", "\uff10"), ("1", "1.0"), ("Rose", "Rose."), ("Red Rose", "red  rose")]
)
def test_another_spelling_is_the_same_class(root, usual, odd):
    assert read(root, [usual, odd, usual, "7"])[1] == [usual, usual, usual, "7"]


@pytest.mark.parametrize(("usual", "odd"), [("01", "l"), (["cat", "dog"], "32"), ("AB", "a")])
def test_a_cell_that_does_not_fit_is_a_class_only_if_the_user_says_so(root, usual, odd):
    cells = [*usual] * 15 + [odd]
    with pytest.raises(UserError, match=f"(?s)'{odd}'.*data.label_map"):
        read(root, cells)
    assert read(root, cells, label_map={odd: odd})[1] == cells
    assert read(root, cells, label_map={odd: None})[1] == cells[:-1]


def test_a_map_merges_renames_and_drops(root):
    label_map = {"kitten": "cat", "Dog": "hound", "blur": None}
    listing, labels = read(root, ["cat", "kitten", "dog", "blur"], label_map=label_map)
    assert (labels, listing.skipped, listing.unmapped) == (["cat", "cat", "hound"], {}, None)
    assert read(root, ["cat;kitten", "dog;blur", "cat"], label_map=label_map)[1] == [
        "cat",
        "hound",
        "cat",
    ]
    assert "kitten" in read(root, ["cat", "kitten"], label_map={"kiten": "cat"})[0].unmapped.fix


@pytest.mark.parametrize("cells", [["1,250.75", "3"], ["1.250,75", "3,0"], ["1 250,75", "3"]])
def test_thousands_may_be_set_apart(root, cells):
    assert read(root, cells, problem="regression")[1] == ["1250.75", "3.0"]


def test_a_regression_takes_the_column_of_numbers(root):
    rows = [(n / 4, ["fine", "wet"][n % 2]) for n in range(8)]
    assert read(root, rows, ["mass", "remark"], problem="regression")[1][:2] == ["0.0", "0.25"]


def test_numbers_as_people_write_them(root):
    listing, labels = read(root, ["3", "-0,5", "1e3", "NA", "", "\u22122"], problem="regression")
    assert labels == ["3.0", "-0.5", "1000.0", "-2.0"]
    assert len(listing.skipped) == 2


@pytest.mark.parametrize("cell", ["3 kg", "inf", "1e999", "1,500", "1_0", "1.00,5"])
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
