"""What a user types after `onward train`, and what becomes of it."""

import textwrap

import yaml

from onward.config.compose import compose
from onward.config.request import Request

KILLED = {"env": {"KILL_AT": "6"}, "status": -9}
AWKWARD_PATHS = [
    *("a=b", "my photos", "a,b", "[x] (1) & {y}", "фото/猫"),
    *("${oc.env:HOME}", r"a\${b}", "'q'", "007"),
]


def composed(*words):
    return compose(Request.parse(["train", *words]))


def assert_refused(onward, words, said):
    output = onward("train", *words, status=2).output
    assert said in output, output
    assert output.count("Error:") == output.count("Fix:") == 1, output
    assert "Traceback" not in output, output
    assert not list(onward.cwd.glob("runs/*"))


def own(model="Net", data="Data"):
    """The words that train these classes of own.py, for 2 epochs of 4 steps."""
    chosen = f"+data._target_=own.{data}" if data else "threads=1"
    return (
        *("train", "data=null", "model=null", chosen, f"+model._target_=own.{model}"),
        *("threads=1", "logger=csv", "trainer.max_epochs=2", "checkpoint.every_n_steps=1"),
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())
