import json
from functools import partial

import pytest
import torch
from lightning import Callback

from onward.engine.checkpoint.archive import read_archive
from onward.engine.diagnose.guard import NonFiniteGuard
from tests.engine.diagnose.faulty import BATCH, ODD, SIZE, task
from tests.engine.diagnose.verdicts import replay_words, stopped

EPOCH = SIZE // BATCH
LATE = "guard.every_n_steps=50"  # as on a GPU
SPLIT = "trainer.split_batches=true"
HALF = ["trainer.precision=16-mixed", "amp.force=true", "amp.init_scale=8"]


def kept(onward, run):
    (path,) = (onward.cwd / run / "non-finite").iterdir()
    return read_archive(path)


def weights(onward, run):
    return read_archive(onward.cwd / run / "checkpoints/last.ckpt")["state_dict"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [[], [LATE], [LATE, SPLIT, "trainer.accumulate_grad_batches=2"], HALF]
)
def test_a_bad_sample_is_named_and_nothing_after_it_is_saved(onward, more):
    output, step = stopped(onward, *task(data="late_nan"), "checkpoint.every_n_steps=1", *more)
    assert EPOCH < step <= 2 * EPOCH
    assert f"Affected: square-{ODD}.png\n" in output
    assert "the output of conv (Conv2d)" in output
    last = read_archive(onward.cwd / "run/checkpoints/last.ckpt")
    assert last["global_step"] == step - 1
    assert f"Saved up to step {step - 1}." in output
    assert json.loads((onward.cwd / "run/summary.json").read_text())["status"] == "failed"
    assert f"square-{ODD}.png" in onward(*replay_words(output), status=2).output


def test_a_stopped_run_does_not_wait_for_its_loader_workers(onward):
    command = onward.start("train", *task(data="late_nan"), LATE, "data.num_workers=1")
    command.wait_until(lambda: "Saved up to step" in command.output)
    command.process.join(30)
    assert command.process.exitcode == 1 and "Traceback" not in command.output


def test_looking_late_keeps_the_same_step_as_looking_at_once(onward):
    words = task(model="unlucky")
    (output, step), (late_output, late_step) = (
        stopped(onward, *words, run="now"),
        stopped(onward, *words, LATE, run="late"),
    )
    assert step == late_step
    assert step % EPOCH not in (0, 1), "choose a fault in the middle of an epoch"
    now, late = kept(onward, "now"), kept(onward, "late")
    assert now["batches"][0]["samples"] == late["batches"][0]["samples"]
    assert now["batches"][0]["batch"][0].equal(late["batches"][0]["batch"][0])
    assert now["state_dict"]["conv.weight"].equal(late["state_dict"]["conv.weight"])
    for told in (output, late_output, onward(*replay_words(late_output), status=2).output):
        assert "the output of middle (Middle)" in told  # so the randomness was the same too
    assert "now has a finite loss" in onward(*replay_words(output), "model.fault=null").output


@pytest.mark.parametrize("more", [[], [LATE]])
def test_a_bad_gradient_is_traced_to_its_operation(onward, more):
    output, step = stopped(onward, *task(model="root"), *more)
    assert step == 1
    assert "non-finite gradient" in output
    assert "SqrtBackward0, in middle (Middle)" in output


@pytest.mark.parametrize("more", [[], [LATE]])
def test_a_bad_update_names_the_weight(onward, more):
    output, step = stopped(
        onward, *task(), "optimizer.lr=1e30", "optimizer.weight_decay=1e30", *more
    )
    assert step == 1
    assert "non-finite weight" in output
    assert "after the update conv.weight" in output


def test_an_overflow_is_left_to_the_scaler(onward):
    onward("train", *task(data="overflow"), *HALF, "run_dir=run")
    last = read_archive(onward.cwd / "run/checkpoints/last.ckpt")
    assert last["MixedPrecision"]["skipped_steps"] == 1


def test_a_scaler_that_cannot_back_off_further_is_not_left_to_spin(onward):
    output, step = stopped(onward, *task(model="root"), *HALF)
    assert step == 4  # the scale was 8, 4, 2 and 1
    assert "SqrtBackward0" in output


def test_watching_changes_no_bit(onward):
    choices = {"now": [], "late": [LATE], "off": ["guard.enabled=false", "guard.preflight=false"]}
    for run, words in choices.items():
        onward("train", *task(), *words, f"run_dir={run}")
    for run in ("now", "late"):
        torch.testing.assert_close(weights(onward, run), weights(onward, "off"), rtol=0, atol=0)
        tables = [(onward.cwd / name / "metrics.csv").read_text() for name in (run, "off")]
        assert tables[0].count("\n") == tables[1].count("\n")


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [LATE], ["trainer.strategy=fsdp"]])
def test_all_ranks_stop_with_one_message(onward, more):
    output, _ = stopped(onward, *task(data="late_nan"), "trainer.devices=2", SPLIT, *more)
    assert f"Affected: square-{ODD}.png\n" in output
    assert f"Saved up to step {EPOCH}." in output
    assert f"square-{ODD}.png" in onward(*replay_words(output), status=2).output


@pytest.mark.parametrize("pretend", ["cuda", pytest.param(None, marks=pytest.mark.cuda)])
def test_on_a_gpu_the_host_waits_only_when_it_looks(onward, pretend):
    watch = "+callbacks.syncs._target_=tests.engine.diagnose.test_guard.NoSyncInGuard"
    words = (*task(data="late_nan"), "trainer.precision=32-true", watch)
    output, _ = stopped(onward, *words, on=pretend)
    assert f"Affected: square-{ODD}.png\n" in output


class NoSyncInGuard(Callback):
    """Makes any sync in the guard's hooks an error, from the second step on."""

    def on_train_start(self, trainer, pl_module):
        guard = next(c for c in trainer.callbacks if isinstance(c, NonFiniteGuard))
        for name in (
            "train_batch_start",
            "before_backward",
            "before_optimizer_step",
            "train_batch_end",
        ):
            setattr(guard, f"on_{name}", partial(self.strictly, getattr(guard, f"on_{name}")))

    def strictly(self, hook, trainer, *arguments):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step > 1 else "default")
        hook(trainer, *arguments)
        torch.cuda.set_sync_debug_mode("default")
