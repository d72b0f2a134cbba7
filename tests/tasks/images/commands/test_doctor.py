import shutil

import pytest

from tests.engine.diagnose.verdicts import doctor

QUICK = ["threads=1", "logger=csv"]


def small_cnn(images):
    return [f"data.root={images}", "model=small_cnn", *QUICK]


@pytest.mark.slow
def test_the_digits_are_healthy(onward):
    words = ["doctor.samples=100", "model.label_smoothing=0.2", "model.mixup=0.4", "callbacks=ema"]
    assert doctor(onward, *words, *QUICK)[1] == []


def test_a_missing_folder_is_the_first_fault(onward):
    found, faults = doctor(onward, "data.root=nowhere", status=2)
    assert found["first_broken"] == "data and model"
    assert faults[-1] == found["findings"][-1]
    assert "nowhere" in faults[-1]["cause"]
    assert faults[-1]["fix"]


def test_leakage_and_unreadable_files_are_named_by_path(onward, images, tmp_path):
    root = shutil.copytree(images, tmp_path / "photos")
    shutil.copy(root / "train/cat/000.png", root / "val/cat/leak.png")
    (root / "train/dog/empty.png").touch()
    faults = {fault["check"]: fault["paths"] for fault in doctor(onward, *small_cnn(root))[1]}
    assert faults == {
        "leakage": [str(root / "train/cat/000.png"), str(root / "val/cat/leak.png")],
        "unreadable": [str(root / "train/dog/empty.png")],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "told"),
    [
        ("_target_: torchvision.transforms.ToTensor", "ToTensor"),
        ("_target_: torchvision.transforms.v2.RandomPosterize, bits: 0, p: 1", "the same"),
        ("_target_: torchvision.transforms.v2.ColorJitter, brightness: [0.02, 0.02]", "contrast"),
    ],
)
def test_a_transform_of_the_images_is_checked(onward, images, transform, told):
    words = [*small_cnn(images), f"data.transform={{{transform}}}"]
    found, faults = doctor(onward, *words, status=2)
    assert found["first_broken"] == "transform"
    assert told in faults[-1]["cause"]
