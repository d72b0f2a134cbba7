import os
import resource

import numpy as np
import pytest

from onward.engine.errors import UserError
from onward.tasks.images.model.feature_store import FeatureStore
from tests.runs import flip_bit


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))


def part(key, value):
    store = FeatureStore(key)
    store.make_room(40_000, bound=100_000)
    return store.part("rows", (100, 100), lambda rows: rows.fill(value))


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 500), flip_bit])
def test_a_part_is_computed_once_and_again_if_it_is_damaged(damage):
    assert part("key", 1)[99, 99] == part("key", 2)[99, 99] == 1
    damage(FeatureStore("key").folder / "rows.f32")
    assert np.all(part("key", 3) == 3)


def test_mapped_parts_keep_no_descriptors():
    limits, store = resource.getrlimit(resource.RLIMIT_NOFILE), FeatureStore("key")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))  # as on macOS
    try:
        parts = [store.part(str(n), (2, 2), lambda rows, n=n: rows.fill(n)) for n in range(300)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [rows[1, 1] for rows in parts] == list(range(300))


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
