"""A run's index.bin, and runs on archives and shards."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from lightning import Callback

from onward.task import Context
from onward.tasks.images.data import preparing
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.preparing import DataStats, prepare_splits, resolve_data
from onward.tasks.images.data.records import Records, as_row
from tests.runs import SELF_KILL, assert_same_runs, flip_bit, load
from tests.tasks.images.data.building import (
    DEFAULTS,
    fitting,
    plain_pixels,
    write,
    write_classes,
    write_shards,
)
from tests.tasks.images.data.test_packed_sources import write_shard

TRAIN = ("train", "model=small_cnn", "threads=1", "logger=csv", "data.batch_size=8")
TRAIN += ("data.image_size=16", "trainer.max_epochs=2", "data.num_workers=0")


@pytest.fixture
def listings(monkeypatch):
    calls, listing = [], preparing.stored_listing
    monkeypatch.setattr(preparing, "stored_listing", lambda *a: calls.append(a) or listing(*a))
    return calls


def launch(root, run, is_follower=False, **settings):
    run.mkdir(exist_ok=True)
    config = DEFAULTS.updated({"seed": 0, "data.root": str(root)} | settings)
    context = Context(folder=None if is_follower else run, origin=run, is_follower=is_follower)
    stats = DataStats.of_run(config, context)
    return prepare_splits(resolve_data(config, stats, "cpu"), context, stats, fitting())


def write_source(root, kind):
    if kind == "shards":
        return write_shards(root, each=3)
    if kind == "parquet":
        write_shard(root / "all.parquet", ["a", "b"] * 5)
        return root / "all.parquet"
    write_classes(root / "wrapper", cat=5, dog=5)
    return shutil.make_archive(root, "zip", root) if kind == "zip" else root


@pytest.mark.parametrize("kind", ["folders", "zip", "shards", "parquet"])
def test_only_the_first_rank_of_the_first_launch_lists_the_images(tmp_path, listings, kind):
    root, run = write_source(tmp_path / "data", kind), tmp_path / "run"
    first = launch(root, run)
    for is_follower in (True, False):
        again = launch(root, run, is_follower, **{"data.cache_gb": 0})
        assert again.description() == first.description()
        assert again.summary() == first.summary()
        assert (plain_pixels(again) == plain_pixels(first)).all()
    assert len(listings) == 1


CHANGES = {
    "a new image": lambda root, run: write(root, "cat/new.png") and {},
    "a rewritten image": lambda root, run: write(root, "cat/0.png", size=(50, 50)) and {},
    "a damaged index": lambda root, run: flip_bit(run / "index.bin"),
    "a lost split": lambda root, run: (run / "split.jsonl").unlink(),
    "another seed": lambda root, run: {"seed": 1},
    "another fraction": lambda root, run: {"data.val_fraction": 0.5},
    "a map": lambda root, run: {"data.label_map": {"cat": "lion"}},
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_index_that_may_be_wrong_is_made_again(tmp_path, listings, change):
    root, run = write_classes(tmp_path / "data", cat=8, dog=8), tmp_path / "run"
    launch(root, run)
    settings = CHANGES[change](root, run) or {}
    now = launch(root, run, **settings)
    assert len(listings) == 2
    assert now.description() == launch(root, tmp_path / "fresh", **settings).description()


def test_pixels_leave_room_for_what_is_unpacked(tmp_path, monkeypatch):
    root = write_classes(tmp_path / "data", size=(12, 12), cat=40, dog=40)
    archive, settings = shutil.make_archive(root, "gztar", root), {"data.cache_gb": 3e-4}
    pixels = []
    for launches in range(2):
        monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / str(launches)))
        pixels.append(
            plain_pixels(launch(archive, tmp_path / "run", **settings | {"data.fit": "pad"}))
        )
    assert (pixels[0] == pixels[1]).all()


def test_an_edited_table_is_read_again(tmp_path):
    root, table = write_classes(tmp_path / "data", images=8), tmp_path / "labels.csv"
    for labels in ("ab", "xy"):
        table.write_text("\n".join(["file,label", *(f"{n}.png,{labels[n % 2]}" for n in range(8))]))
        assert launch(root, tmp_path / "run", **{"data.labels": str(table)}).classes == [*labels]


def test_a_table_alone_has_an_index_too(tmp_path, listings):
    table = write_classes(tmp_path / "data", images=8) / "labels.csv"
    table.write_text("\n".join(["file,label", *(f"{n}.png,{n % 2}" for n in range(8))]))
    first, again = (launch("", tmp_path / "run", **{"data.labels": str(table)}) for _ in range(2))
    assert len(listings) == 1 and (plain_pixels(first) == plain_pixels(again)).all()


def test_records_keep_any_name():
    names = ["crème/雪.png", 'a"b\\c.png', "latin\udce9.png", "x" * 300]
    images = [ImageRecord(name, name, "val", name, 2**64 - 1 - n) for n, name in enumerate(names)]
    assert list(Records.of(images)) == images and Records.of(images)[-1] == images[-1]
    for image in images:
        assert as_row(image) == json.dumps([*image[:3], f"{image.digest:016x}"])


@pytest.mark.slow
def test_an_archive_trains_to_the_bits_of_its_folder(onward, tmp_path):
    root = write_classes(tmp_path / "photos", cat=12, dog=12)
    onward(*TRAIN, f"data.root={root}", "run_dir=folder")
    onward(*TRAIN, f"data.root={shutil.make_archive(root, 'zip', root)}", "run_dir=zip")
    assert_same_runs(tmp_path / "folder", tmp_path / "zip")


@pytest.mark.slow
def test_shards_go_on_from_the_same_sample_on_another_number_of_ranks(onward, tmp_path):
    words = (*TRAIN, f"data.root={write_shards(tmp_path / 'shards', shards_a_class=6, each=5)}")
    words += ("checkpoint.every_n_steps=1", "+callbacks.seen._target_=" + f"{__name__}.Seen")
    onward(*words, "run_dir=unbroken")
    onward(*words, "run_dir=run", SELF_KILL.format([5]), status=-signal.SIGKILL)
    onward("train", "run_dir=run", "ckpt_path=last", "trainer.devices=2", words[-1])
    assert load(tmp_path / "run")["global_step"] == load(tmp_path / "unbroken")["global_step"]
    assert seen(tmp_path / "run") == seen(tmp_path / "unbroken")


class Seen(Callback):
    def on_train_batch_start(self, trainer, *_):
        with Path(trainer.default_root_dir, f"seen-{trainer.global_rank}").open("a") as file:
            for name in trainer.train_dataloader.describe_batch():
                print(trainer.global_step, name, file=file)


def seen(run):
    return {line for file in run.glob("seen-*") for line in file.read_text().splitlines()}
