"""The examples of docs/project.md that train on images, as they stand."""

import csv
import shlex
import shutil
import signal
import sys

import pytest
import torch
import yaml

import onward as package
from onward.engine.errors import UserError
from onward.tasks.images.model.classifier import ImageClassifier
from onward.tasks.images.model.freezing import Caching, FreezeSchedule
from tests.manual import PROJECT, blocks, change, named_files, section
from tests.processes import python
from tests.projects import edit
from tests.runs import SELF_KILL, assert_same_runs, load, summary
from tests.tasks.images.model.networks import changed_keys, copy_state

QUICK = ("threads=1", "logger=csv", "trainer.max_epochs=4")


@pytest.fixture
def follow(onward, images, tmp_path):
    """Writes a section's files and runs its commands. Returns the run, the commands and outputs."""

    def run(title):
        text = section("docs/project.md", title)
        (tmp_path / "photos").symlink_to(images)
        for name, content in named_files(text):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        (lines,) = blocks(text, "sh")
        commands = [shlex.split(line)[1:] for line in lines.splitlines()]
        outputs = [onward(*words, *QUICK * (words[0] == "train")).output for words in commands]
        assert "Warning" not in "".join(outputs)
        (folder,) = tmp_path.glob("runs/2*")
        return folder, commands, outputs

    return run


@pytest.mark.slow
def test_the_loss(follow, onward, tmp_path):
    run, (train, _), _ = follow("The loss")
    with (tmp_path / "labels.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} <= {"cat", "dog", "owl"}
    onward(*train, "+model.gamma=0", *QUICK, "run_dir=flat")
    onward("train", "data.root=photos", "model=small_cnn", *QUICK, "run_dir=stock")
    focal, flat, stock = (
        load(r)["state_dict"] for r in (run, tmp_path / "flat", tmp_path / "stock")
    )
    torch.testing.assert_close(flat, stock)
    assert not focal["network.head.weight"].allclose(stock["network.head.weight"])
    assert "Did you mean model.gamma?" in onward(*train, "+model.gama=1", status=2).output


@pytest.mark.slow
def test_a_backbone(follow, onward, tmp_path, images, monkeypatch):
    run, (train, _), (said, _) = follow("A backbone")
    assert load(run)["state_dict"]["network.head.weight"].shape == (3, 24)
    printed = next(line for line in said.splitlines() if "onward predict" in line)
    assert "label" in onward(*shlex.split(printed.replace("FILES", "photos"))[1:]).output

    killed = (*train, *QUICK, "run_dir=killed", "checkpoint.every_n_steps=1", SELF_KILL.format([3]))
    onward(*killed, status=-signal.SIGKILL)
    onward(*killed, "ckpt_path=last")
    assert_same_runs(run, tmp_path / "killed")
    assert "head is kept" in onward(*train, *QUICK, f"model.weights={run}", "run_dir=more").output

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tiny", raising=False)
    for path in (run, tmp_path / "exports/tiny"):
        with pytest.raises(UserError, match=r"would build tiny\.Tiny"):
            package.load(path)
        words = ("train", "data.root=photos", f"model.weights={path}")
        assert "model.backbone._target_" in onward(*words, status=2).output
    assert "tiny" not in sys.modules
    image = images / "val/cat/000.png"
    exported, trained = (package.load(p, trust=["tiny.Tiny"]) for p in (path, run))
    assert exported.predict(image) == trained.predict(image)


def test_the_whole_module(follow, onward):
    run, _, (trained, scored) = follow("The whole module")
    assert f"{summary(run)['metrics']['val/loss']:.4f}" in scored
    assert "Confusion matrix" in (run / "report.html").read_text()
    assert "onward predict" not in trained
    assert "trust=['linear.Linear']" in onward("predict", "input=photos", status=2).output
    assert "confidence" in onward("predict", "--config-dir=conf", "input=photos").output
    onward("inspect", "--config-dir=conf")


@pytest.mark.slow
def test_a_task(follow, onward):
    run, (train, _), (_, drilled) = follow("A task")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (saved["data"]["rows"], summary(run)["global_step"]) == (320, 40)
    assert "identical" in drilled
    assert "a number from 0 up" in onward(*train, "data.noise=-1", status=2).output
    assert "Did you mean data.noise?" in onward(*train, "+data.nois=1", status=2).output
    assert "waves.WavesTask" in onward("train", "ckpt_path=last", status=2).output


@pytest.mark.slow
def test_a_key(onward, images, tmp_path):
    clone = tmp_path / "clone"
    for folder in ("src", "conf"):
        shutil.copytree(PROJECT / folder, clone / folder)
    for name, diff in named_files(section("CONTRIBUTING.md", "Add a key"), "diff"):
        edit(clone / name, change(diff))
    train = ("train", f"data.root={images}", "model=small_cnn", *QUICK)
    onward(*train, "run_dir=whole")
    onward(*train, "run_dir=old", SELF_KILL.format([1]), status=-signal.SIGKILL)

    said = python(clone, "-m", "onward", "train", "run_dir=old", "ckpt_path=last", cwd=tmp_path)
    assert "Changed" not in said
    assert_same_runs(tmp_path / "whole", tmp_path / "old")
    python(clone, "-m", "onward", *train, "run_dir=new", cwd=tmp_path)
    old, new = (load(tmp_path / run) for run in ("old", "new"))
    scales = [saved["onward"]["settings"]["finetune"]["head_init_scale"] for saved in (old, new)]
    assert scales == [1.0, 0.5]
    assert not old["state_dict"]["network.head.weight"].equal(
        new["state_dict"]["network.head.weight"]
    )


def test_without_configs(images, tmp_path, monkeypatch):
    (tmp_path / "photos").symlink_to(images)
    monkeypatch.chdir(tmp_path)
    (code,) = blocks(section("docs/project.md", "Without configs"), "python")
    exec(code, names := {})
    data, network = names["data"], names["model"].network
    assert summary("runs/script")["metrics"]["val/acc"] > 0.9

    before = copy_state(network)
    probe = ImageClassifier(
        network, data.classes, FreezeSchedule.of(network, "probe", caching=Caching())
    )
    passes, kind, forward = [], type(network.backbone), type(network.backbone).forward
    # A hook would turn the cache off.
    monkeypatch.setattr(
        kind, "forward", lambda *x: passes.append(probe.current_epoch) or forward(*x)
    )
    package.Trainer(default_root_dir="probe", max_epochs=2).fit(probe, datamodule=data)
    assert changed_keys(before, network.state_dict()) == {"head.weight", "head.bias"}
    assert set(passes) == {0}
    with pytest.raises(UserError, match=r"Did you mean data\.image_size"):
        type(data)("photos", imagesize=8)
