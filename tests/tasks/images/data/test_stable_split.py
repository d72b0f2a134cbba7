"""An image keeps its split when the data around it changes."""

import random
import shutil

import pytest

from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.split import History, StableSplitter, stored_splitter
from tests.tasks.images.data.building import build, names, photo, write_classes


def made_up(count, draw, classes=5):
    return [
        ImageRecord(f"{draw.random()}.jpg", str(number % classes), digest=draw.getrandbits(64))
        for number in range(count)
    ]


def validated(images, seed=0, history=History()):  # noqa: B008
    split = StableSplitter(seed, 0.2, None, 0, history).split(images, {})
    return {image.digest for image in split if image.split == "val"}


CHANGES = {
    "relabel": lambda ps, draw: [p._replace(label="0") for p in ps[:25]] + ps[25:],
    "rename": lambda ps, draw: [p._replace(name=f"a{p.name}") for p in reversed(ps)],
    "add": lambda ps, draw: ps + made_up(25, draw),
    "add a class": lambda ps, draw: ps + [p._replace(label="new") for p in made_up(50, draw)],
    "remove": lambda ps, draw: ps[25:],
}


@pytest.mark.parametrize("change", CHANGES)
def test_nearly_every_validation_image_stays(change):
    for seed in range(20):
        images = made_up(470, draw := random.Random(seed))
        changed = CHANGES[change](images, draw)
        before = validated(images, seed) & {image.digest for image in changed}
        assert len(before & validated(changed, seed)) >= 0.95 * len(before) > 50


def test_what_earlier_weights_met_keeps_its_side_under_any_seed():
    images = made_up(200, random.Random(0))
    val = frozenset(validated(images))
    history = History(frozenset(p.digest for p in images) - val, val)
    assert validated(images, seed=1) != val
    assert validated(images, seed=1, history=history) == val
    assert stored_splitter(StableSplitter(1, 0.2, None, 0, history).to_dict()).history == history


def test_copies_stay_on_one_side_also_if_resized_or_labelled_otherwise(tmp_path):
    write_classes(tmp_path, size=(120, 96), cat=20, dog=20)
    for number in range(20):
        shutil.copy(tmp_path / f"cat/{number}.png", tmp_path / f"dog/same-{number}.png")
        photo(f"dog/{number}.png", (100, 80)).save(tmp_path / f"dog/small-{number}.jpg", quality=85)
    val = set(names(build(tmp_path), "val"))
    assert 4 <= len(val) <= 30
    for number in range(20):
        assert (f"cat/{number}.png" in val) == (f"dog/same-{number}.png" in val)
        assert (f"dog/{number}.png" in val) == (f"dog/small-{number}.jpg" in val)
