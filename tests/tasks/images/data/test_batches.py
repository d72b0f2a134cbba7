import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from onward.engine.errors import UserError
from onward.engine.hardware.memory import workers_that_fit
from onward.engine.resume.seeding import seeded
from onward.tasks.images.data.augment import PRESETS, Augmentation, augment_image
from tests.tasks.images.data.building import build, data_module, fitting, write_classes


@pytest.fixture
def photos(root):
    return write_classes(root, cat=5, dog=5)


def test_batches_are_uint8_until_they_are_on_the_device(photos):
    data = data_module(photos)
    raw = next(iter(data.val_dataloader()))
    images, labels = data.on_after_batch_transfer(raw, 0)
    assert (raw[0].dtype, labels.tolist()) == (torch.uint8, [0, 1])
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, fitting().normalize(raw[0]))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_depends_only_on_the_seed(photos, preset):
    train = build(photos, augment=preset).datasets["train"]

    def view(seed):
        random.seed(seed)
        return train[0][0]

    assert (view(1).shape, view(1).dtype) == ((3, 32, 32), torch.uint8)
    assert torch.equal(view(1), view(1))
    assert torch.equal(view(1), view(2)) == (preset == "none")


@pytest.mark.parametrize(
    ("preset", "ways"), [("shift", 1), ("no_flip", 1), ("standard", 2), ("overhead", 4)]
)
def test_only_some_presets_flip(preset, ways):
    slope = np.add.outer(np.arange(40), np.arange(40)).astype(np.uint8)[..., None].repeat(3, -1)
    random.seed(0)
    views = [augment_image(slope, PRESETS[preset].draw(40, 40), 16)[0] for _ in range(60)]
    assert len({int(view[::15, ::15].argmax()) for view in views}) == ways


@pytest.mark.parametrize(
    ("side", "mode", "preset"),
    [(8, "L", "none"), (28, "L", "shift"), (64, "L", "no_flip"), (64, "RGB", "standard")],
)
def test_auto_follows_the_images(root, side, mode, preset):
    for path in write_classes(root, size=(side, side), a=2, b=2).glob("*/*"):
        Image.open(path).convert(mode).save(path)
    assert build(root).train_transform.augmentation == PRESETS[preset]


def test_own_values_and_mistakes(photos):
    data = build(photos, augment={"shift": 0.1, "flip": True})
    assert data.train_transform.augmentation == Augmentation(shift=0.1, flip=True)
    assert data.fingerprint != build(photos).fingerprint
    with pytest.raises(UserError, match="Did you mean strong"):
        build(photos, augment="storng")
    with pytest.raises(UserError, match=r"data\.augment\.shift"):
        build(photos, augment={"shift": 3})


def test_a_custom_transform_changes_training_images_only(photos):
    invert = {"_target_": "torchvision.transforms.v2.RandomInvert", "p": 1.0}
    data = build(photos, augment="none", transform=invert)
    train, val = data.datasets["train"], data.datasets["val"]
    assert torch.equal(train[0][0], 255 - train.plain(0))
    assert torch.equal(val[0][0], val.plain(0))
    to_float = {"_target_": "torchvision.transforms.v2.ConvertImageDtype"}
    with pytest.raises(UserError, match="normalises every batch itself"):
        build(photos, transform=to_float).datasets["train"][0]


def test_an_accelerator_augments_a_batch_as_the_cpu_would_each_image(photos):
    everything = {"min_area": 0.4, "shift": 0.1, "turn": True, "colour": 0.3, "erase": 0.5}
    batches = []
    for place in ("device", "cpu"):
        data = data_module(photos, augment=everything, augment_on=place)
        with seeded("batch"):
            batches.append(next(iter(data.train_dataloader())))
    assert batches[0][0].pixels.dtype == torch.uint8
    packed, singly = (data.on_after_batch_transfer(batch, 0)[0] for batch in batches)
    assert (packed - singly).abs().mean((1, 2, 3)).max() < 0.02


@pytest.mark.parametrize("augment", ["none", "standard"])
def test_images_grow_over_the_first_epochs(photos, augment):
    data = build(photos, preprocessing=fitting(96, 96), grow_epochs=3, augment=augment)
    sizes = []
    for epoch in range(5):
        for images in data.datasets.values():
            images.set_epoch(epoch)
        sizes.append([images[0][0].shape[-1] for images in data.datasets.values()])
    assert sizes == [[48, 96], [64, 96], [80, 96], [96, 96], [96, 96]]


def test_balanced_sampling_evens_the_classes_out(root):
    data = data_module(write_classes(root, size=(8, 8), cat=45, dog=5), balanced=True)
    torch.manual_seed(0)
    labels = torch.cat([batch[1] for _ in range(10) for batch in data.train_dataloader()])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.08)


def test_workers_are_cut_to_the_shared_memory(tmp_path, said):
    assert workers_that_fit(8, 1000, tmp_path) == 8
    assert not said.text
    assert workers_that_fit(8, shutil.disk_usage(tmp_path).free // 15, tmp_path) == 2
    assert "--shm-size" in said.text
