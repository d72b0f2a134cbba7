"""MLflow on a local file, and W&B offline. Neither may reach for the network."""

import select
import signal
import socket
import subprocess
import sys

import pytest

from onward.engine.loggers.wandb import BLOCK, STEP, offline_rows
from tests.runs import TABULAR, metric_rows

pytestmark = pytest.mark.slow
TRAIN = (*TABULAR, "trainer.max_epochs=3", "trainer.log_every_n_steps=1", "run_dir=run")
KILL = "+callbacks.kill={_target_:onward.engine.resume.self_kill.SelfKill,steps:[13]}"
RESUME = ("train", "run_dir=run", "ckpt_path=last")


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    """All reporting is off, and each address that W&B knows is a socket of ours."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        switches = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": url,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url,
            **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
            **{f"WANDB_{part}_DIR": str(tmp_path / part) for part in ("CACHE", "CONFIG", "DATA")},
        }
        for name, value in switches.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield
        assert not select.select([listener], [], [], 0)[0]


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


def test_mlflow_takes_any_class_name(tmp_path):
    from onward.engine.loggers.mlflow import Mlflow

    (tmp_path / "metrics.csv").write_text("step,val/f1/猫 & (dog),val/f1/..\n3,0.5,1\n", "utf-8")
    logger = Mlflow(tmp_path, "id", {}, f"sqlite:///{tmp_path}/store.db")
    held = logger.experiment.get_run(logger.mlflow_id).data.metrics
    assert held == {"val/f1/猫 _ _dog_": 0.5, "val/f1/_": 1}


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
