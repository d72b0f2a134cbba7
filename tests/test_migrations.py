"""What earlier versions stored opens whole, scores as it did, and goes on from the same sample."""

import json
import sys

import pytest
import torch

import onward as package
from onward.config.resume_point import saved_settings
from onward.engine.checkpoint.store import Store
from onward.engine.run import Run
from tests.stored_runs import (
    OWN,
    SAMPLES,
    assert_goes_on_as_it_did,
    assert_scores_as_it_did,
    close,
    unpack,
)

VERSIONS = ("707f3c5", "a5c0db3")


def each(*names, marks=()):
    found = (SAMPLES / version / name for version in VERSIONS for name in names)
    return [
        pytest.param(run, id=f"{run.parent.name}-{run.name}", marks=marks)
        for run in found
        if run.is_dir()
    ]


ON_TWO_RANKS = each("dividing", "loaders", "sharded", marks=pytest.mark.slow)


@pytest.mark.parametrize("sample", [*each("accumulating"), *ON_TWO_RANKS])
def test_a_killed_run_scores_and_goes_on_as_it_did(onward, sample):
    then = unpack(sample, onward.cwd)
    assert_scores_as_it_did(onward, sample.name, then)
    # A scheduler types the groups again.
    again = ["trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu"]
    again += ["trainer.max_epochs=2", "trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    assert_goes_on_as_it_did(onward, sample.name, then, *again * (sample.name == "dividing"))


@pytest.mark.slow
@pytest.mark.parametrize("sample", each("sweep"))
def test_a_sweep_gives_its_remaining_jobs_the_same_batch(onward, sample):
    assert_goes_on_as_it_did(onward, "sweep", unpack(sample, onward.cwd), "-m")
    assert json.loads((onward.cwd / "sweep/sweep.json").read_text())["finished"]


@pytest.mark.parametrize("name", ["accumulating", "accumulating-safetensors", "sharded"])
def test_a_module_answers_as_it_did(name, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "own", raising=False)  # other tests have one of that name
    module = package.load(SAMPLES / "a5c0db3" / name, "cpu", config_dir=SAMPLES / "conf")
    sys.modules.pop("own", None)
    then = json.loads((SAMPLES / "a5c0db3" / f"{name.partition('-')[0]}.json").read_text())
    assert module(torch.eye(len(then["answers"]))).tolist() == close(then["answers"])


@pytest.mark.parametrize("sample", each("secret"))
def test_text_from_the_environment_is_masked_once_the_run_goes_on(onward, sample):
    def holders():
        files = filter(lambda path: path.is_file(), (onward.cwd / "secret").rglob("*"))
        return [file.name for file in files if b"made-up-Secret" in file.read_bytes()]

    unpack(sample, onward.cwd)
    assert "config.yaml" in holders()
    env = {}
    if sample.parent.name == "707f3c5":  # it kept no command, so a config must name the variable
        env["NOTE"] = "a-made-up-Secret"
        (onward.cwd / "conf/model/noted.yaml").write_text("note: ${oc.env:NOTE}")
    assert "held secrets" in onward("train", OWN, "ckpt_path=secret", env=env).output
    assert holders() == []


@pytest.mark.parametrize("sample", each("accumulating"))
def test_a_config_that_is_cut_short_gives_the_checkpoints_settings(tmp_path, sample):
    unpack(sample, tmp_path)
    run = Run(tmp_path / sample.name)
    whole, checkpoint = run.config_file.read_bytes(), Store(run.checkpoints).newest()
    for length in range(-1, -len(whole), -37):
        run.config_file.write_bytes(whole[:length])
        assert saved_settings(run, checkpoint) == checkpoint.settings, length
