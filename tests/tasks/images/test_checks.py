import shutil

import pytest
from PIL import Image, ImageEnhance

from onward.tasks.images.checks import audit
from tests.tasks.images.data.building import build, fitting, write_classes


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def photos(root):
    return write_classes(root, ["train", "val"], size=(120, 96), cat=5, dog=5)


def warnings(root, **settings):
    findings = audit(build(root, preprocessing=fitting(64, 64), **settings))
    return {finding.check: finding for finding in findings if finding.severity != "ok"}


def test_healthy_data_is_quiet(photos):
    assert warnings(photos) == {}


def test_an_exact_copy_across_splits_is_leakage(photos):
    copy = shutil.copy(photos / "train/cat/0.png", photos / "val/cat/copy.png")
    ((check, finding),) = warnings(photos).items()
    assert (check, finding.paths) == ("leakage", (str(photos / "train/cat/0.png"), str(copy)))
    assert finding.cause.startswith("Exact")


def test_a_near_copy_across_classes_is_a_conflict(photos):
    original, copy = photos / "train/cat/0.png", photos / "train/dog/copy.jpg"
    ImageEnhance.Brightness(Image.open(original).resize((100, 80))).enhance(0.9).save(copy)
    ((check, finding),) = warnings(photos).items()
    assert (check, finding.paths) == ("conflicting labels", (str(original), str(copy)))
    assert finding.cause.startswith("Near")


def test_imbalance_small_classes_and_unreadable_files(root):
    write_classes(root, cat=20, dog=1)
    (root / "cat/empty.jpg").touch()
    found = warnings(root)
    assert "cat has 16 training images, dog 1" in found["imbalance"].cause
    assert "dog: 1 to train on, none to validate on" in found["counts"].cause
    assert found["unreadable"].paths == (str(root / "cat/empty.jpg"),)
    assert "imbalance" not in warnings(root, balanced=True)
