"""Runs that the release began and today's code finished, against the release's unbroken runs.

The words of a case are typed to the release, so they never follow a rename in today's code.
"""

import csv
import json
import re
import shutil
import signal

import pytest

from tests.network import trackers_offline
from tests.release import (
    RESUME,
    TODAY,
    Case,
    assert_no_complaint,
    begin,
    differences,
    each,
    finish,
    python,
    release_fixture,  # noqa: F401
    was_resumed,
)

slow = pytest.mark.slow
TABULAR = "experiment=tabular data=tabular model=tabular data.rows=240 trainer.max_epochs=4"
FP16 = "trainer.precision=16-mixed amp.force=true amp.growth_interval=3"
WITNESS = "+callbacks.witness._target_=tests.release_task.Witness"
POWER_CUT = "+callbacks.power_cut._target_=tests.release_task.PowerCut"

USUAL = Case(f"{TABULAR} optimizer=adamw scheduler=cosine logger=tensorboard callbacks=ema")
TRACKED = Case(f"{TABULAR} logger=[mlflow,wandb] logger.wandb.mode=offline scheduler=constant")
# No score counts as better, so the rate falls and the run stops, by counts begun before the kill.
IMPATIENT = Case(
    f"{TABULAR} optimizer=adam trainer.val_check_interval=2 scheduler=plateau scheduler.mode=max "
    "scheduler.patience=3 callbacks=early_stopping callbacks.early_stopping.min_delta=9 "
    "callbacks.early_stopping.patience=6"
)
TABULAR_CASES = {
    "fp16": Case(
        f"{TABULAR} {FP16} optimizer=sgd scheduler=onecycle trainer.accumulate_grad_batches=2 "
        "trainer.gradient_clip_val=0.5"
    ),
    "debug_presets": Case(
        f"{TABULAR} debug=[plain,profiler] scheduler=step scheduler.every_n_epochs=1"
    ),
    "range_test": Case(f"{TABULAR} optimizer.lr=auto seed=7"),
    "no_checkpoint_yet": Case(f"{TABULAR} seed=3", has_checkpoint=False),
}
QUIET = "data._target_=tests.release_task.ScoredWithoutNoise"
NOISY_CASES = {
    "workers": Case(
        "data.num_workers=2 data._target_=tests.release_task.WithOwnOrder "
        "+callbacks.early._target_=tests.release_task.EarlyDraws"
    ),
    "stream": Case(
        "data._target_=tests.release_task.StreamedData trainer.max_steps=12", warns_of="iterable"
    ),
    "ddp": Case(
        f"trainer=ddp trainer.accelerator=cpu trainer.devices=2 {FP16} callbacks=ema {QUIET}"
    ),
    "sharded": Case(
        "trainer=fsdp trainer.accelerator=cpu trainer.devices=2 checkpoint.sharded=true "
        f"callbacks=ema callbacks.nudge=null model.width=33 trainer.gradient_clip_val=0.5 {QUIET}"
    ),
}
SWEEPS = {
    "grid": Case(f"{TABULAR} optimizer.lr=0.01,0.02 seed=0,1"),
    "optuna": Case(
        f"{TABULAR} search=optuna search.trials=4 search.sampler.n_startup_trials=2 "
        "optimizer.lr=tag(log,interval(1e-3,1e-1)) model.hidden=16,32"
    ),
}


def noisy_configs(root):
    return f"--config-dir={root / 'tests' / 'conf'}"


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    with trackers_offline(monkeypatch, tmp_path):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
        yield


def test_every_released_target_has_a_case(release):
    cases = [USUAL, TRACKED, IMPATIENT]
    cases += [*TABULAR_CASES.values(), *NOISY_CASES.values(), *SWEEPS.values()]
    ours = {name for name in release.targets() if not name.startswith("onward.tasks.images.")}
    assert ours and ours - release.targets(cases) == set()


