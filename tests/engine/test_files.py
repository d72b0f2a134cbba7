import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onward.engine.errors import UserError
from onward.engine.files import clear_abandoned, set_aside, shortened, staging, write_text, writing
from onward.engine.outputs import write_output
from onward.engine.run import Run, read_metrics
from tests.runs import NOISY, saved_steps


def test_a_failed_write_names_the_path_the_reason_and_the_fix(tmp_path):
    with pytest.raises(UserError) as caught, writing("out", "Try elsewhere."):
        tmp_path.write_text("it is a folder")
    assert str(caught.value) == "Cannot write to out: Is a directory.\nFix: Try elsewhere."
    with pytest.raises(UserError, match="out: no errno"), writing("out"):
        raise OSError("no errno")


@pytest.mark.parametrize("name", ["a" * 251 + ".csv", "猫" * 85, "a." + "b" * 253])
def test_the_longest_names_are_written_and_set_aside(tmp_path, name):
    for text in ("first", "second"):
        write_text(tmp_path / name, text)
        assert ".old" in set_aside(tmp_path / name, "old").name
    (tmp_path / name).write_text("mine")
    write_output(tmp_path / name, 3)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"first", "second", "mine", "3\n"}


def test_a_name_is_shortened_to_the_limit_of_its_file_system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pathconf", lambda *_: 143)
    names = {shortened(tmp_path / f"{'é' * 60}{n}{'é' * 60}.jpg").name for n in range(2)}
    assert len(names) == 2
    assert all(len(name.encode()) <= 143 and name.endswith("é.jpg") for name in names)


WRITER = """
import pathlib, sys
from onward.engine.files import staging
with staging(pathlib.Path(sys.argv[1])) as aside:
    (aside / "half").touch()
    print(aside, flush=True)
    sys.stdin.read()
"""


def test_an_output_clears_only_what_killed_writers_left(tmp_path):
    mine = {tmp_path / name for name in (".a.csv.1.partial", ".onward-mine.partial", "kept")}
    for folder in mine:
        folder.mkdir()
    (link := tmp_path / f".onward-{'0' * 16}.partial").symlink_to(tmp_path / "kept")
    command, pipes = [sys.executable, "-c", WRITER, tmp_path], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, **pipes) as live, subprocess.Popen(command, **pipes) as killed:
        used, left = (Path(os.fsdecode(p.stdout.readline().strip())) for p in (live, killed))
        killed.kill()
        killed.wait()
        assert (left / "half").exists()
        with staging(tmp_path) as own:
            write_output(tmp_path / "a.json", 1)
            clear_abandoned(tmp_path)
            assert set(tmp_path.iterdir()) == {*mine, link, used, own, tmp_path / "a.json"}
        assert (used / "half").exists()
    assert set(tmp_path.rglob("*")) == {*mine, link, tmp_path / "a.json"}


def test_a_writer_whose_folder_is_cleared_before_its_lock_takes_another(tmp_path, monkeypatch):
    def cleared_first(*_):
        monkeypatch.undo()
        shutil.rmtree(*tmp_path.iterdir())

    monkeypatch.setattr(os, "lockf", cleared_first)
    with staging(tmp_path) as aside:
        assert aside.is_dir()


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
