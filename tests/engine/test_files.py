import os
import subprocess
import sys
from pathlib import Path

import pytest

from onward.engine.errors import UserError
from onward.engine.files import writing
from onward.engine.run import Run, read_metrics
from tests.runs import NOISY, saved_steps


def test_a_failed_write_names_the_path_the_reason_and_the_fix(tmp_path):
    with pytest.raises(UserError) as caught, writing("out", "Try elsewhere."):
        tmp_path.write_text("it is a folder")
    assert str(caught.value) == "Cannot write to out: Is a directory.\nFix: Try elsewhere."
    with pytest.raises(UserError, match="out: no errno"), writing("out"):
        raise OSError("no errno")


def test_runs_of_the_same_second_get_their_own_folders(tmp_path):
    assert len({Run.create("x", tmp_path).folder for _ in range(4)}) == 4


def test_metrics_are_read_without_empty_cells_or_a_half_written_row(tmp_path):
    path = tmp_path / "metrics.csv"
    assert list(read_metrics(path)) == []
    path.write_bytes(b'step,loss,"a\rb"\r\n1,,2\r\n2,0.5,,stray\r\n3,0.')
    assert list(read_metrics(path)) == [{"step": "1", "a\rb": "2"}, {"step": "2", "loss": "0.5"}]


def test_reading_metrics_for_a_report_imports_no_torch():
    script = "import sys, onward.engine.report.page; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def on_a_drive(cwd, *words, status=0):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    command = [sys.executable, "-m", "tests.engine.drive", *NOISY, *words]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_drive_without_links_modes_or_folder_syncs_holds_a_run(tmp_path):
    output = on_a_drive(tmp_path, "run_dir=run", "checkpoint.mirror=mirror", "trainer.max_steps=5")
    assert saved_steps(tmp_path / "mirror") == saved_steps(tmp_path / "run") == [4, 5]
    copies = [line for line in output.splitlines() if line.startswith("copied to")]
    for place in (".last.ckpt", ".best.ckpt", "mirror/"):
        assert 1 <= sum(place in line for line in copies) <= 5
    assert len(copies) <= 15
    assert "Finished" in on_a_drive(tmp_path, "ckpt_path=run/checkpoints/step-00000004.ckpt")


@pytest.mark.slow
def test_a_run_that_is_refused_on_nfs_says_why_and_leaves_nothing(tmp_path):
    output = on_a_drive(tmp_path, "run_dir=run", "+model.no_such_argument=1", status=2)
    assert "no_such_argument" in output
    assert not (tmp_path / "run").exists()
