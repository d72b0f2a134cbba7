"""The manual's own data module and model, followed in a folder outside the package."""

import shlex
import signal

import pytest

from tests.manual import blocks, named_files, section
from tests.runs import assert_same_runs, load, metric_rows, summary

GUIDE = section("docs/project.md", "Your own data and module")
FILES, (COMMANDS,) = named_files(GUIDE), blocks(GUIDE, "sh")
TRAIN = ("train", "--config-dir", "conf")
SPIRALS = (*TRAIN, "experiment=spirals", "threads=1", "logger=csv", "trainer.max_epochs=2")
AMP = ("trainer.precision=16-mixed", "amp.force=true")


@pytest.fixture
def spirals(tmp_path):
    for name, text in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / "spirals.py"


@pytest.mark.slow
def test_every_command_of_the_guide_works(onward, spirals, tmp_path):
    commands = [shlex.split(line)[1:] for line in COMMANDS.splitlines()]
    _, drill, _, resume, score, _ = (onward(*words).output for words in commands)
    assert "identical" in drill
    assert "Resuming" in resume
    one, two = map(summary, sorted(tmp_path.glob("runs/*_spirals*")))
    assert one["global_step"] == 120
    assert one["metrics"]["val/loss"] < 0.4  # guessing gives 0.69
    assert f"{one['metrics']['val/loss']:.4f}" in score
    assert two["environment"]["processes"] == 2


@pytest.mark.parametrize(
    "hardware", [AMP, pytest.param((*AMP, "trainer.devices=2"), marks=pytest.mark.slow)]
)
def test_it_resumes_exactly(onward, spirals, tmp_path, hardware):
    killer = "+callbacks.kill={_target_:onward.engine.resume.self_kill.SelfKill,steps:%s}"
    words = (*SPIRALS, *hardware, "checkpoint.every_n_steps=3")
    assert "Warning" not in onward(*words, killer % "[]", "run_dir=whole").output
    onward(*words, killer % "[7]", "run_dir=broken", status=-signal.SIGKILL)
    assert "Resuming" in onward(*TRAIN, "run_dir=broken", "ckpt_path=last").output
    assert_same_runs(tmp_path / "whole", tmp_path / "broken")
    assert load(tmp_path / "broken")["onward"]["environment"]["precision"] == "16-mixed"
    assert any(row["loss_scale"] for row in metric_rows(tmp_path / "broken"))


def test_the_guard_stops_it_with_sound_weights(onward, spirals, tmp_path):
    poison = "return loss * (float('nan') if self.current_epoch else 1)"
    spirals.write_text(spirals.read_text().replace("return loss", poison))
    result = onward(*SPIRALS, "trainer.max_epochs=9", "run_dir=run", status=1)
    assert "finite" in result.output
    assert "Traceback" not in result.output
    assert all(value.isfinite().all() for value in load(tmp_path / "run")["state_dict"].values())


def test_doctor_finds_a_layer_that_does_not_learn(onward, spirals):
    idle = "self.forgotten = nn.Linear(2, 2)\n        self.layers = "
    spirals.write_text(spirals.read_text().replace("self.layers = ", idle))
    result = onward("doctor", *SPIRALS[1:], status=None)
    assert "forgotten" in result.output
    assert "Traceback" not in result.output
