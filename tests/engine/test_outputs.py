"""The rule for `output=`, and printing to a pipe or a terminal."""

import json
import os
import subprocess
import sys

import pytest

from onward.engine.errors import UserError
from onward.engine.outputs import check_output
from onward.engine.text import printable, table
from tests.runs import TABULAR


@pytest.fixture(scope="module")
def run(module_onward):
    module_onward(*TABULAR, "run_dir=runs/run", "trainer.max_epochs=1")
    return module_onward.cwd / "runs/run"


@pytest.mark.parametrize("verb", ["eval", "inspect", "doctor"])
def test_no_command_writes_over_a_checkpoint(onward, run, verb):
    best = run / "checkpoints/best.ckpt"
    before = best.read_bytes()
    output = onward(verb, f"ckpt_path={run}", f"output={best}", status=2).output
    assert "belongs to a run" in output
    assert best.read_bytes() == before


@pytest.mark.parametrize("name", ["config.yaml", "run.log", "split.jsonl", "checkpoints/new.json"])
def test_a_runs_own_names_are_refused_even_through_a_link(run, tmp_path, name):
    (tmp_path / "link").symlink_to(run / name)
    with pytest.raises(UserError, match="belongs to a run"):
        check_output(str(tmp_path / "link"), [], "x")
    assert check_output(str(run / "scores.json"), [], "x") == run.resolve() / "scores.json"


def test_an_input_is_known_under_any_name(tmp_path):
    (tmp_path / "labels.csv").touch()
    (tmp_path / "other.csv").hardlink_to(tmp_path / "labels.csv")
    with pytest.raises(UserError, match="is an input"):
        check_output(str(tmp_path / "other.csv"), [tmp_path / "labels.csv"], "x")


def test_a_repeat_is_quiet_and_any_other_file_is_kept_and_named(onward, run, tmp_path):
    (tmp_path / "scores.json").write_text("my notes")
    command = ("eval", f"ckpt_path={run}", "output=scores.json")
    assert "kept as scores.json.old" in onward(*command).output
    assert "Replacing" not in onward(*command).output
    assert "Replacing an earlier" in onward("inspect", *command[1:]).output
    assert json.loads((tmp_path / "scores.json").read_text())["sound"]
    assert [path.read_text() for path in tmp_path.glob("*.old*")] == ["my notes"]


def test_a_table_corrected_by_hand_is_kept(onward, run, tmp_path):
    command = ("runs", f"input={run}", "output=runs.csv")
    onward(*command)
    assert "Replacing" not in onward(*command).output
    corrected = (tmp_path / "runs.csv").read_bytes() + b"my own row\n"
    (tmp_path / "runs.csv").write_bytes(corrected)
    assert "kept as runs.csv.old" in onward(*command).output
    assert (tmp_path / "runs.csv.old").read_bytes() == corrected


def test_a_name_that_ends_in_a_slash_is_not_made_a_file(onward, run, tmp_path):
    assert "is not a file" in onward("runs", f"input={run}", "output=sorted/", status=2).output
    assert not (tmp_path / "sorted").exists()


@pytest.mark.parametrize(
    "verb", ["runs", "--help", pytest.param("inspect", marks=pytest.mark.slow)]
)
def test_a_closed_pipe_ends_a_command_quietly(run, verb):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "onward", verb]
    done = subprocess.run(
        command, cwd=run.parents[1], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_control_characters_are_shown_and_not_obeyed():
    assert printable("é\x1b[2J\x9b\r\udcff\n") == "é\\x1b[2J\\x9b\\r\\udcff\n"
    assert table((), [["a\nb"]]) == "  a\\nb"
