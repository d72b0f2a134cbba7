import random

import pytest

from benchmarks.soak import CONFIGURATIONS, ON_IMAGES, soak
from tests.tasks.images.image_folders import write_images


@pytest.mark.slow
def test_images_resume_exactly_with_augmentation_mixup_and_dropout(onward, tmp_path, images):
    command = (
        *("drill", f"data.root={images}", "model=small_cnn", "data.batch_size=12", "threads=1"),
        *("data.augment=strong", "model.mixup=0.4", "model.cutmix=1", "model.dropout=0.2"),
        "callbacks=ema",
    )
    assert "identical" in onward(*command).output


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_IMAGES)
def test_random_kills_change_nothing(onward, tmp_path, name):
    write_images(tmp_path / "images", per_class=20)
    assert soak(onward, CONFIGURATIONS[name], kills=2, chance=random.Random(name))["kills"] == 2
