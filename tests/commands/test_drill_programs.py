"""`onward drill -- PROGRAM`."""

import sys
from pathlib import Path

import pytest

from tests.processes import PROJECT, TORCHRUN, importing

MODULE = "tests.commands.drilled_script"
SCRIPT = str(Path(__file__).with_name("drilled_script.py"))
slow = pytest.mark.slow


@pytest.fixture
def drill(onward):
    (onward.cwd / "real").mkdir()
    (onward.cwd / "real/final.txt").write_text("mine")

    def run(habit, *words, launcher=(), status=0):
        command = ("drill", "drill.kills=1", "--", sys.executable, *launcher, SCRIPT, *words)
        env = {"PYTHONPATH": importing(PROJECT)["PYTHONPATH"], "HABIT": habit}
        output = onward(*command, status=status, env=env).output
        assert {path.name for path in onward.cwd.iterdir()} <= {"real", "runs"}
        assert [path.read_text() for path in onward.cwd.glob("real/*")] == ["mine"]
        assert "Traceback" not in output and output.count("Error: The") <= 1
        return output

    return run


@slow
def test_a_sound_script_is_identical_and_gets_its_own_words(drill, onward):
    words = ["--help", "-m", "--version", "a=b", "--", "$(touch x); *"]
    output = drill("sound", *words)
    assert "identical: after resumes at steps 11," in output and "loses" not in output
    assert "differ in it too: module.began." in output
    (log,) = onward.cwd.glob("runs/drills/*/killed.log")
    assert log.read_text().count(f"arguments: {words}") == 2


@slow
def test_torchrun_does_not_get_to_restart_the_killed_ranks(drill):
    output = drill("two", launcher=(*TORCHRUN, "--local-addr=127.0.0.1", "--max-restarts=3"))
    assert "identical" in output and "several processes" not in output


@slow
def test_a_script_that_fails_or_has_a_stock_trainer_is_told(drill):
    assert "failed: ValueError: no such column\nFix" in drill("fails", status=1)
    assert "cannot be drilled.\nFix: Write onward.Trainer" in drill("stock", status=2)


@slow
@pytest.mark.parametrize(
    ("habit", "said"),
    [
        ("global", f"23: the variable {MODULE}.steps_taken. At step 24 it shows in the loss.\n"),
        ("iterator", "step 12, after the resume at step 11: the loss. The batch, and all"),
        ("batch", "step 12, after the resume at step 11: the batch.\nFix"),
        ("unseeded", "before the first step, in the weight net.weight.\nFix: Seed"),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_the_first_cause_is_named(onward, habit, said):
    words = ("data=null", f"model._target_={MODULE}.Model", "trainer.max_epochs=3")
    assert said in onward("drill", "drill.kills=1", *words, env={"HABIT": habit}, status=1).output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--"], "No program follows"),
        (["--", "./absent"], "cannot be started"),
        (["--", sys.executable, "-c", "pass"], "without training with an onward.Trainer"),
        (["--", sys.executable, "absent.py"], "can't open file"),
        (["seed=1", "--", "python"], "seed=1 is no setting of a program's drill"),
        (["python", "script.py"], "Put -- before the program"),
    ],
)
def test_a_wrong_command_is_the_users_error(onward, words, said):
    assert said in onward("drill", *words, status=2).output
