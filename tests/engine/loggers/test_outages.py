"""A tracker's server is out of reach at the start, in the middle or at the end of a run."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest
from lightning import Callback

from onward.engine.loggers import tracker
from onward.engine.loggers.mlflow import Mlflow
from tests.engine.hardware.tasks import ENV
from tests.engine.loggers.servers import MlflowServer, WandbServer
from tests.engine.loggers.test_trackers import curve
from tests.runs import NOISY, RESUME, sabotage, summary

slow = pytest.mark.slow
HASTE = "+callbacks.haste._target_=tests.engine.loggers.test_outages.Haste"
PAUSE = sabotage("on_train_batch_end 6 pause")
SERVERS = {"mlflow": MlflowServer, "wandb": WandbServer}


class Haste(Callback):
    """Shortens the waits in the run's own process."""

    def __init__(self):
        tracker.START_SECONDS, tracker.PATIENCE, tracker.RETRY_SECONDS = 2, 3, 0.2


@pytest.fixture
def server(name, monkeypatch, no_network):
    with closing(SERVERS[name]()) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
        monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "2")
        yield server


def train(name):
    return (*NOISY, HASTE, f"logger={name}", "run_dir=run")


def assert_holds_everything(server, folder):
    for metric in ("train/step_loss", "val/loss", "test/loss"):
        held = server.curve(metric)
        if isinstance(server, WandbServer):  # it may get a step twice
            held = sorted(set(held))
        assert held == curve(folder, metric), metric


@slow
@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize(
    ("begins", "outage"), [("start", "hanging"), ("middle", "refusing"), ("end", "hanging")]
)
def test_a_run_ends_without_its_tracker_and_sends_the_rest_later(
    onward, tmp_path, server, name, outage, begins
):
    server.become(outage if begins == "start" else "up")
    pause = sabotage("on_train_end 12 pause") if begins == "end" else PAUSE
    command = onward.start(*train(name), env=pause)
    command.wait_until(lambda: "paused" in command.output and (begins == "start" or is_met(server)))
    server.become(outage)
    (tmp_path / "go").touch()
    began = time.monotonic()
    output = command.finish().output
    assert time.monotonic() - began < 45
    assert summary(tmp_path / "run")["status"] == "finished"
    assert output.count("lacks rows of metrics.csv") == 1 and "Traceback" not in output
    assert not server.curve("test/loss")
    server.become("up")
    output = onward(*RESUME, HASTE, "run_dir=run").output
    assert "nothing to do" in output and "Warning" not in output
    assert_holds_everything(server, tmp_path / "run")


def is_met(server):
    return server.points or getattr(server, "name", None)


@slow
@pytest.mark.parametrize("name", SERVERS)
def test_a_tracker_that_comes_back_gets_what_it_missed(onward, tmp_path, server, name):
    server.become("refusing")
    command = onward.start(*train(name), env=PAUSE)
    command.wait_until(lambda: "paused" in command.output)
    server.become("up")
    command.wait_until(lambda: is_met(server))
    (tmp_path / "go").touch()
    assert "lacks" not in command.finish().output
    assert_holds_everything(server, tmp_path / "run")


@slow
@pytest.mark.parametrize("name", ["wandb"])
def test_a_stop_signal_ends_an_interpreter_whose_tracker_hangs(tmp_path, server, name):
    """Unlike a child process, it runs W&B's own exit hook, which waits for W&B."""
    server.become("hanging")
    env = os.environ | sabotage("on_train_batch_end 6 SIGTERM")
    env["PYTHONPATH"] = os.pathsep.join([ENV["PYTHONPATH"], *sys.path])
    words = [sys.executable, "-m", "onward", *train(name)]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert "saved up to step 6" in done.stdout and "Traceback" not in done.stderr


@slow
@pytest.mark.parametrize("name", SERVERS)
def test_a_server_that_refuses_the_settings_refuses_the_run(onward, server, name):
    server.refusal = 403, {"error_code": "PERMISSION_DENIED", "errors": [{"message": "denied"}]}
    output = onward(*NOISY, f"logger={name}", status=2).output
    assert "cannot be used" in output and f"logger.{name}" in output


@pytest.mark.parametrize("name", ["mlflow"])
def test_mlflow_is_retried_without_a_draw_from_random(tmp_path, server, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "metrics.csv").write_text("step,a,note\n1,0.5,good\nmean,9,\n,8,\n2,#N/A,7\n")
    logger = Mlflow(tmp_path, "id", {})
    assert logger.outbox.flush()
    server.refusal = 503, {}
    state = random.getstate()
    logger.log_metrics({"a": 0.25, "note": "text"}, 3)
    assert not logger.outbox.flush()
    logger.log_metrics({"a": 0.125}, 4)
    assert "logger=mlflow is out of reach" in caplog.text
    server.refusal = None
    logger.finalize("success")
    assert server.points == [("a", 1, 0.5), ("note", 2, 7), ("a", 3, 0.25), ("a", 4, 0.125)]
    assert (server.runs, server.status, random.getstate()) == (1, "FINISHED", state)
