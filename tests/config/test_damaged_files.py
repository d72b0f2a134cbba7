"""The files beside the checkpoints, as a spreadsheet, an editor or a power cut leaves them."""

import json
import random
import re
import shutil

import pytest

from onward.config.resume_point import saved_settings
from onward.engine.checkpoint.store import Store
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.run import Run, read_metrics
from tests.runs import NOISY, RESUME, assert_same_runs, load, sabotage, summary

ODD = {"status": [], "launched": 3, "events": [{"step": "x"}], "metrics": {"val/loss": None}}
ODD |= {"global_step": "many", "saved_step": {}, "counts": 7, "environment": [1], "classes": 1}


@pytest.fixture(scope="module")
def runs(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    module_onward(
        *NOISY, "run_dir=stopped", env=sabotage("on_train_batch_end 7 SIGTERM"), status=143
    )
    return module_onward.cwd


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "runs/run")


def as_a_spreadsheet(path, delimiter=";"):
    text = path.read_text().replace(",", delimiter)
    text = re.sub(r"(?<=\d)\.(?=\d)", ",", text) if delimiter == ";" else text
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def test_a_resume_mends_what_a_spreadsheet_a_cut_and_an_editor_did(onward, runs, run):
    as_a_spreadsheet(run / "metrics.csv")
    cut = (run / "config.yaml").read_bytes()[:-30]
    (run / "config.yaml").write_bytes(cut)
    (run / "summary.json").write_text(json.dumps(ODD))
    shutil.copytree(runs / "unbroken", run.with_name("another")).joinpath(
        "summary.json"
    ).write_text('{"launched": "2000"}')
    assert "runs/run" in onward("runs").output
    assert "checkpoint's settings are used" in onward(*RESUME).output
    assert_same_runs(runs / "unbroken", run)
    assert (run / "config.yaml.damaged").read_bytes() == cut


def test_files_full_of_zeros_do_not_block_a_resume(onward, runs, run):
    for name in ("metrics.csv", "config.yaml", "summary.json"):
        (run / name).write_bytes(bytes(300_000))
    assert "of the rows up to the checkpoint" in onward(*RESUME).output
    assert (run / "metrics.csv.damaged").stat().st_size == 300_000
    assert summary(run)["metrics"] == summary(runs / "unbroken")["metrics"]
    ours, theirs = (load(folder)["state_dict"] for folder in (run, runs / "unbroken"))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_a_config_cut_anywhere_gives_the_checkpoints_settings(run):
    run = Run(run)
    whole, checkpoint = run.config_file.read_bytes(), Store(run.checkpoints).newest()
    for length in [0, *random.Random(0).sample(range(len(whole)), 40), *range(-30, 0)]:
        run.config_file.write_bytes(whole[:length])
        assert saved_settings(run, checkpoint) == checkpoint.settings, length
    run.config_file.write_bytes(whole.replace(b"max_epochs: 3", b"max_epochs: 4"))
    assert saved_settings(run, checkpoint)["trainer"]["max_epochs"] == 4


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheet_may_save_the_metrics_during_a_run(tmp_path, delimiter):
    logger = MetricsCsv(tmp_path / "metrics.csv")
    logger.log_metrics({"val/é": 0.5}, 1)
    as_a_spreadsheet(logger.path, delimiter)
    logger.log_metrics({"val/é": 0.25}, 2)
    rows = [{"step": "1", "val/é": "0.5"}, {"step": "2", "val/é": "0.25"}]
    assert list(read_metrics(logger.path)) == rows


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "report.html"])
def test_a_new_run_does_not_write_over_the_users_files(onward, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("mine")
    assert "which no run made" in onward(*NOISY, "run_dir=mine", status=2).output
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]


@pytest.mark.parametrize("ckpt_path", ["last", "mine"])
def test_another_programs_config_is_not_taken_for_a_run(onward, tmp_path, ckpt_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("trainer: {max_epochs: 3}\nid: 1\n")
    output = onward(*NOISY, "run_dir=mine", f"ckpt_path={ckpt_path}", status=2).output
    assert "does not hold a run's settings" in output
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["config.yaml"]


def test_a_flipped_key_and_a_lost_line_end_cost_nothing(onward, runs, run):
    config, metrics = run / "config.yaml", run / "metrics.csv"
    config.write_text(config.read_text().replace("\ncheckpoint:", "\ncheckpoinu:"))
    metrics.write_bytes(metrics.read_bytes().rstrip())
    assert "lacks" not in onward(*RESUME).output
    assert_same_runs(runs / "unbroken", run)
