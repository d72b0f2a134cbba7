import shutil
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs import NOISY, RESUME, assert_same_runs, load, metric_rows, sabotage, summary

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    return module_onward.cwd / "unbroken"


@pytest.mark.parametrize(
    "moment",
    [
        "on_fit_start 0",
        "on_train_batch_end 1",
        "on_after_backward 6",
        "on_train_batch_end 8",
        "on_validation_batch_end 8",
        "on_train_epoch_end 8",
        "on_train_epoch_start 8",
        "on_validation_end 12",
        "on_fit_end 12",
    ],
)
def test_a_kill_at_any_moment_changes_nothing(onward, tmp_path, unbroken, moment):
    onward(*NOISY, "run_dir=run", env=sabotage(f"{moment} SIGKILL"), status=KILLED)
    onward(*RESUME, "run_dir=run")
    assert_same_runs(unbroken, tmp_path / "run")


def test_kills_during_a_save_and_during_a_resume_change_nothing(onward, tmp_path, unbroken):
    run = tmp_path / "run"
    onward(
        *NOISY,
        "run_dir=run",
        env=sabotage("on_train_batch_end 6 die_writing"),
        status=-signal.SIGXFSZ,
    )
    assert list(run.glob("checkpoints/.*.partial"))
    onward(*RESUME, "run_dir=run", env=sabotage("on_train_start 5 SIGKILL"), status=KILLED)
    result = onward(*RESUME, "run_dir=run")
    assert "from step-00000005.ckpt" in result.output
    assert not list(run.rglob("*.partial"))
    assert_same_runs(unbroken, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.accumulate_grad_batches=3 callbacks=ema trainer.val_check_interval=3",
        "scheduler=plateau scheduler.patience=0 optimizer.lr=0.3 trainer.val_check_interval=1",
        "scheduler=onecycle trainer.check_val_every_n_epoch=2 optimizer=sgd",
        "scheduler=step scheduler.every_n_epochs=1 trainer.precision=16-mixed amp.force=true",
        "scheduler=constant trainer.check_val_every_n_epoch=null trainer.val_check_interval=5",
        "trainer.max_steps=11 trainer.log_every_n_steps=3 checkpoint.every_n_steps=2",
    ],
)
def test_every_recipe_resumes_exactly(onward, tmp_path, settings):
    command = (*NOISY, *settings.split(), "ckpt_path=last")
    onward(*command, "run_dir=unbroken")
    for step in (4, 5, 7):
        order = sabotage(f"on_train_batch_end {step} settled_SIGKILL")
        onward(*command, "run_dir=killed", env=order, status=KILLED)
    assert "Changed" not in onward(*command, "run_dir=killed").output
    assert_same_runs(tmp_path / "unbroken", tmp_path / "killed")


@pytest.mark.slow
def test_the_worker_count_changes_nothing(onward, tmp_path, unbroken):
    order = sabotage("on_train_batch_end 7 SIGKILL")
    onward(*NOISY, "run_dir=run", "data.num_workers=2", env=order, status=KILLED)
    assert "Changed" not in onward(*RESUME, "data.num_workers=1", "run_dir=run").output
    assert_same_runs(unbroken, tmp_path / "run")


def test_another_seed_gives_another_run(onward, tmp_path, unbroken):
    onward(*NOISY, "run_dir=run", "seed=1")
    assert summary(tmp_path / "run")["metrics"] != summary(unbroken)["metrics"]


@pytest.mark.slow
def test_early_stopping_stops_at_the_same_step_and_stays_stopped(onward, tmp_path):
    command = (*NOISY, "callbacks=early_stopping", "trainer.max_epochs=9", "ckpt_path=last")
    command += ("callbacks.early_stopping.min_delta=99", "callbacks.early_stopping.patience=2")
    onward(*command, "run_dir=unbroken")
    onward(*command, "run_dir=run", env=sabotage("on_train_batch_end 11 SIGKILL"), status=KILLED)
    onward(*command, "run_dir=run")
    assert_same_runs(tmp_path / "unbroken", tmp_path / "run")
    assert "stopped early" in onward(*command, "run_dir=run").output
    assert summary(tmp_path / "run")["global_step"] == 12
    onward(*command, "run_dir=run", "callbacks.early_stopping.patience=3")
    assert summary(tmp_path / "run")["global_step"] == 16


@pytest.mark.slow
def test_a_resume_reads_only_the_samples_still_to_come(onward, tmp_path):
    command = (*NOISY, "trainer.max_epochs=1", "run_dir=run", "ckpt_path=last")
    onward(*command, env=sabotage("on_train_batch_end 3 SIGTERM"), status=143)
    onward(*command, env={"TRAIL": "trail"})
    assert len((tmp_path / "trail-44").read_text().split()) == 12


@pytest.mark.slow
def test_a_moved_run_resumes_with_its_best_score(onward, tmp_path, unbroken):
    onward(*NOISY, "run_dir=here", env=sabotage("on_train_batch_end 10 SIGKILL"), status=KILLED)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    shutil.rmtree(tmp_path / "here")
    onward(*RESUME, "run_dir=there")
    assert_same_runs(unbroken, tmp_path / "there")
    assert not (tmp_path / "here").exists()


@pytest.mark.slow
def test_tensorboard_shows_each_step_once(onward, tmp_path):
    command = (*NOISY, "logger=tensorboard", "checkpoint.every_n_steps=null", "run_dir=run")
    for step in (3, 7, 11):
        order = sabotage(f"on_train_batch_end {step} settled_SIGKILL")
        onward(*command, "ckpt_path=last", env=order, status=KILLED)
    onward(*RESUME, "run_dir=run")
    curve = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/step_loss")
    rows = [row for row in metric_rows(tmp_path / "run") if row["train/step_loss"]]
    assert [point.step for point in curve] == list(range(12))
    assert [point.value for point in curve] == [float(row["train/step_loss"]) for row in rows]


@pytest.mark.slow
def test_an_extended_run_equals_a_longer_one_under_a_constant_rate(onward, tmp_path):
    onward(*NOISY, "scheduler=constant", "run_dir=long")
    onward(*NOISY, "scheduler=constant", "run_dir=short", "trainer.max_epochs=2")
    assert "nothing to do" in onward(*RESUME, "run_dir=short").output
    assert load(tmp_path / "short")["global_step"] == 8
    assert (
        "trainer.max_epochs: 2 -> 3"
        in onward(*RESUME, "run_dir=short", "trainer.max_epochs=3").output
    )
    assert_same_runs(tmp_path / "long", tmp_path / "short")


@pytest.mark.slow
def test_changed_data_is_named_and_can_be_accepted(onward, tmp_path):
    onward(*NOISY, "run_dir=run", env=sabotage("on_train_batch_end 6 SIGTERM"), status=143)
    refusal = onward(
        *RESUME, "run_dir=run", "optimizer.lr=0.001", env={"ROWS": "60"}, status=2
    ).output
    assert "44 samples then, 60 now" in refusal and "allow_data_change=true" in refusal
    onward(*RESUME, "run_dir=run", "allow_data_change=true", env={"ROWS": "60"})
    assert summary(tmp_path / "run")["global_step"] == 6 + 3 + 5
