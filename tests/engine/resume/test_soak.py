import random

import pytest

from benchmarks.soak import CONFIGURATIONS, soak
from tests.tasks.images.picture_folders import write_pictures


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_random_kills_change_nothing(onward, tmp_path, name):
    write_pictures(tmp_path / "pictures", per_class=20)
    assert soak(onward, CONFIGURATIONS[name], kills=2, chance=random.Random(name))["kills"] == 2
