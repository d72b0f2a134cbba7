import math
import shutil

import pytest
import torch
import yaml

from tests.runs import (
    CONF,
    NOISY,
    RESUME,
    assert_same_runs,
    load,
    metric_rows,
    sabotage,
    saved_steps,
    summary,
)


@pytest.fixture(scope="module")
def stopped_run(module_onward):
    order = sabotage("on_train_batch_end 6 SIGTERM")
    module_onward(
        *NOISY,
        "run_dir=run",
        "checkpoint.keep_last=-1",
        "scheduler.warmup=0",
        env=order,
        status=143,
    )
    return module_onward.cwd / "run"


@pytest.fixture
def run(stopped_run, tmp_path):
    return shutil.copytree(stopped_run, tmp_path / "runs/old")


def rates(run):
    return [float(row["lr"]) for row in metric_rows(run) if row["lr"]]


def test_a_typed_rate_and_a_longer_schedule_really_apply(onward, run):
    output = onward(
        *RESUME, "optimizer.lr=0.5", "optimizer.weight_decay=0.2", "trainer.max_epochs=4"
    ).output
    assert "optimizer.lr: 0.003 -> 0.5" in output and "no longer the same bit for bit" in output
    expected = [0.5 * (1 + math.cos(math.pi * step / 16)) / 2 for step in range(6, 16)]
    assert rates(run)[6:] == pytest.approx(expected)
    (optimizer,) = load(run)["optimizer_states"]
    assert optimizer["param_groups"][0]["weight_decay"] == 0.2
    assert optimizer["state"][0]["step"] == 16  # the moments were kept


def test_typed_settings_outlive_a_kill_before_the_next_save(onward, run):
    onward(*RESUME, "optimizer.lr=0.5", env=sabotage("on_train_start 6 SIGKILL"), status=-9)
    onward(*RESUME)
    assert rates(run)[6] == pytest.approx(0.25)


def test_a_typed_group_replaces_its_subtree(onward, run):
    output = onward(*RESUME, "optimizer=sgd", "scheduler=constant").output
    assert "SGD starts with no history" in output
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert "betas" not in saved["optimizer"] and "floor" not in saved["scheduler"]
    assert rates(run)[6:] == pytest.approx([0.03] * 6)


def test_another_batch_size_continues_at_the_same_sample(onward, run, tmp_path):
    onward(*RESUME, "data.batch_size=4", env={"TRAIL": "trail"})
    assert len((tmp_path / "trail-44").read_text().split()) == (44 - 24) + 44
    assert summary(run)["global_step"] == 6 + 5 + 11


@pytest.mark.parametrize("change", ["model.width=8", "model._target_=tests.noisy_task.Nudge"])
def test_another_architecture_is_refused_by_name_and_does_not_stick(onward, run, change):
    before = (run / "config.yaml").read_text()
    output = onward(*RESUME, change, status=2).output
    assert change.partition("=")[0] in output and "model.weights" in output and "run_dir" in output
    assert (run / "config.yaml").read_text() == before
    assert summary(run)["status"] == "stopped"


def test_an_older_checkpoint_forks_a_run_that_ends_the_same(onward, run, tmp_path):
    output = onward("train", CONF, f"ckpt_path={run}/checkpoints/step-00000005.ckpt").output
    assert "Forking" in output
    assert saved_steps(run) == [1, 2, 3, 4, 5, 6]
    (fork,) = set((tmp_path / "runs").iterdir()) - {run}
    onward(*RESUME, f"run_dir={run}")
    assert_same_runs(run, fork)


def test_a_checkpoint_copied_alone_resumes(onward, run, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "unrelated.txt").touch()
    shutil.copy(run / "checkpoints/last.ckpt", tmp_path / "checkpoints/alone.ckpt")
    onward("train", CONF, "ckpt_path=checkpoints/alone.ckpt", "run_dir=new")
    assert not (tmp_path / "new/unrelated.txt").exists()
    onward(*RESUME, f"run_dir={run}")
    torch.testing.assert_close(
        load(tmp_path / "new")["state_dict"], load(run)["state_dict"], rtol=0, atol=0
    )


