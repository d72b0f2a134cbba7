import os
import signal
from collections import Counter

import pytest

from tests.engine.hardware.tasks import NOISY, assert_all_gone, pids, resume, strike
from tests.runs import assert_same_runs, metric_rows, saved_steps, summary

pytestmark = pytest.mark.slow
TWO = (*NOISY, "trainer.devices=2")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*TWO, "run_dir=whole")
    return module_onward.cwd / "whole"


@pytest.mark.parametrize(
    "settings",
    [
        ("trainer.devices=2", "trainer.precision=16-mixed", "amp.force=true"),
        ("trainer.devices=3", "trainer.accumulate_grad_batches=2", "+callbacks.ema.decay=0.9"),
        ("trainer.devices=4",),
    ],
    ids=["2", "3", "4"],
)
def test_a_killed_rank_ends_all_and_the_run_resumes_exactly(onward, tmp_path, settings):
    if "+callbacks.ema.decay=0.9" in settings:
        settings += ("+callbacks.ema._target_=onward.engine.recipe.ema.WeightEma",)
    onward(*NOISY, *settings, "run_dir=whole")
    result = onward(*NOISY, *settings, "run_dir=cut", env=strike(1, 7, "SIGKILL"), status=1)
    assert "Rank 1 was killed" in result.output and "Traceback" not in result.output
    assert_all_gone(tmp_path / "cut")
    onward(*resume("cut"))
    assert_same_runs(tmp_path / "whole", tmp_path / "cut")


def test_a_killed_launcher_leaves_no_rank_and_no_worker(onward, tmp_path, unbroken):
    onward(*TWO, "run_dir=run", "data.num_workers=1", env=strike(0, 6, "SIGKILL"), status=-9)
    assert len(pids(tmp_path / "run")[1]) > 1
    assert_all_gone(tmp_path / "run")
    onward(*resume("run"))
    assert_same_runs(unbroken, tmp_path / "run")


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]], ids=str)
def test_a_signal_to_any_ranks_saves_once_and_ends_all(onward, tmp_path, unbroken, ranks):
    run, rarely = tmp_path / "run", "checkpoint.every_n_steps=null"
    command = onward.start(*TWO, rarely, "run_dir=run", env=strike(1, 2, "pause"))
    command.wait_until((run / "struck-2").exists)
    for rank in ranks:
        os.kill(pids(run)[rank][0], signal.SIGTERM)
    (run / "go").touch()
    assert command.finish(143).output.count("Stopped by SIGTERM") == 1
    assert saved_steps(run) in ([2], [3]) and summary(run)["status"] == "stopped"
    assert_all_gone(run)
    onward(*resume("run"))
    assert_same_runs(unbroken, run)


def test_other_device_counts_go_on_at_the_same_sample_and_rate(onward, tmp_path, unbroken):
    env = {"TRAIL": str(tmp_path / "trail"), "ROWS": "48"}
    onward(*TWO, "run_dir=run", env=env | strike(0, 2, "SIGTERM"), status=143)
    onward(*resume("run", "trainer.devices=3"), env=env | strike(0, 4, "SIGTERM"), status=143)
    onward(*resume("run", "trainer.devices=1"), env=env)
    reads = Counter((tmp_path / "trail-48").read_text().split())
    assert set(reads.values()) == {3} and len(reads) == 48
    rates = [[row["lr"] for row in metric_rows(run)] for run in (unbroken, tmp_path / "run")]
    assert rates[0] == rates[1]


def test_dp_runs_as_ddp_and_says_why(onward, tmp_path, unbroken):
    output = onward(*TWO, "trainer.strategy=dp", "run_dir=run").output
    assert output.count("runs as DDP") == output.count("Finished at step") == 1
    assert_same_runs(unbroken, tmp_path / "run")
