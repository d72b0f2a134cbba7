"""src/train.py is what runs, whoever starts it."""

import shutil
from pathlib import Path

import pytest

from tests.processes import python
from tests.runs import TABULAR, summary

PROJECT = Path(__file__).parents[1]
PROGRAM = (PROJECT / "src/train.py").read_text()
ANCHOR = "    data = task.build_data()\n"
EDITED = PROGRAM.replace(
    ANCHOR, ANCHOR + '    (launch.run.folder / f"by-{launch.world.rank}").touch()\n'
)
SHORT = (*TABULAR[1:], "trainer.max_epochs=1")


def marks(run):
    return sorted(path.name for path in run.glob("by-*"))


def test_it_can_be_read_at_one_go():
    assert len(PROGRAM.splitlines()) < 100


@pytest.mark.slow
def test_a_copy_runs_in_its_place_and_is_named_in_the_way_on(onward, tmp_path):
    (tmp_path / "mine.py").write_text(EDITED)
    words = ("train", "--program", "mine.py", *SHORT)
    assert "--program" in onward(*words, "run_dir=run", "trainer.max_time=00:00:00:00").output
    assert marks(tmp_path / "run") == ["by-0"]
    resume = ("train", "run_dir=run", "ckpt_path=last", "trainer.max_time=null")
    assert "Add --program mine.py" in onward(*resume, status=2).output
    assert "Changed: program: mine.py -> None" in onward(*resume, "program=null").output

    onward(*words, "-m", "seed=1,2", "run_dir=sweep")
    assert marks(tmp_path / "sweep/1") == ["by-0"]
    shutil.rmtree(tmp_path / "sweep/1")
    again = ("train", "-m", "run_dir=sweep", "ckpt_path=last")
    assert "Add --program mine.py" in onward(*again, status=2).output
    onward(*again, "--program=mine.py")
    assert marks(tmp_path / "sweep/1") == ["by-0"]
    assert "mine.py?" in onward("train", "--program=mien.py", status=2).output


def test_a_run_killed_after_its_last_step_is_closed_without_training(onward, tmp_path):
    onward("train", *SHORT, "run_dir=run")
    saved = (tmp_path / "run/checkpoints/last.ckpt").read_bytes()
    (tmp_path / "run/report.html").unlink()
    assert "Finished" in onward("train", "run_dir=run", "ckpt_path=last").output
    assert (tmp_path / "run/checkpoints/last.ckpt").read_bytes() == saved


def test_a_program_that_never_fits_is_told_so(onward, tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM.replace("if not launch.is_complete", "if False"))
    assert "without a checkpoint" in onward("train", "--program=mine.py", *SHORT, status=2).output


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "-m onward train trainer.devices=2",
        "src/train.py trainer.devices=2",
        "-m torch.distributed.run --standalone --nproc-per-node=2 src/train.py",
    ],
)
def test_an_edit_takes_effect_on_every_rank(tmp_path, monkeypatch, start):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for folder in ("src", "conf"):
        shutil.copytree(PROJECT / folder, tmp_path / folder)
    (tmp_path / "src/train.py").write_text(EDITED)
    said = python(tmp_path, *start.split(), *SHORT, "run_dir=run", cwd=tmp_path)
    assert marks(tmp_path / "run") == ["by-0", "by-1"]
    assert summary(tmp_path / "run")["status"] == "finished" and "--program" not in said
