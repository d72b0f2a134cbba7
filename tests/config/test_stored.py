import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from onward.config.compose import compose
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.settings import Settings
from onward.config.stored import with_defaults
from tests.processes import python
from tests.runs import SELF_KILL, TABULAR, summary

PROJECT = Path(__file__).parents[2]
RESUME = ("train", "run_dir=run", "ckpt_path=last")
KILLED = ("trainer.max_epochs=2", "run_dir=run", SELF_KILL.format([8]))


def test_a_stored_run_gets_each_new_key_at_the_schemas_default():
    class Allowance(Section):
        minutes: int | None = None

    class Later(Settings):
        allowance: Allowance = Allowance()
        shuffle: bool = True

    stored = compose(Request("train", ("experiment=tabular",))).values
    completed = with_defaults(stored, Later)
    assert (completed["shuffle"], completed["allowance"]) == (True, {"minutes": None})
    assert with_defaults(stored | {"shuffle": False}, Later)["shuffle"] is False
    assert completed["trainer"] == stored["trainer"] and completed["data"] == stored["data"]
    assert with_defaults(completed.values, Later).values == completed.values


def test_an_unknown_key_is_a_warning_when_stored_and_an_error_when_typed(onward, tmp_path):
    onward(*TABULAR, *KILLED, status=-signal.SIGKILL)
    file = tmp_path / "run/config.yaml"
    saved = yaml.safe_load(file.read_text())
    saved["checkpoint"]["compress"] = True
    file.write_text(yaml.safe_dump(saved))
    for word in ("checkpoint.compress=false", "+checkpoint.zip=true"):
        assert "is not a setting" in onward(*RESUME, word, status=2).output
    assert "Warning: The saved setting checkpoint.compress" in onward(*RESUME).output
    assert summary(tmp_path / "run")["status"] == "finished"


def test_a_key_of_ones_own_is_no_warning_on_a_resume(onward):
    onward(*TABULAR, *KILLED, "+width=8", "model.hidden=${width}", status=-signal.SIGKILL)
    output = onward(*RESUME).output
    assert "Warning" not in output and "Changed" not in output


@pytest.mark.slow
def test_eval_reads_its_config_file(onward, tmp_path):
    for name, seed in (("meant", 1), ("runs/newer", 2)):
        onward(*TABULAR, "trainer.max_epochs=1", f"seed={seed}", f"run_dir={name}")
    onward("eval", "run_dir=meant", "data.rows=200", "output=typed.json")
    for folder in ("src", "conf"):
        shutil.copytree(PROJECT / folder, tmp_path / "clone" / folder)
    edits = {"run_dir": "meant", "output": "set.json", "data": {"rows": 200}}
    file = tmp_path / "clone/conf/eval.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | edits))
    python(tmp_path / "clone", "-m", "onward", "eval", cwd=tmp_path)
    typed, from_file = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("typed", "set"))
    assert from_file == typed
    assert typed["val/loss"] != summary(tmp_path / "meant")["metrics"]["val/loss"]
