import random

import pytest

from benchmarks.soak import CONFIGURATIONS, ON_IMAGES, soak


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if name not in ON_IMAGES])
def test_random_kills_change_nothing(onward, name):
    assert soak(onward, CONFIGURATIONS[name], kills=2, chance=random.Random(name))["kills"] == 2
