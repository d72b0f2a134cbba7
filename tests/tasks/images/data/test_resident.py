"""Batches made on the device from images that stay there. Any device runs the same code."""

import numpy as np
import pytest
import torch

from onward.engine.errors import UserError
from onward.engine.resume.batch_source import draws_at
from onward.engine.resume.seeding import seeded
from onward.task import Context
from onward.tasks.images.data import datasets
from onward.tasks.images.data.augment import (
    PRESETS,
    Augmentation,
    AugmentParams,
    augment_image,
    draw_batch,
)
from tests.tasks.images.data.building import build, data_module, fitting, write

EVERYTHING = {"min_area": 0.3, "shift": 0.1, "turn": True, "colour": 0.3, "erase": 0.5}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture
def photos(root):
    for number, size in enumerate([(60, 48), (40, 90), (36, 36), (20, 24), (120, 50)]):
        write(root, *(f"{pet}/{number}{n}.png" for pet in ("cat", "dog") for n in "ab"), size=size)
    return root


@devices
def test_a_batch_is_what_its_images_would_be_one_by_one(photos, device):
    data = build(photos, Context(device=device), resident=True, augment=EVERYTHING)
    source, indices = data.datasets["train"], list(range(16)) * 3
    draws = draws_at(0, len(indices), "test")
    images, labels = (part.cpu() for part in source.batch(indices, draws))
    sides = source.places[indices, 1:].T
    for at, row in enumerate(draw_batch(Augmentation(**EVERYTHING), *sides, draws)):
        alone = augment_image(source.images.pixels(indices[at]), AugmentParams(*row.tolist()), 32)
        assert (images[at].float() - alone).abs().mean() < 1
    assert labels.tolist() == [source.images.labels[index] for index in indices]


@devices
def test_validation_sees_the_same_pixels_in_larger_batches(photos, device):
    usual = data_module(photos, batch_size=1, resident=False, split_by="order")
    data = data_module(
        photos, Context(device=device), batch_size=1, resident=True, split_by="order"
    )
    images, _ = data.splits["val"].batch([0, 1, 2, 3], draws_at(0, 4))
    assert images.cpu().equal(torch.cat([batch[0] for batch in usual.val_dataloader()]))
    assert data.val_dataloader().batch_size == 4


def test_a_samples_randomness_follows_from_its_position_alone(photos):
    source = build(photos, resident=True, augment=EVERYTHING).datasets["train"]
    whole, _ = source.batch(list(range(8)), draws_at(40, 8, "seed", 1))
    part, _ = source.batch([5, 6], draws_at(45, 2, "seed", 1))
    later, _ = source.batch([5, 6], draws_at(45, 2, "seed", 2))
    assert (whole[5:7].int() - part).abs().max() <= 1  # another batch may round otherwise
    assert (later.int() - part).abs().max() > 50


@pytest.mark.parametrize("preset", PRESETS)
def test_the_draws_are_spread_as_those_for_single_images(preset):
    count, augmentation = 4000, PRESETS[preset]
    batch = draw_batch(augmentation, np.full(count, 60), np.full(count, 48), draws_at(0, count))
    with seeded("singly"):
        singly = np.array([augmentation.draw(60, 48) for _ in range(count)], float)
    assert (abs(batch.mean(0) - singly.mean(0)) <= 0.1 * singly.std(0)).all()
    assert batch.std(0) == pytest.approx(singly.std(0), rel=0.1)


def test_images_grow(photos):
    data = build(photos, None, fitting(96, 96), resident=True, grow_epochs=2, augment="none")
    data.datasets["train"].set_epoch(0)
    assert data.datasets["train"].batch([0], draws_at(0, 1))[0].shape == (1, 3, 48, 48)


def test_what_cannot_stay_on_the_device_is_refused(photos, monkeypatch):
    with pytest.raises(UserError, match=r"data\.resident=false"):
        build(photos, resident=True, transform={"_target_": "torch.nn.Identity"})
    monkeypatch.setattr(datasets, "free_bytes", lambda *_: 1000)
    with pytest.raises(UserError, match=r"data\.resident=false"):
        build(photos, resident=True).datasets["val"].batch([0], draws_at(0, 1))
