"""An ordinary LightningModule on pretend GPUs. The image task has a file of its own for this."""

import json

import pytest

from tests.runs import NOISY, RESUME, TABULAR, assert_same_runs, sabotage, summary

pytestmark = pytest.mark.slow
everywhere = pytest.mark.parametrize("machine", ["cuda", "cuda:2", "mps"])


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ("cuda", ["trainer.precision=16-mixed", "data.num_workers=1"]),
        ("cuda:2", ["trainer.devices=2"]),
        ("cuda:2", ["trainer.devices=2", "trainer.strategy=fsdp", "checkpoint.sharded=true"]),
        ("mps", []),
    ],
)
def test_a_killed_run_resumes_exactly(onward, tmp_path, machine, words):
    words = (*NOISY, "trainer.max_epochs=2", "model.width=16", "callbacks.nudge=null", *words)
    output = onward(*words, "run_dir=whole", on=machine).output
    assert (": cuda:1 " in output) == (machine == "cuda:2")
    kill = sabotage("on_train_batch_start 5 settled_SIGKILL")
    onward(*words, "run_dir=cut", on=machine, env=kill, status=-9)
    onward(*RESUME, "run_dir=cut", on=machine)
    assert_same_runs(tmp_path / "whole", tmp_path / "cut")


@everywhere
def test_it_is_scored_predicts_and_is_exported(onward, tmp_path, machine):
    onward(*TABULAR, "trainer.max_epochs=1", "run_dir=run", on=machine)
    loss = pytest.approx(summary(tmp_path / "run")["metrics"]["test/loss"], rel=0.01)
    onward("eval", "run_dir=run", "output=scores.json", on=machine)
    assert json.loads((tmp_path / "scores.json").read_text())["test/loss"] == loss
    rows = onward("predict", "run_dir=run", "trainer.devices=auto", on=machine).rows
    errors = [(float(row["prediction"]) - float(row["target"])) ** 2 for row in rows]
    assert sum(errors) / 30 == loss
    onward("export", "run_dir=run", "format=torchscript", "output=out", on=machine)


@everywhere
def test_a_sweep_runs_each_job_on_a_gpu(onward, tmp_path, machine):
    side_by_side = ["launcher=local", "launcher.jobs=2"] if machine == "cuda:2" else []
    words = ("-m", "trainer.max_epochs=1", "seed=1,2", "run_dir=sweep", *side_by_side)
    onward(*TABULAR, *words, on=machine)
    logs = [log.read_text() for log in tmp_path.glob("sweep/*/run.log")]
    places = ["(physical 0)", "(physical 1)"] if side_by_side else [f": {machine}"] * 2
    assert len(logs) == 2 and all(any(place in log for log in logs) for place in places)
