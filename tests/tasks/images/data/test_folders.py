import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.engine.errors import UserError
from onward.engine.walk import walk_files
from onward.tasks.images.data.folders import class_folders
from onward.tasks.images.data.listing import split_named
from tests.tasks.images.data.building import build, names, plain_pixels, write, write_classes

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
words = st.text("abAB é猫-_.,=[0'", min_size=1, max_size=4).filter(lambda w: w[0] != ".")


def test_clutter_changes_nothing(tmp_path):
    clean = build(write_classes(tmp_path / "clean", cat=6, dog=6))
    messy = write_classes(tmp_path / "messy" / "archive", cat=6, dog=6)
    write(messy, "cat/._0.png", "cat/.hidden/1.png", ".git/a.png", "../__MACOSX/archive/cat/0.png")
    for name in ("cat/Thumbs.db", "dog/.DS_Store", "README.txt", "docs/notes.txt"):
        (messy / name).parent.mkdir(exist_ok=True)
        (messy / name).write_text("text")
    (messy / "empty").mkdir()
    (messy / "cat" / "loop").symlink_to("..")
    (messy / "dog" / "outside").symlink_to(tmp_path)
    assert build(messy.parent).description() == clean.description()


def test_nested_and_linked_folders_count(root, tmp_path):
    write(root, "cat/indoor/a.png", "cat/outdoor/2020/b.png")
    (root / "dog").symlink_to(write(tmp_path / "elsewhere", "a.png", "b.png"))
    images = build(root).selection.images
    assert [image.label for image in images] == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    "splits",
    [
        ("Train", "valid", "TEST"),
        ("training", "Validation", "testing"),
        ("zip/train", "zip/val", "zip/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_split_names(root, splits):
    for count, split in zip((3, 2, 1), splits, strict=True):
        write_classes(root, [split], cat=count, dog=count)
    assert build(root).description()["counts"] == {"train": 6, "val": 4, "test": 2, "skipped": 0}


@pytest.mark.parametrize("folder", ["test", "test/unknown"])
def test_an_unlabelled_test_folder_is_not_scored(root, said, folder):
    write(write_classes(root, ["train"], cat=5, dog=5), f"{folder}/1.png")
    data = build(root)
    assert data.description()["counts"] == {"train": 8, "val": 2, "test": 0, "skipped": 0}
    assert "test" not in data
    assert "not scored" in said.text


def test_val_is_carved_from_train_beside_a_test_split(root):
    data = build(write_classes(root, ["train", "test"], cat=5, dog=5))
    assert [name.split("/")[0] for name in names(data, "val")] == ["train", "train"]
    assert len(data.datasets["test"]) == 10


def test_a_class_may_be_called_train(root):
    assert build(write_classes(root, bus=2, train=2, van=2)).classes == ["bus", "train", "van"]


def test_classes_map_by_name(root, said):
    write_classes(root, ["train"], ant=2, café=2, dog=2)
    write(root, "val/dog/1.png", unicodedata.normalize("NFD", "val/café/1.png"), "val/Dogs/1.png")
    data = build(root)
    assert data.classes == ["ant", "café", "dog"]
    assert data.datasets["val"].labels == [1, 2]
    assert data.description()["counts"]["skipped"] == 1
    assert "'Dogs': 1, such as val/Dogs/1.png; is it 'dog'?" in said.text


def test_unusable_files_are_listed_and_leave_the_rest_alone(root, said):
    clean = build(write_classes(root, cat=10, dog=10))
    (root / "cat/00.png").write_bytes((root / "cat/0.png").read_bytes()[:200])
    (root / "dog/empty.jpg").touch()
    (root / "dog/notes.txt").write_text("hello")
    (root / "dog/link.jpg").symlink_to("link.jpg")
    write(root, "stray.png")
    for data in (build(root), build(root)):  # cold, then warm
        assert data.description()["counts"]["skipped"] == 5
        assert (plain_pixels(data) == plain_pixels(clean)).all()
    for name in ("cat/00.png", "dog/empty.jpg", "dog/notes.txt", "dog/link.jpg", "stray.png"):
        assert said.text.count(str(root / name)) == 2
    with pytest.raises(UserError, match=r"(?s)5 of 25 .*empty\.jpg.*data\.max_skipped"):
        build(root, max_skipped=0.1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png", "b.png"], "no class folders"),
        (["train/a.png", "test/b.png", "train/c.png"], "no class folders"),
        (["train/cat/a.png", "train/dog/a.png", "val/a.png"], "val has no class folders"),
        (["train/cat/a.png", "val/cat/a.png", "valid/cat/a.png"], "could both be the val split"),
        (["train/cat/a.png", "other/cat/a.png"], "looks like a split"),
        (["train/a.png", "test/a.png", "samples/a.png"], "no class folders"),
        (["cat/a.png", "cat/b.png"], "two classes or more"),
        (["cat/a.png", "dog/a.png"], "No image is left for validation"),
    ],
)
def test_unclear_folders_are_refused(root, files, message):
    with pytest.raises(UserError, match=message):
        build(write(root, *files))


def test_a_missing_or_empty_folder_is_named(root):
    root.mkdir()
    with pytest.raises(UserError, match="photos holds no images"):
        build(root)
    with pytest.raises(UserError, match="Did you mean photos"):
        build(root.with_name("fotos"))


def test_the_digits_are_an_ordinary_folder(cache_folder):
    leftover = cache_folder / "built-in" / ".digits.1.partial"
    write(leftover, "0/0000.png")
    data = build(None)
    assert data.classes == list("0123456789")
    assert sum(data.description()["counts"].values()) == 1797
    assert len(names(data, "val")) == pytest.approx(0.2 * 1797, rel=0.1)
    assert build(cache_folder / "built-in" / "digits").description() == data.description()
    assert not leftover.exists()


@seeded
@given(st.sets(st.lists(words, min_size=1, max_size=3).map("/".join), max_size=8))
def test_the_walk_finds_every_file_in_text_order(paths):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{path}.jpeg") for path in paths]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        assert list(walk_files(Path(folder))) == sorted(files, key=str)


@seeded
@given(
    classes=st.sets(words, min_size=2, max_size=4),
    splits=st.sampled_from([[""], ["Train/", "valid/"], ["train/", "val/", "TEST/"]]),
    wrapper=st.sampled_from(["", "archive/", "a/b/", "train/", "test_data/"]),
    nesting=st.lists(words, max_size=2),
    form=st.sampled_from(["NFC", "NFD"]),
)
def test_any_layout_gives_each_file_its_class_and_split(classes, splits, wrapper, nesting, form):
    expected = {
        unicodedata.normalize(form, "/".join([split + label, *nesting, "x.jpg"])): (label, split)
        for split in splits
        for label in classes
    }
    images = class_folders(Path("nowhere"), sorted(wrapper + name for name in expected)).images
    found = {name.removeprefix(wrapper): (p.label, p.split) for name, p in images.items()}
    assert found == {name: (label, split_named(s)) for name, (label, s) in expected.items()}