def test_a_named_checkpoint_is_never_pruned(onward, run):
    named = run / "checkpoints/step-00000006.ckpt"
    onward("train", CONF, f"ckpt_path={named}", "checkpoint.keep_last=2", "checkpoint.keep_best=1")
    assert {6, 11, 12} <= set(saved_steps(run)) <= {4, 6, 8, 11, 12}


def test_a_run_folder_is_not_overwritten(onward, run):
    assert "ckpt_path=last" in onward(*NOISY, f"run_dir={run}", status=2).output
    assert saved_steps(run)[-1] == 6


def test_stored_targets_and_interpolations_are_only_data(onward, run, tmp_path):
    assert "tests.noisy_task" in onward("train", "ckpt_path=last", status=2).output
    settings = yaml.safe_load((run / "config.yaml").read_text())
    for target in ("os.mkdir", "onward.engine.files.Path", "onward.engine.files.os.mkdir"):
        settings["callbacks"]["planted"] = {"_target_": target, "_args_": ["planted"]}
        (run / "config.yaml").write_text(yaml.safe_dump(settings))
        assert target in onward(*RESUME, status=2).output
    assert not (tmp_path / "planted").exists()
    del settings["callbacks"]["planted"]
    (run / "config.yaml").write_text(yaml.safe_dump(settings | {"name": "${oc.env:HOME}"}))
    onward(*RESUME)
    assert load(run)["onward"]["settings"]["name"] == "${oc.env:HOME}"


def test_a_typing_mistake_that_shows_only_in_training_does_not_stick(onward, run):
    onward(*RESUME, "checkpoint.monitor=val/los", status=2)
    onward(*RESUME)
    assert summary(run)["status"] == "finished"
    assert "max_epochs?" in onward(*RESUME, "trainer.max_epoch=5", status=2).output


def test_a_debug_preset_forks_and_leaves_the_run_alone(onward, run, tmp_path):
    assert "Forking" in onward(*RESUME, "debug=anomaly").output
    assert (summary(run)["status"], saved_steps(run)[-1]) == ("stopped", 6)
    assert [summary(fork)["global_step"] for fork in tmp_path.glob("runs/debug/*")] == [12]


@pytest.mark.slow
def test_a_run_dir_in_a_config_file_says_which_run_is_meant(onward, run, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [noisy]\nrun_dir: mine\nckpt_path: last\n"
    (tmp_path / "conf/experiment/mine.yaml").write_text(text)
    command = ("train", CONF, "--config-dir=conf", "experiment=mine")
    onward(*command, env=sabotage("on_train_batch_end 2 SIGTERM"), status=143)
    assert "Resuming mine" in onward(*command).output
    assert summary(run)["status"] == "stopped"


def test_a_typed_value_that_equals_what_auto_chose_is_no_longer_open(onward, run):
    onward(*RESUME, "trainer.devices=1")
    assert "trainer.devices" not in load(run)["onward"]["settings"]["resolved"]


@pytest.mark.slow
def test_schedules_under_max_steps_count_epochs_and_survive_another_batch_size(onward, tmp_path):
    command = (*NOISY, "trainer.max_epochs=auto", "trainer.max_steps=12", "optimizer.lr=0.01")
    onward(*command, "scheduler=step", "scheduler.every_n_epochs=1", "run_dir=step")
    assert rates(tmp_path / "step")[::4] == pytest.approx([1e-2, 1e-3, 1e-4])
    order = sabotage("on_train_batch_end 6 SIGTERM")
    onward(*command, "scheduler.warmup=0", "run_dir=cosine", env=order, status=143)
    onward(*RESUME, "run_dir=cosine", "data.batch_size=4")
    assert rates(tmp_path / "cosine")[6] == pytest.approx(0.005)
