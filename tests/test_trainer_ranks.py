"""`onward.Trainer` in a script with several ranks, however they are started."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.processes import PROJECT, TORCHRUN, importing
from tests.runs import assert_same_runs, load, summary

pytestmark = pytest.mark.slow
SCRIPT = PROJECT / "tests/script.py"


def start(folder, arguments, launcher=(), **env):
    words = [sys.executable, *launcher, SCRIPT, folder, json.dumps({"devices": 2} | arguments)]
    env = importing(PROJECT) | {"GLOO_SOCKET_IFNAME": "lo"} | env
    return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process, status=0):
    """The output ends only when every rank has, so this also finds orphans."""
    try:
        output = process.communicate(timeout=600)[0].decode()
    finally:
        if process.poll() is None:
            for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                one.kill()
    assert status in (None, process.returncode), output
    return output


def assert_same(left, right):
    assert_same_runs(left, right)
    assert (left / "scores.json").read_text() == (right / "scores.json").read_text()
    best = summary(right)["metrics"]["val_loss"]
    assert json.loads((right / "scores.json").read_text()) == [{"val_loss": pytest.approx(best)}]


def stop(step, number):
    return {"KILL": f"{step} {int(number)}"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    finish(start(folder := tmp_path_factory.mktemp("whole"), {}))
    return folder


def test_plain_python_starts_the_ranks_and_torchrun_and_srun_continue_the_run(whole, tmp_path):
    output = finish(start(tmp_path, {"save_every_n_steps": None}, **stop(2, signal.SIGTERM)), 143)
    assert load(tmp_path)["global_step"] == 2 and "Traceback" not in output
    assert output.count("Stopped by SIGTERM") == 1
    finish(start(tmp_path, {}, TORCHRUN, **stop(5, signal.SIGKILL)), status=1)

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_NODELIST": "127.0.0.1"}
    job |= {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    tasks = [start(tmp_path, {}, **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
    assert "Resuming" in "".join(map(finish, tasks))
    assert_same(whole, tmp_path)


def test_forked_ranks_save_on_a_signal_to_the_process_that_waits_for_them(whole, tmp_path):
    """As in a notebook."""
    arguments = {"strategy": "ddp_notebook", "save_every_n_steps": None}
    finish(start(tmp_path, arguments, KILL=f"4 {int(signal.SIGTERM)} parent"), 143)
    assert (summary(tmp_path)["status"], load(tmp_path)["global_step"]) == ("stopped", 4)
    finish(start(tmp_path, {"strategy": "ddp_spawn"}))
    assert_same(whole, tmp_path)


def test_fsdp_resumes_within_a_step_and_tests_the_best(tmp_path):
    arguments = {"strategy": "fsdp", "sharded_checkpoints": True}
    arguments |= {"accumulate_grad_batches": 2, "val_check_interval": 1}
    finish(start(tmp_path / "whole", arguments))
    finish(start(tmp_path / "run", arguments, **stop(3, signal.SIGKILL)), -signal.SIGKILL)
    assert (tmp_path / "run/checkpoints/last.ckpt").is_dir()
    finish(start(tmp_path / "run", arguments))
    assert_same(tmp_path / "whole", tmp_path / "run")
