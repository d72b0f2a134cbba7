import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.runs import NOISY, RESUME, assert_same_runs, sabotage, saved_steps, summary

RARELY_SAVED = (*NOISY, "checkpoint.every_n_steps=null", "checkpoint.every_n_epochs=null")
PAUSE = sabotage("on_train_batch_end 6 pause")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    return module_onward.cwd / "unbroken"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_prints_a_command_that_continues(onward, tmp_path, unbroken, number):
    run = tmp_path / "my run"
    command = onward.start(*RARELY_SAVED, "run_dir=my run", "data.num_workers=1", env=PAUSE)
    command.wait_until(lambda: "paused" in command.output)
    for process in (psutil.Process(command.pid), *psutil.Process(command.pid).children()):
        process.send_signal(number)  # as a terminal or a scheduler does: to the workers too
    (tmp_path / "go").touch()
    output = command.finish(128 + number).output
    assert saved_steps(run)[-1] == 6
    assert summary(run)["status"] == "stopped"
    assert "Traceback" not in output
    program, *words = shlex.split(output.partition("To continue:")[2].strip().splitlines()[0])
    assert program == "onward"
    onward(*words)
    assert_same_runs(unbroken, run)


def test_a_second_interrupt_leaves_at_once(onward, tmp_path, unbroken):
    command = onward.start(*RARELY_SAVED, "run_dir=run", env=PAUSE)
    command.wait_until(lambda: "paused" in command.output)
    while command.process.is_alive():
        command.send(signal.SIGINT)
        command.process.join(0.3)
    command.finish(130)
    assert saved_steps(tmp_path / "run") == [4]
    onward(*RESUME, "run_dir=run")
    assert_same_runs(unbroken, tmp_path / "run")


@pytest.mark.slow
def test_max_time_stops_resumably_and_every_launch_gains_a_step(onward, tmp_path, unbroken):
    output = onward(*RARELY_SAVED, "run_dir=run", "trainer.max_time=00:00:00:00").output
    assert "Stopped by trainer.max_time" in output
    onward(*RESUME, "run_dir=run")
    assert (summary(tmp_path / "run")["status"], saved_steps(tmp_path / "run")) == (
        "stopped",
        [1, 2],
    )
    onward(*RESUME, "run_dir=run", "trainer.max_time=null")
    assert_same_runs(unbroken, tmp_path / "run")


@pytest.mark.slow
def test_a_second_process_is_refused_but_a_dead_one_is_not_in_the_way(onward, tmp_path, unbroken):
    first = onward.start(*NOISY, "run_dir=run", "data.num_workers=1", env=PAUSE)
    first.wait_until(lambda: "paused" in first.output)
    refusal = onward(*RESUME, "run_dir=run", status=2).output
    assert "already running" in refusal and str(first.pid) in refusal
    workers = psutil.Process(first.pid).children()
    first.send(signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    onward(*RESUME, "run_dir=run")
    assert_same_runs(unbroken, tmp_path / "run")
    deadline = time.monotonic() + 30
    while any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers):
        assert time.monotonic() < deadline, "a loader worker outlived its trainer"


@pytest.mark.slow
def test_a_signal_during_the_imports_keeps_what_was_typed(onward, tmp_path, unbroken):
    words = [sys.executable, "-m", "onward", *NOISY, "run_dir=run"]
    process = subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    while not (tmp_path / "run/config.yaml").exists():
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(0.3)
    process.terminate()
    assert "To continue" in process.communicate()[0]
    assert (process.returncode, summary(tmp_path / "run")["status"]) == (143, "stopped")
    assert "no checkpoint yet" in onward(*RESUME, "run_dir=run").output
    assert_same_runs(unbroken, tmp_path / "run")
