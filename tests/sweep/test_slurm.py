"""The real submitit, against the commands in fake_slurm.py."""

import json
import os
import signal
from contextlib import suppress

import pytest

from tests.runs import TABULAR, assert_same_runs, summary
from tests.sweep import fake_slurm
from tests.sweep.gates import GATE, held, hold, release

RUN = (*TABULAR, "trainer.max_epochs=2", GATE)
SWEEP = (*RUN, "-m", "launcher=slurm", "run_dir=sweep")
AGAIN = ("train", "-m", "run_dir=sweep", "ckpt_path=last", GATE)


@pytest.fixture
def cluster(tmp_path):
    yield fake_slurm.install(tmp_path / "cluster")
    for task in tmp_path.glob("cluster/*.task"):
        with suppress(OSError):
            os.killpg(int(task.read_text()), signal.SIGKILL)


def submitted(folder):
    return len(list(folder.glob("cluster/*.script")))


@pytest.mark.slow
def test_a_requeued_job_ends_with_the_same_bits_and_is_submitted_once(onward, tmp_path, cluster):
    hold(tmp_path, 0)
    words = ("hydra.launcher.gpus_per_task=1", "+launcher.additional_parameters.switches=2")
    first = onward.start(*SWEEP, *words, env=cluster)
    held(first, tmp_path, 0)
    first.send(signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    script = (tmp_path / "cluster/1.script").read_text()
    for option in ("requeue", "time=240", "signal=USR2@120", "gpus-per-task=1", "switches=2"):
        assert f"#SBATCH --{option}\n" in script

    second = onward.start(*AGAIN, words[1], env=cluster)
    second.wait_until(lambda: "SLURM has it already, as 1" in second.output)
    os.killpg(int((tmp_path / "cluster/1.task").read_text()), signal.SIGUSR2)  # the time limit
    second.finish()
    assert submitted(tmp_path) == 1
    events = summary(tmp_path / "sweep/0")["events"]
    assert [(event["kind"], event["step"]) for event in events] == [("stop", 7), ("resume", 7)]
    release(tmp_path)
    onward(*RUN, "run_dir=alone")
    assert_same_runs(tmp_path / "sweep/0", tmp_path / "alone")


@pytest.mark.slow
def test_a_job_that_slurm_kills_is_named(onward, tmp_path, cluster):
    hold(tmp_path, 0)
    command = onward.start(*SWEEP, env=cluster)
    held(command, tmp_path, 0)
    os.killpg(int((tmp_path / "cluster/1.task").read_text()), signal.SIGKILL)
    assert "SLURM job 1 was cancelled, killed" in command.finish(1).output


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("launcher.partition=absent", "invalid partition specified: absent"),
        ("hydra.launcher.partiton=a", "Did you mean partition?"),
        ("launcher.timeout_min=2", "leaves no time to train"),
    ],
)
def test_what_slurm_cannot_take_is_refused(onward, tmp_path, cluster, word, said):
    assert said in onward(*SWEEP, word, env=cluster, status=2).output
    assert submitted(tmp_path) == 0


def test_a_machine_without_slurm_is_told_so(onward, tmp_path):
    assert "launcher=local" in onward(*SWEEP, env={"PATH": str(tmp_path)}, status=2).output
    assert not (tmp_path / "sweep").exists()


def test_a_saved_sweep_does_not_write_the_batch_script(onward, tmp_path, cluster):
    launcher = ["launcher=slurm", "launcher.setup=[date]"]
    (tmp_path / "sweep").mkdir()
    record = {"words": ["experiment=tabular"], "launcher": launcher}
    (tmp_path / "sweep/sweep.json").write_text(json.dumps(record))
    assert "type that again" in onward(*AGAIN, env=cluster, status=2).output
