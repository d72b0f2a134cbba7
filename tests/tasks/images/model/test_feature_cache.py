import os

import numpy as np
import pytest

from onward.engine.errors import UserError
from onward.tasks.images.model.feature_cache import FeatureStore


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))


def part(key, value):
    store = FeatureStore(key)
    store.make_room(40_000, bound=100_000)
    return store.part("rows", (100, 100), lambda rows: rows.fill(value))


def test_a_part_is_computed_once_and_again_if_it_was_cut():
    assert part("key", 1)[99, 99] == part("key", 2)[99, 99] == 1
    os.truncate(FeatureStore("key").folder / "rows.npy", 500)
    assert part("key", 3)[99, 99] == 3


def test_an_interrupted_part_is_not_taken_for_a_whole_one():
    def interrupted(rows):
        rows[:50] = 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        FeatureStore("key").part("rows", (100, 100), interrupted)
    assert np.all(part("key", 2) == 2)


def test_the_least_recently_used_key_makes_room_and_stays_readable_to_its_run():
    old = part("old", 1)
    part("used", 2)
    os.utime(FeatureStore("old").folder, (0, 0))
    part("new", 3)
    assert {folder.name for folder in FeatureStore("new").folder.parent.iterdir()} == {
        "used",
        "new",
    }
    assert np.all(old == 1)


def test_an_unwritable_cache_names_the_setting(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UserError, match=r"finetune\.cache=false"):
        part("key", 1)
