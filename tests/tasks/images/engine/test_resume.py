import random

import pytest

from benchmarks.soak import CONFIGURATIONS, ON_PICTURES, soak
from tests.tasks.images.picture_folders import write_pictures


@pytest.mark.slow
def test_pictures_resume_exactly_with_augmentation_mixup_and_dropout(onward, tmp_path, pictures):
    command = (
        *("drill", f"data.root={pictures}", "model=small_cnn", "data.batch_size=12", "threads=1"),
        *("data.augment=strong", "model.mixup=0.4", "model.cutmix=1", "model.dropout=0.2"),
        "callbacks=ema",
    )
    assert "identical" in onward(*command).output


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_PICTURES)
def test_random_kills_change_nothing(onward, tmp_path, name):
    write_pictures(tmp_path / "pictures", per_class=20)
    assert soak(onward, CONFIGURATIONS[name], kills=2, chance=random.Random(name))["kills"] == 2
