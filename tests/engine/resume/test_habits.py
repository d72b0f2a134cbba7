"""What people write in their modules resumes exactly, or is told that it does not."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.runs import assert_same_runs, metric_rows

EXPERIMENT = """\
# @package _global_
defaults:
  - override /data: mine
  - override /model: mine
threads: 1
trainer: {max_epochs: 3, log_every_n_steps: 1}
checkpoint: {every_n_steps: 4}
callbacks: {cut: {_target_: habits.PowerCut}}
"""
TRAIN = ("train", "--config-dir", "conf")
START = (*TRAIN, "experiment=mine", "logger=csv")
BETWEEN_EPOCHS, MID_EPOCH = "1,0", "2,3"

READ_AGAIN = ("StreamedByWorkers",)


@pytest.fixture
def task(tmp_path):
    shutil.copy(Path(__file__).with_name("habits.py"), tmp_path)

    def configure(model, data):
        texts = {
            "experiment": EXPERIMENT,
            "model": f"_target_: habits.{model}\nlr: 0.01",
            "data": f"_target_: habits.{data}",
        }
        for group, text in texts.items():
            (tmp_path / "conf" / group).mkdir(parents=True)
            (tmp_path / "conf" / group / "mine.yaml").write_text(text)

    return configure


def cut(onward, at, *words):
    return onward(*words, "run_dir=broken", env={"CUT_AT": at}, status=-signal.SIGKILL)


def resume(onward, *words):
    return onward(*TRAIN, "run_dir=broken", "ckpt_path=last", *words)


def rates(folder):
    return [float(row["lr"]) for row in metric_rows(folder) if row["lr"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("StepEachEpoch", "DictBatchesFromWorkers"),
        ("OneCycle", "OwnSampler"),
        ("Plateau", "PreparedWithTwoValidations"),
        ("TwoOptimizers", "Data"),
        ("WarmUpThenDecay", "Data"),
        ("SavesItsFactories", "Data"),
        ("CountsForItself", "ReadyMadeBatches"),
        ("Model", "OwnBatchSampler"),
        ("StepEachEpoch", "StreamedByWorkers"),
        ("Model", "StreamedWithState"),
    ],
)
def test_a_run_killed_twice_equals_an_unbroken_one(onward, task, tmp_path, model, data):
    task(model, data)
    whole = onward(*START, "run_dir=whole")
    assert ("without state_dict()" in whole.output) == (data in READ_AGAIN)
    cut(onward, BETWEEN_EPOCHS, *START)
    assert "Resuming" in cut(onward, MID_EPOCH, *TRAIN, "ckpt_path=last").output
    assert "Resuming" in resume(onward).output
    assert_same_runs(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_a_stream_goes_on_where_a_finished_run_left_it(onward, task, tmp_path):
    task("Model", "StreamedWithState")
    onward(*START, "run_dir=whole", "trainer.max_epochs=2")
    onward(*START, "run_dir=broken", "trainer.max_epochs=1")
    resume(onward, "trainer.max_epochs=2")
    assert metric_rows(tmp_path / "whole") == metric_rows(tmp_path / "broken")


@pytest.mark.slow
def test_a_stream_that_is_read_again_says_so_and_keeps_its_plain_average(onward, task, tmp_path):
    task("PlainAverage", "Streamed")
    said = cut(onward, "0,1", *START).output
    assert "iterable without state_dict()" in said
    cut(onward, MID_EPOCH, *TRAIN, "ckpt_path=last")
    resume(onward)
    onward(*START, "run_dir=whole")
    assert_same_runs(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["StepEachEpoch", "OneCycle", "Plateau", "TwoOptimizers"])
def test_an_own_scheduler_follows_a_new_rate_and_length(onward, task, tmp_path, model):
    task(model, "Data")
    changes = ("model.lr=0.002", "trainer.max_epochs=4")
    cut(onward, MID_EPOCH, *START)
    assert "model.lr: 0.01 -> 0.002" in resume(onward, *changes).output
    onward(*START, *changes, "run_dir=whole")
    resumed, from_the_start = rates(tmp_path / "broken"), rates(tmp_path / "whole")
    assert len(resumed) == 20
    assert resumed[12:] == pytest.approx(from_the_start[12:], rel=1e-6)
