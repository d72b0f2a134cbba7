"""How much of an image the model sees, in which shape, and whether it is mirrored."""

import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw

import onward as package
from onward.tasks.images.data.augment import (
    PRESETS,
    AugmentParams,
    augment_image,
    augment_packed,
    draw_batch,
)
from onward.tasks.images.data.mirroring import survives_mirroring
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.data.building import build, fitting, photo, write, write_classes

SMALL = ("model=small_cnn", "trainer.max_epochs=1", "run_dir=run")


def settings(onward):
    return yaml.safe_load((onward.cwd / "run/config.yaml").read_text())


@pytest.mark.parametrize(
    ("sizes", "fit", "said"),
    [
        ([(80, 60), (60, 80), (90, 60)], "crop", "cropped to the middle"),
        ([(80, 60)], "squash", "Images: whole"),
        ([(80, 80)], "crop", "Images: whole"),
        ([(200, 60), (300, 60)], "squash", "Images: whole"),
    ],
)
def test_only_photos_are_cropped(onward, tmp_path, sizes, fit, said):
    for n in range(12):
        write(tmp_path / "photos", f"{'ab'[n % 2]}/{n}.png", size=sizes[n % len(sizes)])
    own = ("model.backbone._target_=torch.nn.Identity", "data.image_size=32")  # which has a margin
    assert said in onward("train", "data.root=photos", "+" + own[0], own[1], *SMALL[1:]).output
    assert settings(onward)["data"]["fit"] == fit


def write_strokes(root, kind):
    """Returns the options that read them. A stroke leans, lies to one side, or is thick."""
    draw, rows = np.random.default_rng(0), ["file,label"]
    for n in range(120):
        image, value = photo(n, (64, 64)).point(lambda v: v // 2), draw.uniform(-1, 1)
        lean, side, thick = (
            value if kind == k else draw.uniform(-1, 1) for k in ("lean", "side", "thick")
        )
        x = 32 + 14 * side
        ImageDraw.Draw(image).line(
            (x - 16 * lean, 56, x + 16 * lean, 8), "white", round(6 + 4 * thick)
        )
        root.mkdir(exist_ok=True)
        image.save(root / f"{n}.png")
        rows.append(f"{n}.png,{value:.3f}" if kind == "lean" else f"{n}.png,{value > 0}")
    (root / "labels.csv").write_text("\n".join(rows))


@pytest.mark.parametrize(
    ("kind", "preset"), [("lean", "no_flip"), ("side", "no_flip"), ("thick", "standard")]
)
def test_images_are_mirrored_only_if_their_labels_survive_it(onward, tmp_path, kind, preset):
    write_strokes(tmp_path / "photos", kind)
    output = onward("train", "data.root=photos", "data.image_size=16", *SMALL).output
    assert settings(onward)["data"]["augment"] == preset and f"Augmentation: {preset}" in output


def test_top_against_bottom_survives_a_mirror_but_not_an_upending(tmp_path):
    for n in range(80):
        image = photo(n)
        image.paste("white", (0, 38 * (n % 2), 60, 38 * (n % 2) + 10))
        (tmp_path / str(n % 2)).mkdir(exist_ok=True)
        image.save(tmp_path / f"{n % 2}/{n}.png")
    images = build(tmp_path, augment="none").image_sets["train"]
    assert survives_mirroring(images) and not survives_mirroring(images, upside_down=True)


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_a_shape_is_filled_as_the_fit_says(fit):
    pixels = np.zeros((40, 40, 3), np.uint8)
    pixels[:5] = 255
    wide = fitting([16, 32], [16, 32]).with_options(fit, None, None)
    seen = Preprocessing.from_dict(json.loads(json.dumps(wide.to_dict()))).load(
        Image.fromarray(pixels)
    )
    assert seen.shape == (3, 16, 32)
    assert (seen[0, 0, 0], seen[0, 0, 16]) == {
        "crop": (0, 0),
        "pad": (128, 255),
        "squash": (255, 255),
    }[fit]


@pytest.mark.parametrize("preset", ["strong", "overhead"])
def test_a_batch_of_a_shape_is_augmented_as_its_images_are(preset):
    pixels, count = np.array(photo(0, (90, 40))), 8
    draws = np.random.default_rng(0).random((count, 16))
    params = draw_batch(PRESETS[preset], np.full(count, 90), np.full(count, 40), draws, (16, 32))
    places = np.array([[0, 90, 40]] * count)
    batch = augment_packed(torch.from_numpy(pixels).view(-1, 3), places, params, (16, 32))
    for image, row in zip(batch, params.tolist(), strict=True):
        alone = augment_image(pixels, AugmentParams(*row), (16, 32))
        assert (image.int() - alone).abs().max() <= 3 and row[2] > 1.4 * row[3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ("model.name=timm/test_vit", "finetune=partial", "finetune.views=2"),
        (
            "model.name=timm/test_resnet",
            "model.taps=2",
            "data.resident=true",
            "data.augment=strong",
        ),
    ],
)
def test_a_shape_goes_through_training_exports_and_heat_maps(onward, tmp_path, words):
    root = write_classes(tmp_path / "photos", size=(150, 60), cat=6, dog=6)
    common = ("data.root=photos", "data.image_size=[64,128]", "model.pretrained=false", *SMALL[1:])
    assert "64 x 128 px" in onward("train", *common, *words).output
    onward("train", "ckpt_path=last", "run_dir=run", "trainer.max_epochs=2")
    onward("export", "ckpt_path=run", "format=onnx", "output=out")
    model, exported = (package.load(onward.cwd / name) for name in ("run", "out"))
    files = sorted(root.glob("*/0.png"))
    assert model.pixels(files[0]).shape == (64, 128, 3)
    ours, theirs = ([one.confidence for one in m.predict(files)] for m in (model, exported))
    assert theirs == pytest.approx(ours, abs=1e-4)
    for heat in (model.explain(files[0]), exported.explain(files[0])):
        assert heat.shape == (60, 150) and heat.max() > 0.5
