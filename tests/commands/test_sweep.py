import json
import signal

import pytest
import yaml

from tests.runs import TABULAR, assert_same_runs, saved_steps, summary

SWEEP = (*TABULAR, "-m", "trainer.max_epochs=2")
RATES = "optimizer.lr=0.01,0.002"
TRAPS = """
import os, signal, time
from pathlib import Path
from lightning import Callback

class Trap(Callback):
    # While there is a file `wait` or `fail`, does so in job 1 at step 7.
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7 and Path(trainer.default_root_dir).name == "1":
            if Path("fail").exists():
                raise RuntimeError("a fault in job 1")
            from onward.engine.resume.signals import stop_request
            while Path("wait").exists() and not stop_request.signal_number:
                Path("waiting").write_text(str(os.getpid()))
                time.sleep(0.01)
"""
TRAP = "+callbacks.trap._target_=traps.Trap"


def settings(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.fixture
def traps(tmp_path):
    (tmp_path / "traps.py").write_text(TRAPS)


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*TABULAR, "trainer.max_epochs=2", "optimizer.lr=0.002", "run_dir=alone")
    return module_onward.cwd / "alone"


def test_each_combination_is_a_run_like_any_other(onward, tmp_path, unbroken):
    output = onward(*SWEEP, "optimizer=glob(adam*)", RATES).output
    (sweep,) = tmp_path.glob("runs/sweeps/*_tabular")
    chosen = [settings(sweep / str(number))["optimizer"] for number in range(4)]
    assert [(node["_target_"], node["lr"]) for node in chosen] == [
        (f"torch.optim.{name}", rate) for name in ("Adam", "AdamW") for rate in (0.01, 0.002)
    ]
    assert_same_runs(sweep / "3", unbroken)
    assert len({summary(job)["process"] for job in sweep.glob("*/")}) == 4
    best = min(sweep.glob("*/"), key=lambda job: summary(job)["metrics"]["val/loss"])
    assert output.strip().endswith(f"in {best.relative_to(tmp_path)}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status", "again"),
    [
        (signal.SIGINT, 130, ("train", "-m", "ckpt_path=last", TRAP)),
        (signal.SIGKILL, -9, (*SWEEP, RATES, TRAP)),
    ],
)
def test_an_interrupted_sweep_continues(onward, traps, tmp_path, unbroken, number, status, again):
    (tmp_path / "wait").touch()
    command = onward.start(*SWEEP, RATES, TRAP)
    command.wait_until((tmp_path / "waiting").exists)
    (sweep,) = tmp_path.glob("runs/sweeps/*")
    command.wait_until(lambda: saved_steps(sweep / "1"))
    assert "already running" in onward(*SWEEP, RATES, TRAP, status=2).output
    command.send(number)
    command.finish(status)
    state, step = ("stopped", 7) if number == signal.SIGINT else ("killed", 5)
    assert state in onward("runs").output
    (tmp_path / "wait").unlink()
    first = (sweep / "0" / "run.log").read_text()
    assert f"at step {step}." in onward(*again).output
    assert (sweep / "0" / "run.log").read_text() == first
    assert list(tmp_path.glob("runs/sweeps/*")) == [sweep]
    assert_same_runs(sweep / "1", unbroken)


@pytest.mark.slow
def test_a_failed_job_is_named_and_can_be_tried_again(onward, traps, tmp_path):
    (tmp_path / "fail").touch()
    words = (*SWEEP, "seed=range(3)", TRAP, "run_dir=a,b [c]")
    output = onward(*words, status=1).output
    assert "1 of 3 jobs failed:\n  1 (seed=1): " in output
    jobs = [tmp_path / "a,b [c]" / name for name in "012"]
    assert [summary(job)["status"] for job in jobs] == ["finished", "failed", "finished"]
    (tmp_path / "fail").unlink()
    assert "Mean ± standard deviation over seed" in onward(*words).output
    assert summary(jobs[1])["status"] == "finished"


@pytest.mark.slow
def test_settings_added_on_continuing_reach_every_job(onward, tmp_path):
    onward(*SWEEP, RATES, "run_dir=sweep")
    onward("train", "-m", "run_dir=sweep", "ckpt_path=last", "trainer.max_epochs=3")
    assert [summary(tmp_path / "sweep" / name)["global_step"] for name in "01"] == [15, 15]
    other = onward(*SWEEP, "seed=1,2", "run_dir=sweep", status=2)
    assert "holds another sweep" in other.output


@pytest.mark.slow
def test_jobs_can_fork_from_one_checkpoint(onward, tmp_path, unbroken):
    start = f"ckpt_path={unbroken}"
    onward("train", "-m", start, "trainer.max_epochs=3,4", "run_dir=sweep")
    assert [summary(tmp_path / "sweep" / name)["global_step"] for name in "01"] == [15, 20]
    assert summary(unbroken)["global_step"] == 10


def test_a_saved_sweep_does_not_choose_what_code_runs(onward, traps, tmp_path):
    (tmp_path / "sweep").mkdir()
    for word, said in ((TRAP, "no local config names"), ("name=${seed}", "would resolve")):
        record = {"words": ["experiment=tabular", RATES, word]}
        (tmp_path / "sweep" / "sweep.json").write_text(json.dumps(record))
        assert said in onward("train", "-m", "run_dir=sweep", "ckpt_path=last", status=2).output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((*SWEEP, "optimizer.lr=0.1,-1"), "In the job optimizer.lr=-1"),
        ((*SWEEP, "optimizer=adam,sdg"), "Did you mean sgd?"),
        ((*SWEEP, "trainer.devices=1,5"), "cannot be shared equally"),
        ((*SWEEP, "+model.hiden=8,16"), "Did you mean hidden?"),
        ((*SWEEP, "optimizer.lr=interval(0.1,1)"), "search=optuna"),
        ((*SWEEP, "seed=range(1000000000)"), "more than 1000 jobs"),
        ((*SWEEP, "seed=range(0)"), "has no values"),
        (("train", "-m", "ckpt_path=last"), "no sweep to continue"),
        (("eval", "-m"), "-m is for train"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(onward, tmp_path, words, said):
    assert said in onward(*words, status=2).output
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_jobs_run_on_several_processes_and_mirror_apart(onward, tmp_path):
    mirror = f"checkpoint.mirror={(tmp_path / 'copy').as_uri()}"
    onward(*SWEEP, "trainer.devices=2,3", "run_dir=sweep", mirror)
    for name, ranks in (("0", 2), ("1", 3)):
        assert summary(tmp_path / "sweep" / name)["environment"]["processes"] == ranks
        assert settings(tmp_path / "copy" / name)["trainer"]["devices"] == ranks
