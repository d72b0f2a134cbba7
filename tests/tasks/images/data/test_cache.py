import itertools
import os
import pickle
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from onward.engine.errors import UserError
from onward.tasks.images.data import decode, digests, duplicates, preparing, signal_checks
from onward.tasks.images.data.duplicates import MIN_SIDE
from onward.tasks.images.data.reader import Reader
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
    assert "No cache in" in said.text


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
@pytest.mark.parametrize("part", ["pixels.u8", "index.npy"])
def test_a_damaged_entry_is_named_and_built_again(photos, cache_folder, said, part, damage):
    expected = items(build(photos))
    (entry,) = entries(cache_folder)
    assert "damaged" not in said.text
    DAMAGE[damage](entry / part)
    assert torch.equal(items(build(photos)), expected)
    assert re.search(rf"{entry}/\S+ is damaged", said.text)
    said.clear()
    assert torch.equal(items(build(photos)), expected)
    assert "damaged" not in said.text


def test_the_least_recently_used_entry_goes_at_the_bound(photos, cache_folder):
    def entry(resize):
        data = build(photos, preprocessing=fitting(32, resize), cache_gb=3.5e-4)
        return data.datasets["val"].cache.entry.folder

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


def killed_in(patched, name, calls, work):
    if (child := os.fork()) == 0:
        try:
            real, count = getattr(patched, name), itertools.count()

            def counted(*arguments):
                if next(count) == calls:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments)

            setattr(patched, name, counted)
            work()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_keeps_what_was_decoded(photos, cache_folder, reads, monkeypatch):
    monkeypatch.setattr(preparing, "available_cores", lambda: 1)
    killed_in(Reader, "read", 15, lambda: build(photos))
    data = build(photos)
    assert len(reads) == 22 - 15
    assert entries(cache_folder) == {data.datasets["val"].cache.entry.folder}
    assert torch.equal(items(data), items(build(photos, cache_gb=0)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_keeps_what_was_hashed(photos, monkeypatch):
    monkeypatch.setattr(digests, "PART", 1)
    killed_in(digests, "digest_of", 15, lambda: build(photos))
    hashed, digest_of = [], digests.digest_of
    monkeypatch.setattr(digests, "digest_of", lambda file: hashed.append(file) or digest_of(file))
    build(photos)
    assert len(hashed) == 22 - 15


def test_touching_or_copying_the_data_makes_no_second_cache(photos, cache_folder, reads, tmp_path):
    build(photos)
    before = entries(cache_folder)
    (photos / "cat/3.jpg").touch()
    build(photos)
    build(shutil.copytree(photos, tmp_path / "scratch", copy_function=shutil.copyfile))
    assert entries(cache_folder) == before and len(reads) == 22


def test_a_cache_near_its_bound_keeps_what_this_launch_has_built(photos, cache_folder, monkeypatch):
    folder = build(photos).datasets["val"].cache.entry.folder
    size = (folder / "pixels.u8").stat().st_size
    shutil.rmtree(cache_folder)
    monkeypatch.setattr(duplicates, "MIN_SIDE", MIN_SIDE)  # the thumbnails then want room too
    build(photos, cache_gb=1.05 * size / 1e9)
    assert (folder / "pixels.u8").stat().st_size == size
    assert sum(path.stat().st_size for path in cache_folder.rglob("*.u8")) <= 1.05 * size


def test_a_lower_bound_keeps_what_still_fits(photos, reads, said):
    expected = items(data := build(photos))
    size = (data.datasets["val"].cache.entry.folder / "pixels.u8").stat().st_size
    reads.clear()
    assert torch.equal(items(build(photos, cache_gb=(size - 10) / 1e9)), expected)
    assert len(set(reads)) == 1 and "damaged" not in said.text


def test_a_large_set_is_decoded_as_it_is_read(root, reads, monkeypatch, said):
    write_classes(root, ["train", "val"], cat=20, dog=20)
    for name in ("train/cat/7.png", "val/dog/7.png"):
        os.truncate(root / name, 200)
    monkeypatch.setattr(preparing, "MOST_DECODED_FIRST", 50)
    monkeypatch.setattr(preparing, "CHECKED", 4)
    monkeypatch.setattr(signal_checks, "SAMPLE", 1)
    data = build(root, augment="none")
    assert len({name for name in reads if name.startswith("train")}) <= 4
    assert data.description()["counts"] == {"train": 40, "val": 39, "test": 0, "skipped": 1}
    assert "val/dog/7.png: cut short" in said.text and "train/cat/7" not in said.text
    train = data.datasets["train"]
    grey = [train.describe(i) for i in range(40) if len(train.plain(i).unique()) == 1]
    assert grey == [str(root / "train/cat/7.png")] and f"{grey[0]}: cut short" in said.text
    reads.clear()
    items(data)
    assert reads == ["train/cat/7.png"]


@pytest.mark.parametrize("decode_first", [True, False])
def test_a_machine_that_cannot_decode_does_not_train_on_grey(root, monkeypatch, decode_first):
    write_classes(root, cat=40, dog=40)
    data = build(root, cache_gb=0, decode_first=decode_first, max_skipped=0.1)
    monkeypatch.setattr(decode, "FORMATS", ("JPEG",))
    monkeypatch.setattr(decode, "PNG_SIGNATURE", b"none")
    for split in ("train", "val"):
        with pytest.raises(UserError, match=r"\.png cannot be decoded"):
            list(map(data.datasets[split].plain, range(len(data.datasets[split]))))


def test_a_large_set_that_is_mostly_unreadable_is_refused(root):
    for path in sorted(write_classes(root, cat=10, dog=10).rglob("*.png"))[5:]:
        os.truncate(path, 200)
    with pytest.raises(UserError, match="too many"):
        build(root, decode_first=False)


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
