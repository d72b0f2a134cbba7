"""Data with several readings stops the command, and each command that it prints settles it."""

import csv
import json
import re
import shlex
import shutil
from collections import Counter

import pytest

from onward.engine.errors import UserError
from onward.tasks.images.data import overview
from tests.tasks.images.data.building import DEFAULTS, write, write_classes
from tests.tasks.images.data.test_layouts import flat, found, splits, table, write_mask
from tests.tasks.images.data.test_packed_sources import write_shard


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def commands_in(output):
    return [shlex.split(line) for line in re.findall(r"(?m)^  onward (.*)", output)]


def parts_and_a_table(root):
    rows = ["lesion_id,image_id,the finding,sex"]
    for n in range(24):
        write(root, f"images_part_{n // 12}/im{n}.jpg")
        rows.append(f"L{n // 2},im{n},{['nv', 'mel'][n // 2 % 2]},{'mf'[n // 4 % 2]}")
    table(root / "metadata.csv", *rows)
    return [{"nv", "mel"}, {"m", "f"}]


def a_table_against_the_folders(root):
    names = [*found(write_classes(root, cat=6, dog=6))]
    table(
        root / "my labels.csv",
        "file,label",
        *(f"{n},{'fox' if '0' in n or '1' in n else n[:3]}" for n in names),
    )
    return [{"cat", "dog", "fox"}, {"cat", "dog"}]


def two_levels_of_folders(root):
    write_classes(root, ["colour", "grey"], rust=4, blight=4)
    return [{"colour", "grey"}, {"rust", "blight"}, {"rust", "blight"}]


def two_sets_of_tables(root):
    names = [*flat(root, "all", 12)]
    for kind, labels in {"maker": ["A 1", "B"], "model": ["x", "y"]}.items():
        for split, part in {"train": names[:8], "val": names[8:]}.items():
            table(
                root / f"{kind}_{split}.txt", *(f"{n} {labels[i % 2]}" for i, n in enumerate(part))
            )
    return [{"A 1", "B"}, {"x", "y"}]


def a_column_and_then_a_problem(root):
    rows = (
        f"{name},{pet},{n % 2 + 0.5}" for n, (name, pet) in enumerate(flat(root, "all", 12).items())
    )
    table(root / "notes.csv", "file,kind,7", *rows)
    return [{"cat", "dog", "fox"}, {"0.5", "1.5"}, {"0.5", "1.5"}]


def an_odd_cell(root):
    cells = [*"01" * 6, "l'été ${x}", "l'été ${x}"]
    table(
        root / "labels.csv",
        "file,label",
        *map(",".join, zip(flat(root, "all", 14), cells, strict=True)),
    )
    return [{"0", "1"}, {*cells}]


def most_images_unused(root):
    table(root / "labels.csv", "file,label", *map(",".join, flat(root, "sample", 9).items()))
    write_classes(root / "full", ant=6, bee=6)
    return [{"cat", "dog", "fox"}, {"ant", "bee"}]


def a_split_list_by_ids(root):
    table(write_classes(root, cat=4, dog=4) / "train_test_split.txt", "101 1", "102 0")
    return [{"cat", "dog"}]


@pytest.mark.parametrize(
    "make",
    [
        parts_and_a_table,
        a_table_against_the_folders,
        two_levels_of_folders,
        two_sets_of_tables,
        a_column_and_then_a_problem,
        an_odd_cell,
        most_images_unused,
        a_split_list_by_ids,
    ],
)
def test_each_printed_command_works_and_gives_its_labels(onward, root, make):
    expected, given = make(root), []
    output = onward("data", f"data.root={root}", "seed=1", "output=data.csv", status=2).output
    for words in commands_in(output):
        keys = Counter(word.partition("=")[0] for word in words)
        assert keys.most_common(1)[0][1] == 1 and "seed=1" in words
        onward(*words)
        given.append({row["label"] for row in rows_of(onward.cwd / "data.csv")})
    assert given == expected


def in_a_wrapper(root):
    write(
        root, *(f"zip/{pet}/video{n // 2}/{n}.png" for pet in ("=cat", "d,og") for n in range(12))
    )
    write(root, "zip/=cat/video0/two\nlines.png")


def several_labels(root):
    rows = (
        f"{name},{n % 2},{int(n % 3 == 0)},note {n}" for n, name in enumerate(flat(root, "all", 18))
    )
    table(root / "tags.csv", "file,wet,old,label note", *rows)


def packed(root):
    write_shard(root / "train.parquet", ["a", "b"] * 6)


@pytest.mark.parametrize("make", [in_a_wrapper, several_labels, packed])
def test_the_written_table_reads_back_and_is_what_a_run_uses(onward, root, make):
    make(root)
    (words,) = commands_in(onward("data", f"data.root={root}", "output=data.csv").output)
    onward("data", *words[1:], "output=again.csv")
    rows = rows_of(onward.cwd / "data.csv")
    assert rows == rows_of(onward.cwd / "again.csv")
    assert [*rows[0]][:4] == ["path", "label", "split", "group"]
    small = ("model=small_cnn", "data.image_size=8", "trainer.max_epochs=1", "run_dir=run")
    onward("train", f"data.root={root}", *small)
    stored = map(json.loads, (onward.cwd / "run/split.jsonl").read_text().splitlines()[1:])
    assert [row["split"] for row in rows] == [split for _, _, split, _ in stored]


