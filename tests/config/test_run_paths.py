"""`${run_dir}` and Hydra's two folders are real paths that follow the run."""

import shutil

import pytest
import yaml

from onward.config.settings import Settings
from onward.config.stored import with_defaults
from onward.engine.errors import UserError
from tests.config.typed import KILLED, composed, own, settings_of, write
from tests.runs import assert_same_runs

OUT = "+model.out=${hydra:runtime.output_dir}/seen.txt"


def assert_follows(run):
    assert (run / "seen.txt").read_text() == str(run / "seen.txt")
    assert settings_of(run)["model"]["out"] == str(run / "seen.txt")


@pytest.mark.parametrize("name", ["run_dir", "hydra:runtime.output_dir", "hydra:run.dir"])
def test_each_spelling_names_the_folder(project, name):
    tree = composed(*own()[1:], f"+model.files=['${{{name}}}/a','${{hydra:runtime.cwd}}/b']")
    config = Settings.parse(tree).in_folder(project / "one").in_folder(project / "two")
    assert config.to_tree()["model.files"] == [f"{project}/two/a", f"{project}/b"]


def test_an_edited_path_stays_and_stored_text_is_not_resolved(project):
    stored = Settings.parse(composed(*own()[1:], OUT)).in_folder(project / "one").to_tree()
    stored["model.out"] = "${run_dir}/${oc.env:HOME}"
    config = Settings.parse(with_defaults(stored.values)).in_folder(project / "two")
    assert config.to_tree()["model.out"] == "${run_dir}/${oc.env:HOME}"


def test_a_typed_path_takes_the_working_folder_and_refuses_the_runs(project):
    assert composed("run_dir=${hydra:runtime.cwd}/a")["run_dir"] == f"{project}/a"
    with pytest.raises(UserError, match="taken as typed"):
        composed("checkpoint.mirror=${run_dir}/copy")


def test_a_mirror_in_a_file_reads_the_typed_run_dir(project):
    mirror = "# @package _global_\ncheckpoint: {mirror: 'memory://all/${run_dir}'}"
    write(project, {"conf/experiment/a.yaml": mirror})
    words = ("-cd", "conf", "experiment=a")
    assert composed(*words, "run_dir=mine")["checkpoint.mirror"] == "memory://all/mine"
    with pytest.raises(UserError, match="has no name yet"):
        composed(*words)


def test_cfg_shows_the_folder(onward, project):
    shown = yaml.safe_load(onward(*own(), OUT, "hydra.run.dir=here", "--cfg", "job").output)
    assert (shown["run_dir"], shown["model"]["out"]) == ("here", f"{project}/here/seen.txt")


@pytest.mark.slow
def test_an_unnamed_run_is_moved_resumed_forked_and_scored(onward, project):
    onward(*own(), OUT, **KILLED)
    (run,) = (project / "runs").iterdir()
    assert run.name.endswith("_Data")
    assert_follows(run)
    moved = run.rename(project / "moved")
    assert "Changed" not in onward(*own(), OUT, "run_dir=moved", "ckpt_path=last").output
    assert_follows(moved)
    start = "ckpt_path=moved/checkpoints/step-00000007.ckpt"
    assert "Changed" not in onward("train", *own()[3:5], start, "run_dir=fork").output
    assert_follows(project / "fork")
    assert_same_runs(moved, project / "fork")
    scored = moved.rename(project / "scored")
    onward("eval", *own()[3:5], "run_dir=scored")
    assert (scored / "seen.txt").read_text() == str(scored / "seen.txt")


@pytest.mark.slow
def test_a_sweep_a_drill_the_doctor_and_a_mirror(onward, project):
    onward(*own(), OUT, "-m", "seed=1,2", "run_dir=sweep")
    assert_follows(project / "sweep/1")
    # With the module's own loaders, which need no drill and no doctor of their own then.
    words = (*own("OwnLoaders", None)[1:], OUT)
    assert "identical" in onward("drill", *words, "drill.steps=6", "drill.kills=1").output
    assert_follows(*project.glob("runs/drills/*/killed"))
    assert "No check fails" in onward("doctor", *words).output
    mirror = f"checkpoint.mirror={project}/mirror"
    onward(*own(), OUT, mirror, "run_dir=first", "trainer.max_steps=4")
    shutil.rmtree(project / "first")
    fetching = (mirror, "run_dir=second", "ckpt_path=last", "trainer.max_steps=8")
    output = onward("train", *own()[3:5], *fetching).output
    assert "model.out" not in output
    assert_follows(project / "second")


@pytest.mark.slow
def test_the_working_folder_is_the_first_one_until_that_is_gone(onward, project):
    first, other = project / "first", project / "other"
    for folder in (first, other):
        write(folder, {"own.py": (project / "own.py").read_text()})
    command = (*own(), "+data.folder=${hydra:runtime.cwd}", f"run_dir={project}/run")
    onward(*command, cwd=first, env={"KILL_AT": "2"}, status=-9)
    onward(*command, "ckpt_path=last", cwd=other, **KILLED)
    assert settings_of(project / "run")["data"]["folder"] == str(first)
    shutil.rmtree(first)
    output = onward(*command, "ckpt_path=last", cwd=other).output
    assert "is gone" in output and "Changed" not in output
    assert settings_of(project / "run")["data"]["folder"] == str(other)
