"""As much of Windows as without_posix.py imitates."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onward.engine.errors import UserError
from onward.engine.run import Run
from tests.runs import TABULAR, assert_same_runs

ENV = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
HOLDER = """
import os, pathlib, subprocess, sys
from onward.engine.run import Run
if sys.argv[2] == "filelock":
    del os.lockf
with Run(pathlib.Path(sys.argv[1])).owned():
    if sys.argv[2] == "filelock":
        subprocess.Popen([sys.executable, "-c", "input()"])
    if sys.argv[2] == "filelock" or os.fork():
        print("held", flush=True)
    input()
"""


def without_posix(cwd, *words, status=0):
    command = [sys.executable, "-m", "tests.engine.without_posix", *words]
    done = subprocess.run(command, cwd=cwd, env=os.environ | ENV, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_help_is_shown(tmp_path):
    assert "onward train" in without_posix(tmp_path, "--help")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(onward, tmp_path):
    words = (*TABULAR, "trainer.max_epochs=2", "checkpoint.every_n_steps=1", "ckpt_path=last")
    kill = "+callbacks.kill={_target_:onward.engine.resume.self_kill.SelfKill,steps:[7]}"
    words += ("trainer.accumulate_grad_batches=auto",)  # which asks for the free memory
    onward(*words, "run_dir=whole")
    without_posix(tmp_path, *words, kill, "run_dir=cut", status=-9)
    assert "Resuming" in without_posix(tmp_path, *words, kill, "run_dir=cut")
    assert_same_runs(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("kind", ["lockf", "filelock"])
def test_the_lock_ends_with_its_process_though_a_worker_lives_on(tmp_path, monkeypatch, kind):
    if kind == "filelock":
        monkeypatch.delattr(os, "lockf")
    run, pipes = Run(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    assert not run.is_locked()
    command = [sys.executable, "-c", HOLDER, tmp_path, kind]
    with subprocess.Popen(command, env=os.environ | ENV, **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert run.is_locked() and run.is_locked()
        with pytest.raises(UserError, match="already running"), run.owned():
            pass
        holder.kill()
        holder.wait()
        assert not run.is_locked()
        with run.owned():  # the worker ends only when its input is closed
            pass
    assert not run.is_locked()


def test_a_runs_name_is_one_that_windows_takes(tmp_path):
    assert Run.create(r"C:\my photos", tmp_path).folder.name.endswith("_C--my photos")