def test_an_unknown_layout_gets_a_table_to_fill_in(onward, root):
    write(root, *(f"{n}.png" for n in range(8)))
    words = ("data", f"data.root={root}", "output=data.csv")
    assert "fill in the labels in data.csv" in onward(*words, status=2).output
    paths = [row["path"] for row in rows_of(onward.cwd / "data.csv")]
    filled = [f"{path},{'ab'[n % 2]}x,," for n, path in enumerate(paths)]
    table(onward.cwd / "data.csv", "path,label,split,group", *filled)
    onward(*words, status=2)  # which must not overwrite it
    assert "2 classes (ax, bx)" in onward(*words[:2], "data.labels=data.csv").output


def test_numbered_parts_are_looked_into_or_asked_about(root, tmp_path):
    write_classes(root, ["batch_1", "batch_2"], cat=2, dog=2)
    assert {label for label, _ in found(root).values()} == {"cat", "dog"}
    with pytest.raises(UserError, match="numbered parts"):
        found(write_classes(tmp_path / "flat", part1=2, part2=2))
    with pytest.raises(UserError, match="numbered parts"):
        found(write_classes(tmp_path / "plates", **{f"plate{n}": 1 for n in range(4)}))
    assert len(found(write_classes(tmp_path / "grades", **{f"grade{n}": 1 for n in range(4)}))) == 4


@pytest.mark.parametrize("copy", ["copy/Data", "Data/Data"])
def test_a_folder_that_is_there_twice_is_used_once(root, copy):
    once = found(write_classes(root / "Data", cat=3, dog=3))
    shutil.copytree(root / "Data", root.with_name("apart"))
    shutil.copytree(root.with_name("apart"), root / copy)
    assert found(root) == once


def test_splits_may_lie_inside_the_classes(root):
    write(root, *(f"{pet}/{split}/1.png" for pet in ("cat", "dog") for split in ("train", "test")))
    assert found(root)["dog/test/1.png"] == ("dog", "test")


def test_masks_need_no_word_beside_their_photos(root):
    photos = [f"{kind}/part_{n}.jpg" for kind in ("dent", "sound") for n in range(3)]
    for name in photos:
        write_mask(write(root, name) / name.replace(".jpg", ".png"))
    assert [*found(root)] == photos


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    "lists",
    [
        {"list_eval_partition.txt": [f"{n}.jpg {(n > 5) + (n > 8)}" for n in range(12)]},
        {"val.txt": ["6", "7", "8"], "test_list.txt": ["9.jpg", "10.jpg", "11.jpg"]},
    ],
)
def test_lists_beside_a_table_give_the_splits(root, lists, is_named):
    rows = (
        f"{name} {1 - 2 * (n % 2)} {1 - 2 * (n % 3 > 0)}"
        for n, name in enumerate(flat(root, "img", 12))
    )
    labels = table(root / "attributes.txt", "11", "Even Third", *rows)
    for name, lines in lists.items():
        table(root / name, *lines)
    images = found(root, labels if is_named else None)
    assert splits(images) == {"train": 6, "val": 3, "test": 3}
    assert (images["img/6.jpg"], images["img/9.jpg"]) == (("Even;Third", "val"), ("Third", "test"))


def test_a_table_of_icons_beside_the_splits_is_left_out(root):
    write_classes(root, ["Train"], **{"0": 3, "1": 3})
    write(root, "Meta/0.png", "Meta/1.png", "Test/a.png", "Test/b.png")
    table(root / "Meta.csv", "Path,ClassId,ShapeId,ColorId", "Meta/0.png,0,0,1", "Meta/1.png,1,1,1")
    table(root / "Test.csv", "Width,Height,ClassId,Path", "9,8,0,Test/a.png", "7,6,1,Test/b.png")
    assert splits(found(root)) == {"train": 6, "test": 2}


def test_a_row_for_each_label(root):
    write(root, "a.jpg", "b.jpg")
    table(
        root / "boxes.csv",
        "file,class,xmin",
        "a.jpg,red car,1",
        "a.jpg,red hat,2",
        "b.jpg,red car,3",
    )
    labels = [label for label, _ in found(root, problem="multilabel").values()]
    assert labels == ["red car;red hat", "red car"]


def test_boxes_inside_each_class_do_not_replace_the_folders(root):
    before = found(write_classes(root, ["train"], cat=6, dog=6))
    for pet in ("cat", "dog"):
        table(root / f"train/{pet}/boxes.txt", *(f"{n}.png\t{n % 2}\t{n % 3}" for n in range(6)))
    assert found(root).items() >= before.items()


def test_a_large_set_is_counted_without_being_opened(root, monkeypatch):
    write_classes(root, cat=10, dog=10).joinpath("cat/0.png").write_text("damaged")
    config = DEFAULTS.updated({"data.root": str(root)})
    assert "1 skipped" in overview.overview(config, None).summary
    monkeypatch.setattr(overview, "MOST_READ", 19)
    assert len(overview.overview(config, None).tables["data"]) == 1 + 20
    assert len(overview.overview(config, "data.csv").tables["data"]) == 1 + 19
