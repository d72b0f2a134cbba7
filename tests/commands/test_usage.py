import re
import subprocess
import sys
import tomllib
from pathlib import Path

from onward.commands.usage import VERBS, parts, text
from onward.config.compose import compose
from onward.config.request import Request


def test_every_help_has_examples_and_imports_nothing_heavy():
    script = f"""
import sys
from onward.cli import main
assert main(["--help"]) == 0 and all(main([verb, "--help"]) == 0 for verb in {list(VERBS)})
assert not {{"torch", "hydra", "numpy"}} & set(sys.modules)
"""
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.count("examples:") == len(VERBS) + 1


def test_the_version_is_the_projects(onward):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert onward("--version").output.startswith(f"onward {project['version']} (torch ")


def test_the_main_keys_of_train_are_real_settings():
    settings = compose(Request("train"))
    keys = [key for part in parts("train", "main keys") for key in part]
    assert "trainer.max_epochs" in keys and all(key in settings for key in keys)
    assert text("train").index("trainer.max_epochs ") < text("train").index("--config-dir")


def test_help_says_what_a_key_means():
    assert re.search(r"model\.crop +the share of", text("train"))
    assert "model.crop" in text("train", ["model"]) and "data." not in text("train", ["model"])
    assert re.search(r"threads +CPU threads", text("export"))