@pytest.mark.slow
def test_each_side_runs_its_own_code(release, onward, tmp_path):
    words = ("train", *TABULAR.split(), "trainer.max_steps=1", "logger=csv", WITNESS)
    assert f"Imported {release.root}/src/onward/" in release(*words, "run_dir=a", cwd=tmp_path)
    assert f"Imported {TODAY}/src/onward/" in onward(*words, "run_dir=b").output


def test_the_usual_run(release, onward, tmp_path):
    begin(release, tmp_path, USUAL)
    finish(onward, USUAL)


@slow
@each(TABULAR_CASES)
def test_a_tabular_run(release, onward, tmp_path, case):
    begin(release, tmp_path, case)
    finish(onward, case)


@slow
def test_a_run_that_slows_down_and_stops_early(release, onward, tmp_path):
    begin(release, tmp_path, IMPATIENT)
    finish(onward, IMPATIENT)
    with (tmp_path / "killed" / "metrics.csv").open(newline="") as file:
        rates = [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]]
    assert len(rates) == 14 and rates[0] == rates[7] > rates[-1]


@slow
def test_a_tracked_run(release, onward, tmp_path, no_network):
    from mlflow import MlflowClient

    begin(release, tmp_path, TRACKED)
    finish(onward, TRACKED)
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED", "FINISHED"]
    logs = [path.name for path in tmp_path.glob("killed/wandb/offline-run-*/*.wandb")]
    assert (len(logs), len(set(logs))) == (2, 1)


@slow
@each(NOISY_CASES)
def test_a_users_own_task(release, onward, tmp_path, case):
    begin(release, tmp_path, case, noisy_configs(release.root), "experiment=noisy")
    vouched_for = [word for word in case.words.split() if "_target_" in word]
    finish(onward, case, noisy_configs(TODAY), *vouched_for)
    is_sharded = (tmp_path / "killed" / "checkpoints" / "last.ckpt").is_dir()
    assert is_sharded == ("checkpoint.sharded=true" in case.words)


@slow
@each(SWEEPS)
def test_a_sweep(release, onward, tmp_path, case):
    """Job 0 is finished, job 1 is killed with the sweep, and today's code starts the other two."""
    words = ["train", "-m", *case.words.split(), "threads=1", "logger=csv", POWER_CUT]
    words += ["checkpoint.every_n_steps=1", "trainer.log_every_n_steps=1"]
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    release(*words, "run_dir=unbroken", cwd=tmp_path)
    cut = {"POWER_CUT": "1 7"}
    release(*words, "run_dir=killed", cwd=tmp_path, env=cut, status=-signal.SIGKILL)
    assert sorted(job.name for job in killed.glob("[0-9]")) == ["0", "1"]

    assert_no_complaint(onward(*RESUME, "-m", POWER_CUT).output)
    assert was_resumed(killed / "1")
    records = [json.loads((sweep / "sweep.json").read_text()) for sweep in (unbroken, killed)]
    assert records[1]["finished"] and records[1]["points"] == records[0]["points"]
    for job in "0123":
        assert differences(unbroken / job, killed / job) == [], job


@slow
def test_a_changed_seed_string_is_noticed(release, tmp_path):
    copy = tmp_path / "copy"
    for name in ("src", "conf"):
        shutil.copytree(TODAY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    changes = 0
    for file in copy.rglob("*.py"):
        text, count = re.subn(r'(seed_all\([^()]*)"batch"', r'\1"batches"', file.read_text("utf-8"))
        file.write_text(text, "utf-8")
        changes += count
    assert changes, "the string that seeds each batch is no longer where this test looks"

    begin(release, tmp_path, USUAL)  # test_the_usual_run is the same without the change
    assert_no_complaint(python(copy, "-m", "onward", *RESUME, cwd=tmp_path))
    assert was_resumed(tmp_path / "killed")
    found = differences(tmp_path / "unbroken", tmp_path / "killed")
    assert {"last.state_dict.layers.0.weight", "metrics.csv"} <= set(found)
