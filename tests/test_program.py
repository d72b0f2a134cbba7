"""src/train.py is what runs, whoever starts it."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.processes import python
from tests.projects import edit
from tests.runs import TABULAR, load, summary

PROJECT = Path(__file__).parents[1]
PROGRAM = (PROJECT / "src/train.py").read_text()
ANCHOR = "    trainer.fit("
MARK = '    Path(cfg.run_dir, f"by-{trainer.global_rank}").touch()\n'
IMPORTS = 'import onward\nfrom pathlib import Path\nprint("The file is run")\n'
EDITED = PROGRAM.replace(ANCHOR, MARK + ANCHOR).replace("import onward\n", IMPORTS)
SHORT = (*TABULAR[1:], "trainer.max_epochs=1")


def marks(run):
    return sorted(path.name for path in run.glob("by-*"))


@pytest.fixture
def mine(onward, tmp_path):
    """Runs a copy of the program with these edits."""

    def run(*pairs, words=(), status=0):
        (tmp_path / "mine.py").write_text(PROGRAM)
        edit(tmp_path / "mine.py", *pairs)
        return onward("train", "--program=mine.py", *SHORT, "run_dir=run", *words, status=status)

    return run


def test_a_callback_of_the_programs_sees_the_test_and_the_scores_come_back(mine, tmp_path):
    callback = 'LambdaCallback(on_test_end=lambda *_: print("tested"))'
    said = mine(
        (
            "import onward\n",
            "import onward\nfrom lightning.pytorch.callbacks import LambdaCallback\n",
        ),
        ("onward.instantiate(cfg.callbacks)", f"[{callback}]"),
        ("trainer.test(", "print(*trainer.test("),
        ('ckpt_path="best")', 'ckpt_path="best"))'),
    ).output
    score = summary(tmp_path / "run")["metrics"]["test/loss"]
    assert f"tested\n{{'test/loss': {score}}}" in said


def test_code_after_fit_finds_the_weights_even_if_nothing_was_left_to_train(mine, tmp_path):
    save = '    __import__("torch").save(model.state_dict(), "after.pt")\n    if cfg.test'
    mine(("    if cfg.test", "    raise SystemExit(3)\n    if cfg.test"), status=3)
    mine(("    if cfg.test", save), words=["ckpt_path=last"])
    weights = load(tmp_path / "run")["state_dict"]
    torch.testing.assert_close(torch.load(tmp_path / "after.pt"), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("    trainer.fit(", "    dict(model=", "without training"),
        ("cfg.ckpt_path", '"other.ckpt"', "fits once"),
        ("(cfg.data)", "(cfg.data, batch_size=2)", "cannot be given batch_size"),
        ("data, ckpt_path=cfg", "type(data)(9, 3, 0), ckpt_path=cfg", "did not come from"),
        ('config_name="train"', 'config_name="other"', "--config-name other"),
        ("@onward.main(", "# (", "no function under @onward.main"),
    ],
)
def test_a_program_that_cannot_be_followed_is_told_why(mine, old, new, said):
    assert said in mine((old, new), words=["test=false"], status=2).output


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
    assert 1 <= said.count("The file is run") <= 2  # no process runs it twice
    assert summary(tmp_path / "run")["status"] == "finished" and "--program" not in said
