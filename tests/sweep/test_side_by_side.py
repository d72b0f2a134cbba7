import json
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from onward.config.request import Request
from onward.engine.errors import UserError
from onward.engine.hardware.cores import available_cores
from onward.sweep import local
from onward.sweep.jobs import Jobs
from onward.sweep.record import Sweep
from tests.runs import TABULAR, assert_same_runs, summary
from tests.sweep.gates import GATE, held, hold, release

RUN = (*TABULAR, "trainer.max_epochs=2", GATE)
SWEEP = (*RUN, "-m", "optimizer.lr=0.01,0.002", "run_dir=sweep")


def ends(pid):
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 143), (signal.SIGKILL, -9)],
)
def test_jobs_run_together_stop_together_and_keep_their_bits(onward, tmp_path, number, status):
    hold(tmp_path, 0, 1)
    command = onward.start(*SWEEP, "launcher.jobs=2")
    first, second = held(command, tmp_path, 0, 1)
    if available_cores() > 1:
        assert set(first["cpus"]).isdisjoint(second["cpus"])
    command.send(number)
    assert "Hardware:" not in command.finish(status).output
    assert ends(first["pid"]) and ends(second["pid"])
    for job in "01":
        assert (tmp_path / f"sweep/{job}.log").read_text().count("Hardware:") == 1
        if number == signal.SIGTERM:
            assert summary(tmp_path / "sweep" / job)["global_step"] == 7
    release(tmp_path)
    assert "Continuing the sweep" in onward(*SWEEP, "launcher=basic").output
    onward(*RUN, "optimizer.lr=0.002", "run_dir=alone")
    assert_same_runs(tmp_path / "sweep/1", tmp_path / "alone")


@pytest.mark.slow
def test_a_failure_is_named_with_its_file(onward):
    words = (*TABULAR, "-m", "trainer.max_epochs=1", "checkpoint.monitor=val/loss,val/absent")
    words += ("checkpoint.mode=min", "launcher.jobs=2", "run_dir=sweep")
    output = onward(*words, status=2).output
    assert "Job 0 (checkpoint.monitor=val/loss): finished" in output
    assert "1 of 2 jobs failed" in output
    assert "is not among the logged metrics. (sweep/1.log)" in output


@pytest.mark.slow
def test_trials_do_not_depend_on_who_finishes_first(onward, tmp_path):
    words = (*RUN, "-m", "search=optuna", "optimizer.lr=tag(log,interval(1e-4,1))")
    words += ("search.sampler.n_startup_trials=1",)
    onward(*words, "search.trials=4", "search.parallel=2", "run_dir=serial")
    hold(tmp_path, 0)
    command = onward.start(*words, "search.trials=3", "launcher.jobs=2", "run_dir=sweep")
    command.wait_until(lambda: "): finished." in command.output)
    assert not (tmp_path / "sweep/2.log").exists()  # it needs the score of job 0
    release(tmp_path)
    command.finish()
    onward(
        "train", "-m", "run_dir=sweep", "ckpt_path=last", GATE, "search.trials=4", "launcher=basic"
    )
    records = [json.loads((tmp_path / n / "sweep.json").read_text()) for n in ("serial", "sweep")]
    assert records[0]["points"] == records[1]["points"]
    assert_same_runs(tmp_path / "serial/3", tmp_path / "sweep/3")


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """A launcher on a faked machine of 8 cores, and each job's (words, GPUs, CPUs)."""

    def start(gpus, *words):
        started = []

        def record(words, _output, env, fork, cpus):
            started.append((words, env.get("CUDA_VISIBLE_DEVICES"), cpus))
            return SimpleNamespace(exitcode=None)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus))
        monkeypatch.setattr(local.devices, "device_count", lambda _: len(gpus))
        monkeypatch.setattr(local.devices, "available_accelerators", list)
        monkeypatch.setattr(local.os, "sched_getaffinity", lambda _: range(8), raising=False)
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        monkeypatch.setattr(local, "available_cores", lambda: 8)
        monkeypatch.setattr(local.child, "start_command", record)
        sweep = Sweep(tmp_path, ["experiment=tabular", *words], launcher=["launcher=local"])
        jobs = Jobs(sweep, Request("train"))
        sweep.points, launcher = jobs.search.points, local.LocalLauncher(jobs)
        for number in range(launcher.width):
            launcher.start(number, "")
        return started

    return start


@pytest.mark.slow
def test_gpus_are_shared_out(launch):
    assert [job[1] for job in launch("467", "seed=range(4)")] == ["4", "6", "7"]
    assert [job[1] for job in launch("4567", "trainer.devices=2,1")] == ["4,5", "6"]
    with pytest.raises(UserError, match="same GPU"):
        launch("4567", "seed=0,1", "trainer.devices=[0,1]")


@pytest.mark.slow
def test_cores_are_shared_out_and_a_begun_job_keeps_its_threads(launch, tmp_path):
    (first, _, cpus), (_, _, others) = launch("", "seed=0,1")
    assert "threads=4" in first and (cpus, others) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert len(launch("", "seed=range(3)", "threads=4")) == 2
    (tmp_path / "0").mkdir()
    saved = "{threads: 6, trainer: {devices: 1}, checkpoint: {mirror: null}}"
    (tmp_path / "0/config.yaml").write_text(saved)
    words, _, cpus = launch("", "seed=0,1")[0]
    assert len(cpus) == 6 and not any(word.startswith("threads") for word in words)
