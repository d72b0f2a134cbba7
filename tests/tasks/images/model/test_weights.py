import argparse
import collections
import functools
import logging
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from torch.testing import assert_close

from onward.engine.errors import UserError
from onward.tasks.images.model.weights import load_weights
from tests.tasks.images.model.libraries import CLASSES, logits, our_network, their_model


@pytest.fixture
def load(tmp_path, caplog):
    """Saves something with torch, and loads it into a fresh network."""
    caplog.set_level(logging.INFO, "onward")

    def save_and_load(saved, network=None, **options):
        torch.save(saved, tmp_path / "weights.pth", **options)
        network = network or our_network()
        load_weights(network, tmp_path / "weights.pth", CLASSES)
        return network

    return save_and_load


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


LAYOUTS = {
    "bare": lambda state: state,
    "model": lambda state: {"model": state, "epoch": 3, "loss": torch.tensor(0.2)},
    "model_state_dict": lambda state: {"model_state_dict": prefixed("module.", state)},
    "wrappers": lambda state: {"state_dict": prefixed("_orig_mod.module._orig_mod.", state)},
    "unusual name": lambda state: {"best": {"weights": state}, "acc": np.float64(0.9)},
    "timm": lambda state: {"state_dict": state, "args": argparse.Namespace(out=Path("runs"))},
    "lightning": lambda state: {
        "state_dict": prefixed("net._orig_mod.", state) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(
            config=OmegaConf.create({"lr": 0.1, "sizes": [1, 2]}),
            optimizer=functools.partial(torch.optim.Adam, lr=0.1),
            net=torch.nn.Linear(1, 1),
            history=collections.defaultdict(list, loss=[np.zeros(2)]),
        ),
    },
    "with an average": lambda state: (
        prefixed("model.", state) | {f"ema.{key}": value * 0 for key, value in state.items()}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_usual_layout_gives_the_same_model(load, layout):
    theirs = their_model()
    assert_close(logits(load(LAYOUTS[layout](theirs.state_dict()))), logits(theirs))


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_each_librarys_classifier_loads_whole(load, library, caplog):
    theirs = their_model(library)
    assert_close(logits(load(theirs.state_dict(), our_network(library))), logits(theirs))
    assert "0 missing, 0 unexpected, 0 misshapen" in caplog.text


def test_a_saved_hugging_face_folder_loads_with_its_class_names(tmp_path, caplog):
    caplog.set_level(logging.INFO, "onward")
    theirs, network = their_model("transformers"), our_network("transformers")
    theirs.config.id2label = dict(enumerate(reversed(CLASSES)))
    theirs.save_pretrained(tmp_path)
    assert load_weights(network, tmp_path, CLASSES)
    assert_close(logits(network), logits(theirs).flip(1))
    assert "0 missing, 0 unexpected, 0 misshapen" in caplog.text


def test_half_precision_safetensors_under_any_name(tmp_path):
    theirs, network = their_model().half(), our_network()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "weights.bin")
    load_weights(network, tmp_path / "weights.bin", CLASSES)
    assert_close(logits(network), logits(theirs.float()))


def test_the_format_before_zip_files(load):
    theirs = their_model()
    saved = {"state_dict": theirs.state_dict(), "args": argparse.Namespace(lr=1)}
    assert_close(logits(load(saved, _use_new_zipfile_serialization=False)), logits(theirs))


def test_a_file_saved_on_a_gpu_loads_without_one(load, tmp_path, monkeypatch):
    theirs = their_model()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert_close(logits(load(theirs.state_dict())), logits(theirs))
    with zipfile.ZipFile(tmp_path / "weights.pth") as archive:
        assert b"cuda:3" in archive.read("weights/data.pkl")


def test_a_head_that_knows_no_taps_answers_as_before(load):
    theirs, network = their_model(), our_network(taps=2)
    assert network.head.in_features > theirs.fc.in_features
    assert_close(logits(load(theirs.state_dict(), network)), logits(theirs))


@pytest.mark.parametrize(
    ("count", "names", "said"),
    [
        (5, {}, "is for 5 classes, not 3"),
        (3, {"classes": ["ant", "bee", "dog"]}, "other classes (dog)"),
        (3, {"class_to_idx": {"x": 0, "y": 1, "z": 2}}, "other classes (x, y, z)"),
    ],
)
def test_a_head_for_other_classes_is_replaced(load, caplog, count, names, said):
    theirs, network = their_model(class_count=count), our_network()
    fresh = network.head.weight.clone()
    load({"model": theirs.state_dict(), **names}, network)
    assert torch.equal(network.head.weight, fresh)
    assert torch.equal(network.backbone.conv1[0].weight, theirs.conv1[0].weight)
    assert "The head is replaced" in caplog.text
    assert said in caplog.text


def test_a_head_follows_its_class_names(load):
    theirs = their_model()
    network = load({"model": theirs.state_dict(), "class_to_idx": {"ant": 2, "bee": 0, "cat": 1}})
    assert_close(logits(network), logits(theirs)[:, [2, 0, 1]])


def test_what_does_not_fit_is_named(load, caplog):
    state = their_model().state_dict()
    count = len(state)
    del state["bn1.bias"]
    state |= {"bn1.weight": torch.ones(7), "extra.scale": torch.ones(1)}
    load(state)
    assert f"{count - 2} loaded, 1 missing, 1 unexpected, 1 misshapen" in caplog.text
    for line in ("missing: bn1.bias", "unexpected: extra.scale", "misshapen: bn1.weight (7,)"):
        assert line in caplog.text


def test_another_architecture_is_refused_and_changes_nothing(load):
    network = our_network()
    before = logits(network)
    saved = {"state_dict": timm.create_model("resnet10t").state_dict(), "arch": "resnet10t"}
    with pytest.raises(UserError, match=r"(?s)does not fit.*says that it is resnet10t"):
        load(saved, network)
    assert torch.equal(logits(network), before)


def test_diverged_weights_are_refused(load):
    state = their_model().state_dict()
    state["bn1.weight"][0] = torch.nan
    with pytest.raises(UserError, match=r"not finite: backbone\.bn1\.weight"):
        load(state)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, torch.hub.set_dir])
def test_pickled_calls_are_refused_and_not_run(load, tmp_path, function):
    class Call:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="needs pickled code"):
        load({"state_dict": their_model().state_dict(), "extra": Call()})
    assert not (tmp_path / "ran").exists()
    assert torch.hub.get_dir() != str(tmp_path / "ran")


def test_a_whole_pickled_model_is_explained(load):
    with pytest.raises(UserError, match=r"(?s)whole timm.*ResNet.*state_dict\(\)"):
        load(their_model())


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("kept", [0, 5, 3000])
def test_a_cut_file_is_called_damaged(tmp_path, save, kept):
    path = tmp_path / "weights"
    save(their_model().state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match="is damaged"):
        load_weights(our_network(), path, CLASSES)


def test_a_file_without_weights_lists_its_entries(load):
    with pytest.raises(UserError, match="entries are: epoch, loss"):
        load({"epoch": 1, "loss": torch.tensor(0.5)})
