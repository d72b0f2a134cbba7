"""MLflow on a local file, and W&B offline. Neither may reach for the network."""

import signal
import subprocess
import sys

import pytest
from lightning import Callback

from onward.engine.loggers.wandb import BLOCK, STEP, offline_rows
from tests.runs import TABULAR, metric_rows

pytestmark = pytest.mark.slow
TRAIN = (*TABULAR, "trainer.max_epochs=3", "trainer.log_every_n_steps=1", "run_dir=run")
KILL = "+callbacks.kill={_target_:onward.engine.resume.self_kill.SelfKill,steps:[13]}"
RESUME = ("train", "run_dir=run", "ckpt_path=last")
CLASSES = ("C++", "C##", "C__", "猫 & (dog)", "..", "", "*", "x" * 300 + "a", "x" * 300 + "b")


class LogClasses(Callback):
    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.log_dict({f"val/f1/{name}": float(n) for n, name in enumerate(CLASSES)})


def curve(folder, name):
    return [(int(row["step"]), float(row[name])) for row in metric_rows(folder) if row[name]]


def test_mlflow_keeps_one_run_with_each_step_once(onward, tmp_path):
    from mlflow import MlflowClient

    onward(*TRAIN, "logger=mlflow", KILL, status=-signal.SIGKILL)
    assert "Resuming" in onward(*RESUME, "checkpoint.keep_last=3").output
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    for name in ("grad_norm", "train/loss", "val/loss", "test/loss"):
        held = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))
        assert held == curve(tmp_path / "run", name)
    assert run.info.status == "FINISHED"
    assert run.data.params["checkpoint.keep_last"] == "2"
    assert run.data.tags["changed.checkpoint.keep_last"] == "3"


def test_each_class_keeps_its_own_curve_in_every_tracker(onward, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = "+callbacks.log._target_=tests.engine.loggers.test_trackers.LogClasses"
    onward(*TRAIN, "logger=[tensorboard,mlflow,wandb]", log)
    wanted = {f"val/f1/{name}": [number] * 3 for number, name in enumerate(CLASSES)}
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert {name: [e.value for e in events.Scalars(name)] for name in wanted} == wanted
    rows = list(offline_rows(tmp_path / "run"))
    assert {name: [row[name] for row in rows if name in row] for name in wanted} == wanted
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    held = {
        key: [point.value for point in client.get_metric_history(run.info.run_id, key)]
        for key in run.data.metrics
        if key.startswith("val/f1/")
    }
    assert sorted(held.values()) == list(wanted.values())
    assert (held["val/f1/C__ ffd90166"], held["val/f1/C__"]) == ([0] * 3, [2] * 3)


def test_wandb_keeps_one_id_with_each_step_once(onward, tmp_path):
    onward(*TRAIN, "logger=wandb", KILL, status=-signal.SIGKILL)
    assert "Resuming" in onward(*RESUME).output
    onward(*RESUME, "trainer.max_epochs=4", "trainer.devices=2")
    logs = [path.name for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb")]
    assert (len(logs), len(set(logs))) == (3, 1)
    rows = list(offline_rows(tmp_path / "run"))
    assert [row[STEP] for row in rows if "test/loss" in row] == [15, 20]
    for name in ("grad_norm", "train/loss", "val/loss"):
        held = [(row[STEP], row[name]) for row in rows if name in row]
        assert held == curve(tmp_path / "run", name)


def test_wandb_gets_a_long_history_that_it_lacks(onward, tmp_path):
    """Long enough to fill several blocks of its file."""
    onward(*TRAIN, "data.rows=1000", "data.batch_size=8")
    words = (*RESUME, "logger=wandb", "trainer.max_steps=301", "trainer.max_epochs=4")
    # In an interpreter of its own, which ends otherwise than a child process does.
    done = subprocess.run(
        [sys.executable, "-m", "onward", *words], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).stat().st_size > BLOCK
    held = [(row[STEP], row["lr"]) for row in offline_rows(tmp_path / "run") if "lr" in row]
    assert held == curve(tmp_path / "run", "lr")
    assert len(held) == 301
