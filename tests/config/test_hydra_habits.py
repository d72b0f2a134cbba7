"""Hydra's flags, groups and own keys."""

import logging

import pytest

from onward.config.compose import overlay
from onward.config.groups import say_once
from onward.config.request import Request
from onward.engine.errors import UserError
from tests.config.typed import composed, write

CONFIGS = {
    "conf/mine.yaml": "defaults: [{data: tabular}, {model: nested}, _self_]\nseed: 5",
    "conf/more.yaml": "defaults: [train, _self_]\nseed: 6",
    "conf/model/nested.yaml": "defaults: [{net: small}]\n_target_: own.Net",
    "conf/model/net/small.yaml": "{_target_: torch.nn.Linear, in_features: 4, out_features: 2}",
    "conf/model/net/none.yaml": "_target_: torch.nn.Identity",
    "conf/preset/fast.yaml": "# @package _global_\ntrainer: {max_epochs: 1}",
    "conf/optimizer/sgd.yaml": "{_target_: torch.optim.SGD, lr: 0.7}",
}
MINE = ("-cd", "conf", "-cn", "mine")


@pytest.fixture(autouse=True)
def configs(project, caplog):
    write(project, CONFIGS)
    say_once.cache_clear()
    caplog.set_level(logging.INFO, "onward")


@pytest.mark.parametrize(
    "flags",
    [MINE, ("--config-path=conf", "--config-name=mine.yaml"), ("-cn", "mine", "-cp", "conf")],
)
def test_a_primary_config_goes_on_top_of_onwards(flags):
    tree = composed(*flags, "scheduler=step", "logger=null")
    assert (tree["seed"], tree["data.rows"], tree["checkpoint.keep_last"]) == (5, 3000, 2)
    assert tree["model"].keys() == {"_target_", "net"} and "logger" not in tree
    assert tree["scheduler"].keys() == {"_target_", "every_n_epochs", "gamma", "warmup"}


def test_a_primary_config_may_extend_onwards():
    tree = composed("-cd", "conf", "-cn", "more", "experiment=tabular")
    assert (tree["seed"], tree["name"]) == (6, "tabular")


def test_nested_added_and_repackaged_groups(caplog):
    words = ("model/net=none", "+preset=fast", "+optimizer@model.optimizer=sgd")
    first = composed(*MINE, "experiment=null")
    for tree in (
        composed(*MINE, *words),
        overlay(first, Request.parse(["train", *MINE[:2], *words])),
    ):
        assert tree["model.net"] == {"_target_": "torch.nn.Identity"}
        assert (tree["trainer.max_epochs"], tree["model.optimizer.lr"]) == (1, 0.7)
        assert tree["optimizer"] == first["optimizer"] and "preset" not in tree
    assert "before Onward's of the same name: conf/optimizer/sgd.yaml" in caplog.text


def test_hydras_values_can_be_read():
    words = ("hydra.job.name=job", "name=${hydra:job.name}-${hydra:runtime.choices.model}")
    tree = composed(*MINE, *words, "hydra.run.dir=out/${name}", "hydra.job.chdir=false")
    assert tree["run_dir"] == "out/job-nested" and "hydra" not in tree


@pytest.mark.parametrize(
    ("word", "in_file", "said"),
    [
        ("hydra/launcher=joblib", "defaults: [override /hydra/launcher: joblib]", "launcher=local"),
        ("hydra.mode=MULTIRUN", "hydra: {mode: MULTIRUN}", "Use -m"),
        ("hydra.job.chdir=true", "hydra: {job: {chdir: true}}", "run folder"),
        ("+hydra.job.env_set.A=1", "hydra: {job: {env_set: {A: b}}}", "in the shell"),
        ("hydra.searchpath=[a]", "hydra: {searchpath: ['file://conf']}", "--config-dir"),
        ("name=${hydra:job.num}", "name: ${hydra:job.num}", "hydra:runtime.output_dir"),
    ],
)
def test_what_onward_cannot_do_is_refused(project, word, in_file, said):
    write(project, {"conf/odd.yaml": in_file})
    for words in ([word], ["-cd", "conf", "-cn", "odd"]):
        with pytest.raises(UserError, match=said):
            composed(*words)


def test_hydras_logging_is_announced(caplog):
    composed("hydra/job_logging=disabled", "hydra.output_subdir=null")
    assert "Not used: hydra.job_logging" in caplog.text and "config.yaml" in caplog.text


@pytest.mark.parametrize(
    ("words", "said"),
    [(("-cn", "mien"), "Did you mean mine"), (("preset=fast",), "Could not override 'preset'")],
)
def test_a_wrong_choice_is_named(words, said):
    with pytest.raises(UserError, match=said):
        composed("-cd", "conf", *words)
