import csv
import subprocess
import sys
from pathlib import Path

import pytest

from onward.engine.run import Run
from onward.sweep.comparison import RunRecord, describe


def write_run(folder, accuracy, status="finished", **settings):
    folder.mkdir(parents=True)
    run = Run(folder)
    common = {"id": folder.name, "trainer": {"max_epochs": 3}, "seed": 0}
    run.write_settings(common | {"checkpoint": {"monitor": "val/acc", "mode": "max"}} | settings)
    run.update(status=status, global_step=9, metrics={"val/acc": accuracy, "val/recall/cat": 1})
    return run


@pytest.fixture
def runs(tmp_path):
    write_run(tmp_path / "runs" / "sweeps" / "s" / "10", 0.75, name="=1+1", shift=-1)
    write_run(tmp_path / "runs" / "sweeps" / "s" / "2", 0.5, "running", name="plain")
    write_run(tmp_path / "runs" / "drills" / "d" / "unbroken", 1.0)


def test_the_table_has_only_what_differs(onward, runs):
    assert [line.split() for line in onward("runs").output.splitlines()] == [
        ["run", "status", "step", "name", "shift", "val/acc"],
        ["runs/sweeps/s/2", "killed", "9", "plain", "-", "0.5000"],
        ["runs/sweeps/s/10", "finished", "9", "=1+1", "-1", "0.7500"],
        [],
        ["Best", "val/acc:", "0.7500,", "in", "runs/sweeps/s/10"],
    ]


def test_the_csv_keeps_text_as_text_and_needs_no_torch(runs, tmp_path):
    script = "import sys, onward.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, "runs", "output=a/b.csv"], cwd=tmp_path, check=True
    )
    with (tmp_path / "a" / "b.csv").open(newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["name"], row["shift"], row["val/acc"]) == ("'=1+1", "-1", "0.75")


def test_repeats_are_averaged_for_each_setting(onward, tmp_path):
    for number, (rate, seed, accuracy) in enumerate(
        [(1, 0, 0.5), (1, 1, 0.7), (2, 0, 0.9), (2, 1, 0.9)]
    ):
        settings = {"rate": rate, "seed": seed, "split_seed": seed, "resolved": ["split_seed"]}
        write_run(tmp_path / "runs" / str(number), accuracy, **settings)
    lines = onward("runs").output.splitlines()[-2:]
    assert [" ".join(line.split()) for line in lines] == [
        "2 1 0.6000 ± 0.1414",
        "2 2 0.9000 ± 0.0000",
    ]


def test_a_live_run_is_running_and_a_damaged_one_is_still_listed(onward, tmp_path):
    write_run(tmp_path / "runs" / "damaged", 0.1).config_file.write_text("[")
    with write_run(tmp_path / "runs" / "live", 0.2, "running").owned():
        output = onward("runs").output
    assert "running" in output
    assert "0.1000" in output


def test_a_crowded_table_keeps_the_setting_that_tells_runs_apart(tmp_path):
    runs = [
        write_run(tmp_path / str(rate), 0.5, **dict.fromkeys("abcdefghij", rate > 1), rate=rate)
        for rate in (1, 2, 3)
    ]
    text = describe([RunRecord.read(run) for run in runs])
    assert "rate" in text.partition("\n")[0]
    assert "more settings differ" in text


def test_a_score_to_raise_is_a_negative_loss(tmp_path):
    assert RunRecord.read(write_run(tmp_path / "run", 0.75)).loss == -0.75


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("input=rnus", "Did you mean runs?"),
        ("output=runs", "is not a file"),
        ("input=runs/sweeps/s/2/config.yaml", "no run"),
    ],
)
def test_bad_paths_are_refused(onward, runs, word, said):
    assert said in onward("runs", word, status=2).output


def test_the_table_fits_the_terminal_and_keeps_what_decides(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(tmp_path)
    runs = [
        write_run(Path(str(n)), 0.5, **{f"a_long_setting_{k}": n for k in range(9)}) for n in (1, 2)
    ]
    for run in runs:
        run.update(metrics={"val/acc": 0.5} | {f"val/another_score_{n}": 1 for n in range(9)})
    lines = describe([RunRecord.read(run) for run in runs]).splitlines()
    assert max(map(len, lines[:3])) <= 100
    assert {"val/acc", "a_long_setting_0"} <= set(lines[0].split())
    assert "9 more scores" in lines[4]
