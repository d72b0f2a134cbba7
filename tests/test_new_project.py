"""`onward new`, and the commands in the project that it makes."""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from itertools import chain

import pytest
import torch

from onward import new_project
from onward.config.request import PACKAGE, PROGRAM, Project
from onward.engine.errors import UserError
from tests.projects import edit, make_project
from tests.runs import load, summary

QUICK = ("threads=1", "logger=csv", "trainer.max_epochs=2")


@pytest.mark.parametrize(
    ("task", "model"), [("images", "images/model/classifier.py"), ("tabular", "tabular/model.py")]
)
def test_its_source_is_a_short_copy_of_onwards(onward, tmp_path, task, model):
    onward("new", "my project", f"task={task}")
    source = tmp_path / "my project/src"
    assert (source / "model.py").read_bytes() == (PACKAGE / "tasks" / model).read_bytes()
    assert (source / "train.py").read_bytes() == PROGRAM.read_bytes()
    assert sum(len(file.read_text().splitlines()) for file in source.iterdir()) < 500


def test_it_overwrites_nothing(onward, tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    assert "already has Makefile" in onward("new", ".", status=2).output
    assert [path.name for path in tmp_path.iterdir()] == ["Makefile"]
    assert "onward new my-project" in onward("new", status=2).output


def test_a_clone_that_needs_more_than_it_was_installed_with_is_refused(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('project.dependencies = ["torch>=2", "newer-one>=1"]')
    monkeypatch.setattr(new_project, "PROJECT", tmp_path)
    with pytest.raises(UserError, match="dependencies: newer-one"):
        make_project(tmp_path / "project")


def test_onward_is_never_asked_for_by_its_name_alone(tmp_path):
    text = (make_project(tmp_path / "onward") / "pyproject.toml").read_text()
    project = tomllib.loads(text)["project"]
    needs = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    (wheel,) = tmp_path.glob("onward/vendor/*.whl")
    assert {need.partition(" @ ")[2] for need in needs if "onward" in need} == {
        f"{{root:uri}}/vendor/{wheel.name}"
    }
    assert project["name"] != "onward" and str(PACKAGE.parents[1]) not in text
    assert {"onward/conf/train.yaml", "onward/src/train.py"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )


@pytest.mark.slow
def test_the_tabular_project_gives_onwards_bits_and_every_verb_uses_its_code(onward, tmp_path):
    project = make_project(tmp_path / "project", "tabular")
    onward("train", "experiment=tabular", "data.rows=300", *QUICK, "run_dir=own")
    said = onward("train", "data.rows=300", *QUICK, cwd=project).output
    (run,) = project.glob("runs/*")
    assert "--config-dir" not in said and "--program" not in said
    ours, theirs = (load(folder)["state_dict"] for folder in (tmp_path / "own", run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    edit(project / "src/model.py", ("self.layers(x).squeeze(1)", "self.layers(x).squeeze(1) + 9"))
    onward("eval", "output=scores.json", cwd=project)
    assert json.loads((project / "scores.json").read_text())["val/loss"] > 50
    assert summary(run)["metrics"]["val/loss"] < 2
    for verb in ("predict", "export", "inspect", "report", "runs"):
        onward(verb, cwd=project)
    onward("eval", "--config-dir=project/conf", f"run_dir={run}", "output=outside.json")
    assert json.loads((tmp_path / "outside.json").read_text())["val/loss"] > 50


@pytest.mark.slow
def test_every_verb_works_in_the_image_project(onward, tmp_path):
    project = make_project(tmp_path / "project")
    onward("train", *QUICK, "run_dir=own")
    onward("train", *QUICK, cwd=project)
    (run,) = project.glob("runs/*")
    torch.testing.assert_close(
        load(tmp_path / "own")["state_dict"], load(run)["state_dict"], rtol=0, atol=0
    )
    for words in (
        "eval",
        "review",
        "export",
        "inspect",
        "report",
        "doctor",
        "drill drill.kills=1 drill.epochs=1",
    ):
        onward(*words.split(), cwd=project)
    onward("train", "-m", "seed=1,2", *QUICK, "trainer.max_steps=2", "run_dir=sweep", cwd=project)
    assert (
        load(project / "sweep/1")["onward"]["settings"]["model"]["_target_"]
        == "model.ImageClassifier"
    )


@pytest.mark.parametrize("marker", ["config.yaml", "model.onnx.json"])
def test_a_run_or_an_export_cannot_make_itself_a_project(tmp_path, marker):
    assert Project.at(make_project(tmp_path))
    (tmp_path / marker).write_text("id: a")
    (tmp_path / "summary.json").write_text("{}")
    assert Project.at(tmp_path) is None


@pytest.mark.slow
def test_make_test_installs_the_vendored_onward(tmp_path):
    """The environment borrows this one's libraries, which pip therefore need not fetch."""
    project = make_project(tmp_path / "a project", "tabular")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (site,) = project.glob(".venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "PYTHONPATH", "MAKE"))
    }
    done = subprocess.run(
        ["make", "test", "ARGS=-k resumes"], cwd=project, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    (wheel,) = project.glob("vendor/*.whl")
    (origin,) = site.glob("onward-*.dist-info/direct_url.json")
    assert hashlib.sha256(wheel.read_bytes()).hexdigest() in origin.read_text()
