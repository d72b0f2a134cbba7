"""Data sets in the layouts that they are downloaded in."""

import io
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from onward.config.compose import compose
from onward.config.request import Request
from onward.engine.errors import UserError
from onward.tasks.images.data.listing import LabelRules
from onward.tasks.images.data.sources import list_images
from tests.tasks.images.data.building import build, photo, write, write_classes

PETS = ("cat", "dog", "fox")


def table(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows))
    return path


def flat(root, folder, count, prefix=""):
    """Images in one folder, and the class that each is meant to get."""
    labels = {f"{prefix}{number}.jpg": PETS[number % 3] for number in range(count)}
    write(root / folder, *labels)
    return labels


def found(root, labels=None, columns=None, **rules):
    listing = list_images(root, labels, None, columns, LabelRules(**rules))
    return {image.name: (image.label, image.split) for image in listing.images}


def meant(folder, labels, split):
    return {f"{folder}/{name}": (label, split) for name, label in labels.items()}


def splits(images):
    return Counter(split for _, split in images.values())


@pytest.mark.parametrize("is_named", [False, True])
def test_class_folders_for_train_and_a_table_for_a_flat_val(root, is_named):
    write_classes(root, ["train"], cat=3, dog=3, fox=3)
    val = flat(root, "val", 6, "val_")
    path = table(root / "val.csv", "ImageId,Class", *(f"{n[:-4]},{c}" for n, c in val.items()))
    images = found(root, path if is_named else None)
    assert images.items() >= meant("val", val, "val").items()
    assert images["train/dog/0.png"] == ("dog", "train")
    assert splits(images) == {"train": 9, "val": 6}


def test_a_class_may_be_followed_by_its_boxes(root):
    write_classes(root, ["train"], cat=3, dog=3, fox=3)
    val = flat(root, "val", 6, "val_")
    rows = (f"{name[:-4]},{pet} 1 2 30 40 {pet} 5 6 70 80 " for name, pet in val.items())
    table(root / "LOC_val_solution.csv", "ImageId,PredictionString", *rows)
    assert found(root).items() >= meant("val", val, "val").items()


def test_a_table_whose_values_never_repeat_does_not_overrule_class_folders(root):
    write_classes(root, ["train"], cat=3, dog=3)
    rows = (f"train/{pet}/{n}.png,{pet} number {n}" for pet in PETS[:2] for n in range(3))
    table(root / "train.csv", "file,caption", *rows)
    assert {label for label, _ in found(root).values()} == {"cat", "dog"}


def test_a_val_table_with_other_labels_than_the_folders_is_refused(root):
    write_classes(root, ["train"], cat=3, dog=3)
    path = table(root / "val.csv", "file,label", *(f"{n},7" for n in flat(root, "val", 3)))
    with pytest.raises(UserError, match=r"\(cat, dog\) are not the labels in val.csv \(7\)"):
        found(root, path)


def test_the_column_that_holds_the_known_classes_is_the_label(root):
    write_classes(root, ["train"], cat=3, dog=3, fox=3)
    val = flat(root, "val/images", 6, "val_")
    table(root / "val/val_annotations.txt", *(f"{n}\t{c}\t3\t4\t9\t9" for n, c in val.items()))
    assert found(root).items() >= meant("val/images", val, "val").items()


def test_one_hot_tables_in_split_folders_give_classes(root):
    expected = {}
    for folder, split in {"train": "train", "valid": "val", "test": "test"}.items():
        labels = flat(root, folder, 6, folder)
        rows = (n + "".join(f", {int(c == pet)}" for pet in PETS) for n, c in labels.items())
        table(root / folder / "_classes.csv", "filename, cat, dog, fox", *rows)
        expected |= meant(folder, labels, split)
    assert found(root) == expected
    assert list_images(root).problem == "multiclass"


@pytest.mark.parametrize("named", [None, "train"])
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_metadata_in_each_split_folder_is_about_that_folder(root, kind, named):
    train = flat(root, "train", 6)
    test = dict.fromkeys(flat(root, "test", 3), "fox")  # the same names, with other labels
    for folder, labels in {"train": train, "test": test}.items():
        rows = ["file_name,label", *map(",".join, labels.items())]
        if kind == "jsonl":
            rows = [json.dumps({"file_name": n, "label": c}) for n, c in labels.items()]
        table(root / folder / f"metadata.{kind}", *rows)
    images = found(root, named and root / named / f"metadata.{kind}")
    assert images == meant("train", train, "train") | meant("test", test, "test")


