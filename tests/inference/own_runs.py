"""Runs of own_code.py, each in a project folder with a conf/ that names its classes."""

import copy
import json
from pathlib import Path

import torch
from torch import nn

from onward.engine.checkpoint.format import Checkpoint
from tests.inference import own_code
from tests.runs import load

CODE = own_code.__name__
CONF = "--config-dir=conf"


def write_project(folder, model="Net", data="Data", **settings):
    experiment = {
        "defaults": [
            {"override /data": None},
            {"override /model": None},
            {"override /logger": "csv"},
        ],
        "threads": 1,
        "data": {"_target_": f"{CODE}.{data}", "batch_size": 6, "counts": [20], "stream": False},
        "model": {"_target_": f"{CODE}.{model}", "act": {"_target_": "torch.nn.Tanh"}, "lr": 0.05},
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    }
    (folder / "conf/experiment").mkdir(parents=True, exist_ok=True)
    text = f"# @package _global_\n{json.dumps(experiment | settings)}"
    (folder / "conf/experiment/own.yaml").write_text(text)


def train(onward, *words, status=0):
    return onward("train", CONF, "experiment=own", *words, status=status).output


def best_net(run, kind=own_code.Net):
    """Without Onward."""
    net = kind(nn.Tanh())
    net.load_state_dict(load(run, "best")["state_dict"])
    return net.eval()


def with_class(run, name):
    """The run's checkpoint, as if this subclass of Net had trained."""
    contents = copy.deepcopy(load(run, "best"))
    contents["onward"]["settings"]["model"]["_target_"] = f"{CODE}.{name}"
    return Checkpoint(Path("copy.ckpt"), contents)


def rows(count):
    return torch.stack([row for row, *_ in own_code.samples(count)])
