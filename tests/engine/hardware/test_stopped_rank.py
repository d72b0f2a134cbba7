"""A rank that gets SIGSTOP, or is frozen where no other rank can continue it."""

import os
import signal

import pytest
from lightning import Callback

from onward.engine.hardware import watchdog
from tests.engine.hardware.tasks import NOISY, assert_all_gone, pids, strike
from tests.engine.hardware.test_slurm import tasks
from tests.runs import assert_same_runs

pytestmark = pytest.mark.slow
RUN = ("run_dir=run", "ckpt_path=last")


class Haste(Callback):
    """Shortens the beats. With APART, each rank believes that it is alone on its host."""

    def __init__(self):
        watchdog.BEAT_SECONDS = 0.05
        if os.environ.get("APART"):
            watchdog.Watchdog._send = lambda *_: None
            watchdog.Watchdog._stopped_here = lambda _: []


HASTY = (*NOISY, f"+callbacks.haste._target_={__name__}.Haste")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    assert "answer" not in module_onward(*HASTY, "trainer.devices=2", "run_dir=whole").output
    return module_onward.cwd / "whole"


@pytest.mark.parametrize("rank", [0, 1])
def test_it_is_reported_and_sigterm_still_saves(onward, tmp_path, unbroken, rank):
    command = onward.start(*HASTY, *RUN, "trainer.devices=2", env=strike(rank, 6, "SIGSTOP"))
    command.wait_until(lambda: "has not answered" in command.output)
    assert f"Rank {rank} (process {pids(tmp_path / 'run')[rank][0]} on" in command.output
    command.send(signal.SIGTERM)
    assert "saved up to step 6" in command.finish(128 + signal.SIGTERM).output
    assert_all_gone(tmp_path / "run")
    onward(*HASTY, *RUN, "trainer.devices=2")
    assert_same_runs(unbroken, tmp_path / "run")


def test_the_run_goes_on_when_it_is_continued(onward, tmp_path, unbroken):
    command = onward.start(*HASTY, *RUN, "trainer.devices=2", env=strike(1, 6, "SIGSTOP"))
    command.wait_until(lambda: "has not answered" in command.output)
    os.kill(pids(tmp_path / "run")[1][0], signal.SIGCONT)
    command.finish()
    assert_same_runs(unbroken, tmp_path / "run")


@pytest.mark.parametrize("rank", [0, 1])
def test_sigterm_ends_the_rest_if_it_is_on_another_host(onward, tmp_path, rank):
    envs = tasks(0, 1, APART=1, **strike(rank, 6, "SIGSTOP"))
    other = [onward.start(*HASTY, *RUN, env=env) for env in envs][1 - rank]
    other.wait_until(lambda: f"Rank {rank} (process" in other.output)
    other.send(signal.SIGTERM)
    assert "without a save" in other.finish(128 + signal.SIGTERM).output