def test_a_missing_file_is_not_taken_from_another_split(root):
    labels = flat(root, "train", 6)
    table(root / "train/metadata.csv", "file_name,label", *map(",".join, labels.items()))
    flat(root, "test", 6)
    (root / "train/2.jpg").unlink()
    listing = list_images(root)
    assert all(image.name.startswith("train/") for image in listing.images)
    assert "no file '2.jpg'" in str(listing.skipped)


def test_list_files_with_spaces_between_their_cells(root):
    expected = {}
    for split in ("train", "val"):
        labels = flat(root, split, 6, f"my {split} ")
        table(root / f"meta/{split}.txt", *map(" ".join, labels.items()))
        expected |= meant(split, labels, split)
    assert found(root) == expected


def test_a_competition_keeps_its_submission_and_its_test_images_out(root, said):
    labels = flat(root, "train_images", 6)
    flat(root, "test_images", 4)
    table(root / "trainLabels.csv", "id,breed", *(f"{n[:-4]},{c}" for n, c in labels.items()))
    table(root / "sample_submission.csv", "id,breed", *(f"{n},cat" for n in range(4)))
    table(root / "test.csv", "id,width", *(f"{n},60" for n in range(4)))
    assert found(root) == meant("train_images", labels, None)
    assert f"Not using 4 images in {root / 'test_images'}" in said.text


@pytest.mark.parametrize(
    "words",
    [["data.labels.train=a.csv", "data.labels.val=b.csv"], ["data.labels={train:a.csv,val:b.csv}"]],
)
def test_one_table_a_split(root, words, monkeypatch):
    rows = list(map(",".join, flat(root, "all", 9).items()))
    table(root / "a.csv", *rows[:6])
    table(root / "b.csv", *rows[6:])
    monkeypatch.chdir(root)
    data = build(None, labels=compose(Request("train").plus(*words))["data.labels"])
    assert [image.name for image in data.selection.of("val")] == [f"all/{n}.jpg" for n in "678"]
    assert data.summary().endswith("6 train, 3 val; labels from a.csv, b.csv")
    assert "cat, dog, fox" in data.summary()


def test_tables_that_disagree_are_named(root):
    labels = flat(root, "all", 6)
    table(root / "kind.csv", "file,label", *map(",".join, labels.items()))
    table(root / "size.csv", "file,label", *(f"{name},big" for name in labels))
    with pytest.raises(UserError, match=r"kind.csv and size.csv disagree(?s:.*)data.labels="):
        found(root)


def test_an_image_in_two_splits_is_refused(root):
    rows = list(map(",".join, flat(root, "all", 6).items()))
    table(root / "train.csv", *rows)
    table(root / "val.csv", *rows[4:])
    with pytest.raises(UserError, match="'train', or 'val'"):
        found(root)


def test_one_table_of_everything_may_have_any_name(root):
    labels = flat(root, "all", 6)
    path = table(root / "eval.csv", *map(",".join, labels.items()))
    assert found(root, path) == meant("all", labels, None)


def exported_tasks(root, upload):
    labels = flat(root, "photos", 12)
    rows = (f"{11 - n},{c},{upload.format(n=n)}" for n, c in enumerate(labels.values()))
    return labels, table(root / "export.csv", "id,choice,image", *rows)


@pytest.mark.parametrize(
    "upload", ["/data/upload/3/9e3779b1-{n}.jpg", "/data/local-files/?d=photos%2F{n}.jpg"]
)
def test_a_column_of_image_names_beats_task_ids(root, upload):
    labels, path = exported_tasks(root, upload)
    assert found(root, path, {"label": "choice"}) == meant("photos", labels, None)


def test_task_ids_are_not_taken_for_files_when_the_names_fit_nothing(root):
    _, path = exported_tasks(root, "elsewhere/IMG_{n}.jpg")
    with pytest.raises(UserError, match=r"holds image names(?s:.*)data.columns.file=1"):
        found(root, path, {"label": "choice"})


def write_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo(path.name).convert("1", dither=Image.Dither.NONE).save(path)


