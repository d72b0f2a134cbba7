"""A clone without the picture task. This file goes with the task, so it cannot run itself."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.runs import summary
from tests.tasks.images.clones import PROJECT, WITHOUT_PICTURES, Clone

pytestmark = pytest.mark.slow
FOLDERS = ["src/onward/tasks/images", "conf/tasks/images", "tests/tasks/images"]
SHORT = "data.rows=300 threads=1 logger=csv trainer.max_epochs=1"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = Clone(tmp_path_factory.mktemp("clone"), WITHOUT_PICTURES)
    assert not (clone.root / Path(__file__).resolve().relative_to(PROJECT)).exists()
    return clone


def test_only_three_folders_go_and_two_lines_change(clone):
    tracked = clone.call("git", "ls-files", "-z", cwd=PROJECT).split("\0")
    before = {name for name in tracked if (PROJECT / name).is_file()}
    kept = {name for name in before if not any(map(Path(name).is_relative_to, FOLDERS))}
    assert {name for name in before if (clone.root / name).exists()} == kept
    changed = [n for n in kept if (clone.root / n).read_bytes() != (PROJECT / n).read_bytes()]
    assert changed == ["conf/train.yaml"]
    old, new = ((root / changed[0]).read_text().splitlines() for root in (PROJECT, clone.root))
    edits = [line.strip() for was, line in zip(old, new, strict=True) if line != was]
    assert edits == ["- data: tabular", "- model: tabular"]


def test_lint_passes(clone):
    if (PROJECT / ".mypy_cache").is_dir():  # spares reading torch again; mypy sees what changed
        shutil.copytree(PROJECT / ".mypy_cache", clone.root / ".mypy_cache")
    clone.python("-m", "ruff", "check", ".")
    clone.python("-m", "ruff", "format", "--check", ".")
    clone.python("-m", "mypy")
    clone.call(Path(sys.executable).with_name("lint-imports"))


def test_the_commands_work(clone, tmp_path):
    commands = ["--help", f"train {SHORT} run_dir=runs/one", "eval", "inspect", "report", "cache"]
    commands += [f"doctor {SHORT}", f"train -m {SHORT} seed=1,2", "runs output=runs.csv"]
    commands += ["predict ckpt_path=runs/one", "export ckpt_path=runs/one"]
    results = clone.onward(*commands, cwd=tmp_path)
    for command, result in zip(commands, results, strict=True):
        assert result.status == 0, f"{command}\n{result.output}"
    usage = results[0].output
    assert "onward train" in usage and not re.search("photo|picture", usage, re.IGNORECASE)
    assert summary(tmp_path / "runs/one")["global_step"] == 5
    assert (tmp_path / "runs.csv").read_text().count("finished") == 3


def test_the_soak_passes_over_the_pictures(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = clone.python("-m", "benchmarks.soak", "--kills=1", "--only=EMA")
    assert re.findall("(.*): identical", output) == ["accumulation, EMA, one-cycle"]


def test_the_quick_tests_of_the_commands_pass(clone, tmp_path):
    chosen = ("-m", "not slow", "tests/commands", "tests/tasks")
    output = clone.python("-m", "pytest", *chosen, f"--basetemp={tmp_path}")
    assert int(re.search(r"(\d+) passed", output)[1]) > 30


def test_all_remaining_tests_find_their_imports_and_fixtures(clone):
    output = clone.python("-m", "pytest", "--setup-plan")
    assert int(re.search(r"collected (\d+)", output)[1]) > 500
