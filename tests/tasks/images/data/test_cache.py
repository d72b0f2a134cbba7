import os
import pickle
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from onward.engine.errors import UserError
from onward.tasks.images.data import duplicates
from onward.tasks.images.data.cache import Reader
from onward.tasks.images.data.duplicates import MIN_SIDE
from onward.tasks.images.preprocessing import Preprocessing
from tests.runs import flip_bit
from tests.tasks.images.data.building import build, fitting, photo, write, write_classes


@pytest.fixture(autouse=True)
def one_entry_a_set(monkeypatch):
    """The search for duplicates would add one of thumbnails."""
    monkeypatch.setattr(duplicates, "MIN_SIDE", 10_000)


@pytest.fixture
def photos(root):
    names = [f"{label}/{n}.jpg" for label in ("cat", "dog") for n in range(10)]
    write(root, *names, size=(200, 150))
    write(root, "cat/small.png", size=(11, 20))
    return write(root, "dog/strip.png", size=(900, 40))


@pytest.fixture
def reads(monkeypatch):
    """The names of the images that were decoded."""
    names, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, name: names.append(name) or read(self, name))
    return names


def items(data):
    random.seed(0)
    return torch.stack([split[i][0] for split in data.datasets.values() for i in range(len(split))])


def entries(cache_folder):
    return {path for path in (cache_folder / "pictures").iterdir() if path.is_dir()}


def test_each_image_is_decoded_once(photos, reads):
    items(build(photos))
    items(build(photos, seed=1, augment="strong"))
    assert len(reads) == len(set(reads)) == 22


def test_after_a_change_only_new_images_are_decoded(photos, cache_folder, monkeypatch):
    monkeypatch.setattr(duplicates, "MIN_SIDE", MIN_SIDE)  # nor are the thumbnails made again
    build(photos)
    (photos / "cat/0.jpg").rename(photos / "dog/moved.jpg")
    (photos / "cat/1.jpg").unlink()
    write(photos, "cat/new.jpg", size=(200, 150))
    decoded, reduced = set(), Preprocessing.reduced
    monkeypatch.setattr(
        Preprocessing, "reduced", lambda self, file: decoded.add(file) or reduced(self, file)
    )
    warm = items(build(photos))
    assert [Path(file).name for file in decoded] == ["new.jpg"]
    shutil.rmtree(cache_folder)
    assert torch.equal(items(build(photos)), warm)


def test_cold_warm_deleted_partial_and_absent_caches_give_the_same_bits(photos, cache_folder, said):
    cold = items(build(photos))
    warm = build(photos)
    copied = pickle.dumps(warm)
    assert torch.equal(items(pickle.loads(copied)), cold)
    shutil.rmtree(cache_folder)
    cases = [warm, pickle.loads(copied), build(photos, cache_gb=0), build(photos, cache_gb=5e-5)]
    assert "12 images do not fit" in said.text
    shutil.rmtree(cache_folder)
    cache_folder.write_text("a file in the way")
    for data in [*cases, build(photos)]:
        assert torch.equal(items(data), cold)
    assert "No image cache" in said.text


def test_the_cache_gives_what_predict_sees(photos):
    for images in build(photos).datasets.values():
        for index in range(len(images)):
            assert torch.equal(images.plain(index), fitting().load(images.describe(index)))


def test_a_rewritten_file_is_noticed_even_with_its_size_and_time_kept(root):
    write_classes(root, ["train", "val"], cat=1, dog=1)
    path = root / "val/cat/0.png"
    photo("old").save(path, "BMP")
    before = path.stat()
    build(root)
    photo("new").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert torch.equal(build(root).datasets["val"][0][0], fitting().load(path))


def test_a_file_changed_while_streaming_is_named(photos):
    val = build(photos, cache_gb=0).datasets["val"]
    photo("new").save(val.describe(0))
    with pytest.raises(UserError, match="changed during the run"):
        val[0]


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip_bit,
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", ["pixels.u8", "index.npy", "problems.json"])
def test_a_damaged_entry_is_named_and_built_again(photos, cache_folder, said, part, damage):
    expected = items(build(photos))
    (entry,) = entries(cache_folder)
    assert "damaged" not in said.text
    DAMAGE[damage](entry / part)
    assert torch.equal(items(build(photos)), expected)
    assert f"{part} is damaged" in said.text


def test_the_least_recently_used_entry_goes_at_the_bound(photos, cache_folder):
    def entry(resize):
        data = build(photos, preprocessing=fitting(32, resize), cache_gb=3.5e-4)
        return data.datasets["val"].cache.entry

    first, second = entry(36), entry(37)
    for when, folder in enumerate((first, second), start=1):
        os.utime(folder, (when, when))  # a file's clock ticks too slowly to tell them apart
    entry(36)
    third = entry(38)
    assert entries(cache_folder) == {first, third}


def test_two_builders_decode_once(photos, reads):
    start = threading.Barrier(2)

    def builder(_):
        start.wait()
        return build(photos)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(builder, range(2))
    assert len(reads) == 22
    assert torch.equal(items(first), items(second))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_builder_leaves_nothing_in_the_way(photos, cache_folder):
    if (child := os.fork()) == 0:
        try:
            Reader.read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            build(photos)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (unfinished,) = entries(cache_folder)
    data = build(photos)
    assert entries(cache_folder) == {data.datasets["val"].cache.entry} != {unfinished}
    assert torch.equal(items(data), items(build(photos, cache_gb=0)))


def test_the_cache_command_clears_only_what_is_ours(photos, cache_folder, onward):
    build(photos)
    (cache_folder / "other.txt").touch()
    assert "decoded images" in onward("cache").output
    assert entries(cache_folder)
    onward("cache", "clear=true")
    assert [path.name for path in cache_folder.iterdir()] == ["other.txt"]


def test_training_data_inside_the_cache_folder_is_never_deleted(cache_folder, onward):
    mine = write_classes(cache_folder / "pictures", cat=5, dog=5)
    write(cache_folder, "datasets/MNIST/a.png", "features/b/c.png", "built-in/digits/0/d.png")
    files = set(cache_folder.rglob("*.png"))
    for resize in (36, 37):  # the second is past the bound
        build(
            write_classes(cache_folder / "pictures/more", a=3, b=3),
            None,
            fitting(32, resize),
            cache_gb=1e-6,
        )
    files |= set((mine / "more").rglob("*.png"))
    assert "left alone" in onward("cache", "clear=true").output
    assert (
        set(filter(Path.is_file, cache_folder.rglob("*"))) - set(cache_folder.rglob("*.lock"))
        == files
    )