def test_photos_are_never_trained_against_their_masks(root, said):
    names = [f"{breed}_{number}" for breed in ("Siamese", "great_pyrenees") for number in (1, 12)]
    for name in names:
        write(root, f"images/{name}.jpg")
        write_mask(root / f"annotations/trimaps/{name}.png")
    with pytest.raises(UserError, match=r"(?s)Siamese, great_pyrenees.*data.labels_from=names"):
        build(root)
    assert build(root, labels_from="names").classes == ["Siamese", "great_pyrenees"]
    assert "Not using 4 images" in said.text
    assert "segmentation masks" in said.text


def test_masks_inside_class_folders_are_left_out(root):
    photos = found(write_classes(root, benign=3, malignant=3))
    for name in photos:
        write_mask(root / name.replace(".png", "_mask.png"))
    assert found(root) == photos


def test_people_with_masks_are_a_class(root):
    assert len(found(write_classes(root, mask=4, bare=4))) == 8


def test_labels_in_file_names(root):
    write(root, "train/cat.0.jpg", "train/big dog (2).jpg", "train/n02_12.jpg", "test1/1.jpg")
    assert {label for label, _ in found(root, labels_from="names").values()} == {
        "cat",
        "big dog",
        "n02",
    }
    assert found(root, name_pattern=r"_(\d+)$") == {"train/n02_12.jpg": ("12", None)}


def write_shard(path, count, **columns):
    buffer = io.BytesIO()
    photo(0).save(buffer, "PNG")
    cells = {"image": [{"bytes": buffer.getvalue(), "path": None}] * count}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(cells | (columns or {"label": [0, 1] * (count // 2)})), path)


def test_parquet_splits_with_unknown_names_never_join(root, said):
    for name, count in {"train": 6, "test": 2, "contrast": 4, "test_blurred": 8}.items():
        write_shard(root / f"data/{name}-00000-of-00001.parquet", count)
    assert splits(found(root)) == {"train": 6, "test": 2}
    assert "4 images of the split contrast" in said.text
    assert "8 images of the split test_blurred" in said.text
    assert len(found(root, labels_from="literal", problem="multiclass")) == 20


@pytest.mark.parametrize(
    "columns", [{"labels": [["b", "a"], []]}, {"a": [1, 0], "b": [True, False]}]
)
def test_parquet_with_several_labels(root, columns):
    write_shard(root / "train.parquet", 2, **columns)
    assert [label for label, _ in found(root).values()] == ["a;b", ""]


def test_parquet_that_names_images_is_a_table(root):
    labels = {f"images/part{n // 4}/{n}.jpg": PETS[n % 2] for n in range(8)}
    write(root, *labels)
    pq.write_table(
        pa.table({"image": [*labels], "label": [*labels.values()]}), root / "train.parquet"
    )
    assert found(root) == {name: (label, None) for name, label in labels.items()}


@pytest.mark.parametrize("row", ["{0}/{1}", "{0}/{1}.png {2}"])
def test_lists_beside_class_folders_give_the_splits(root, row):
    write_classes(root / "images", cat=4, dog=4)
    for split, numbers in {"train": "012", "test": "3"}.items():
        rows = (row.format(pet, n, at) for at, pet in enumerate(PETS[:2]) for n in numbers)
        table(root / f"meta/{split}.txt", *rows)
    images = found(root)
    assert images["dog/3.png"] == ("dog", "test")
    assert splits(images) == {"train": 6, "test": 2}


def test_an_empty_class_folder_is_named(root, said):
    (write_classes(root, cat=2, dog=2) / "emu").mkdir()
    assert len(found(root)) == 4
    assert "emu" in said.text


def test_images_that_no_row_names_are_counted(root, said):
    rows = list(map(",".join, flat(root, "all", 9).items()))
    found(root, table(root / "labels.csv", *rows[:6]))
    assert f"Not using 3 images in {root / 'all'}: they get no label from labels.csv" in said.text


def test_a_refusal_says_what_the_folder_holds(root):
    for name in ("sick/1.dcm", "well/2.dcm", "more.zip", "patients.csv"):
        table(root / name, "nothing,here")
    with pytest.raises(UserError) as refusal:
        found(root)
    for words in ("patients.csv", "2 DICOM files", "more.zip", "Unpack"):
        assert words in refusal.value.fix


def test_a_header_that_is_also_the_name_of_the_table_is_a_header(root):
    rows = map(",".join, flat(root, "all", 3).items())
    assert not list_images(root, table(root / "breed.csv", "file,breed", *rows)).skipped
