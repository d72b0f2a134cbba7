import os
import shutil

import pytest
import torch

from tests.runs import (
    CONF,
    NOISY,
    RESUME,
    assert_same_runs,
    flip_bit,
    load,
    sabotage,
    saved_steps,
    summary,
)

DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "flipped": flip_bit,
}


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    return module_onward.cwd / "unbroken"


@pytest.fixture
def run(onward, tmp_path):
    onward(*NOISY, "run_dir=run", env=sabotage("on_train_batch_end 10 SIGTERM"), status=143)
    return tmp_path / "run"


def ranking(run):
    validations = load(run)["onward"]["validations"]
    return sorted(validations, key=lambda step: validations[step]["val/loss"])


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_is_set_aside_for_the_one_before(onward, run, unbroken, damage):
    DAMAGE[damage](run / "checkpoints/last.ckpt")
    output = onward(*RESUME, "run_dir=run").output
    assert "step-00000010.ckpt is damaged" in output and "at step 9" in output
    assert (run / "checkpoints/step-00000010.ckpt.damaged").exists()
    assert_same_runs(unbroken, run)


def test_with_no_sound_checkpoint_it_stops_every_time(onward, run):
    for step in saved_steps(run):
        flip_bit(run / f"checkpoints/step-{step:08}.ckpt")
    for _ in range(2):
        assert "No checkpoint in" in onward(*RESUME, "run_dir=run", status=2).output
    shutil.rmtree(run / "checkpoints")
    assert "are gone" in onward(*RESUME, "run_dir=run", status=2).output


def test_a_copy_of_last_is_enough_when_the_step_files_are_lost(onward, run, unbroken):
    for path in run.glob("checkpoints/step-*"):
        path.unlink()
    assert "at step 10" in onward(*RESUME, "run_dir=run").output
    assert_same_runs(unbroken, run)


def test_a_damaged_best_falls_to_the_runner_up(onward, run):
    best, runner_up = ranking(run)
    flip_bit(run / "checkpoints/best.ckpt")
    output = onward("eval", CONF, "run_dir=run", "ckpt_path=best").output
    assert f"(step {best}) is damaged or gone; using the runner-up, step {runner_up}" in output


def test_the_last_and_the_best_are_kept_as_hard_links(onward, tmp_path):
    keep = ("checkpoint.keep_last=3", "checkpoint.keep_best=2", "checkpoint.mode=max")
    onward(*NOISY, "run_dir=run", "trainer.val_check_interval=1", *keep)
    run = tmp_path / "run"
    best = ranking(run)[::-1][:2]
    assert saved_steps(run) == sorted({10, 11, 12, *best})
    assert (run / "checkpoints/last.ckpt").samefile(run / "checkpoints/step-00000012.ckpt")
    assert (run / "checkpoints/best.ckpt").samefile(run / f"checkpoints/step-{best[0]:08}.ckpt")
    assert summary(run)["metrics"]["val/loss"] == load(run, "best")["onward"]["metrics"]["val/loss"]


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ("checkpoint.every_n_steps=5", [5, 10, 12]),
        ("checkpoint.every_n_epochs=2", [8, 12]),
        ("checkpoint.every_n_minutes=1e-9", list(range(1, 13))),
    ],
)
def test_each_rule_saves_when_it_says(onward, tmp_path, rule, steps):
    off = [f"checkpoint.every_n_{unit}=null" for unit in ("steps", "epochs", "minutes")]
    onward(
        *NOISY, "run_dir=run", "trainer.limit_val_batches=0", "checkpoint.keep_last=-1", *off, rule
    )
    assert saved_steps(tmp_path / "run") == steps


def test_keeping_no_best_leaves_only_the_last(onward, tmp_path):
    output = onward(*NOISY, "run_dir=run", "checkpoint.keep_best=0", "checkpoint.mode=max").output
    assert "Warning" not in output
    assert saved_steps(tmp_path / "run") == [11, 12]
    assert summary(tmp_path / "run")["best_step"] == 12


def test_two_steps_are_kept_even_when_one_is_asked_for(onward, tmp_path):
    onward(*NOISY, "run_dir=run", "trainer.limit_val_batches=0", "checkpoint.keep_last=1")
    assert saved_steps(tmp_path / "run") == [11, 12]


def test_a_failed_write_stops_the_run_and_spares_the_earlier_checkpoints(
    onward, tmp_path, unbroken
):
    output = onward(
        *NOISY, "run_dir=run", env=sabotage("on_train_batch_end 6 fill_disk"), status=1
    ).output
    assert "Could not write" in output and "step-00000006" in output and "Traceback" not in output
    assert saved_steps(tmp_path / "run") == [4, 5]
    assert summary(tmp_path / "run")["status"] == "failed"
    onward(*RESUME, "run_dir=run")
    assert_same_runs(unbroken, tmp_path / "run")


def test_non_finite_weights_never_replace_sound_ones(onward, tmp_path):
    output = onward(
        *NOISY, "run_dir=run", env=sabotage("on_train_batch_end 6 poison"), status=1
    ).output
    assert "running_var" in output
    assert saved_steps(tmp_path / "run") == [4, 5]
    assert all(
        torch.isfinite(weight).all() for weight in load(tmp_path / "run")["state_dict"].values()
    )


def test_an_unwritable_folder_is_refused_before_training(onward, tmp_path):
    (tmp_path / "file").touch()
    output = onward(*NOISY, "run_dir=file/run", status=2).output
    assert "Cannot write to file/run" in output and "epoch" not in output
