"""Runs and exports outlive the version of transformers that made them, and the hub."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file

import onward as library
from onward.engine.checkpoint.archive import write_archive
from onward.engine.checkpoint.renaming import Renaming
from onward.engine.errors import UserError
from onward.tasks.images.model.network import Network
from tests.processes import PROJECT, importing
from tests.runs import load
from tests.tasks.images.model.hugging_face import DINOV2, new_task, save_model
from tests.tasks.images.model.networks import make_network, random_images

RECIPE = (
    *("data.batch_size=16", "data.num_workers=0", "data.image_size=32", "trainer.max_epochs=2"),
    *("callbacks=ema", "optimizer.lr=0.01", "threads=1", "logger=csv"),
    *("checkpoint.every_n_steps=1", "checkpoint.keep_last=-1"),
)
MIDWAY = "checkpoints/step-00000002.ckpt"
SPELLINGS = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}


def respelled(name):
    """As 5.0 has it if a recent version is installed, and the reverse."""
    for old, new in SPELLINGS.items():
        if old in name or new in name:
            return name.replace(old, new) if old in name else name.replace(new, old)
    return name


def as_another_version(file, target, rename=respelled):
    """A copy with other names, and with the parameters in the opposite order."""
    saved = torch.load(file, weights_only=True)
    for key in ("state_dict", "current_model_state"):
        saved[key] = {rename(name): value for name, value in reversed(saved[key].items())}
    (about,), (optimizer,) = saved["onward"]["optimizers"], saved["optimizer_states"]
    about["parameters"] = [rename(name) for name in reversed(about["parameters"])]
    last = len(about["parameters"]) - 1
    optimizer["state"] = {last - number: state for number, state in optimizer["state"].items()}
    saved["onward"]["versions"]["transformers"] = "5.0.0-or-so"
    write_archive(saved, target)
    return target


@pytest.fixture(scope="module")
def run(module_onward, images):
    """Its backbone's folder is gone, as the hub might be."""
    save_model(backbone := module_onward.cwd / "backbone")
    words = (f"data.root={images}", f"model.name={backbone}", "finetune=full", *RECIPE)
    module_onward("train", "run_dir=run", *words)
    shutil.rmtree(backbone)
    return module_onward.cwd / "run"


@pytest.fixture(scope="module")
def foreign(run):
    return as_another_version(run / "checkpoints/last.ckpt", run.parent / "foreign.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("rename", [respelled, str], ids=["names", "order"])
def test_a_resume_keeps_the_weights_their_average_and_the_moments(onward, run, tmp_path, rename):
    file = as_another_version(run / MIDWAY, tmp_path / "midway.ckpt", rename)
    output = onward("train", f"ckpt_path={file}", "run_dir=resumed").output
    ends = load(run), load(tmp_path / "resumed")
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(*(end[key] for end in ends), rtol=0, atol=0)
    moments = [end["optimizer_states"][0]["state"] for end in ends]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert "the names or the order of the model's weights" in output


@pytest.mark.slow
def test_a_name_that_finds_no_partner_stops_a_resume(onward, run, tmp_path):
    def unheard_of(name):
        return name.replace("fc1", "widen")

    file = as_another_version(run / MIDWAY, tmp_path / "midway.ckpt", unheard_of)
    output = onward("train", f"ckpt_path={file}", "run_dir=resumed", status=2).output
    assert "a library's version" in output and "fc1.weight is absent" in output


def test_it_predicts_the_same(run, foreign, images):
    files = sorted(images.glob("val/*/000.png"))
    models = (library.load(str(path), "cpu") for path in (run / "checkpoints/last.ckpt", foreign))
    ours, theirs = (model.predict(files, top_k=3) for model in models)
    assert ours == theirs


def test_a_new_run_starts_from_it_without_the_hub(run, foreign, images):
    network = new_task(images, f"model.weights={foreign}").builder.network
    saved = load(run)["state_dict"]
    expected = {name.removeprefix("network."): value for name, value in saved.items()}
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_blocks_are_found_under_the_name_that_the_run_knew(foreign, images):
    words = (f"model.weights={foreign}", "finetune=partial")
    task = new_task(images, *words, "finetune.blocks=[layers.0]")
    assert list(task.builder.schedule.starts) == ["encoder.layer.0"]
    with pytest.raises(UserError, match="there is no block layers"):
        new_task(images, *words, "finetune.blocks=[layers]")


def test_adapters_follow_their_layer_and_a_stranger_keeps_its_name():
    network = make_network("hf/dinov2")
    network.add_lora(rank=2, alpha=4)
    wanted = network.state_dict() | {"backbone.stranger.weight": torch.ones(1)}
    stored = {respelled(name): value for name, value in wanted.items()}
    assert any("lora_A" in name for name in stored.keys() - wanted.keys())
    found = Renaming.between(stored, network).weights(stored)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_words_of_a_later_version_are_translated_by_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr("onward.engine.checkpoint.renaming.SYNONYMS", {})
    model, stored = save_model(tmp_path), load_file(tmp_path / "model.safetensors")
    found = Renaming.between(stored, model).weights(stored)
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)


def test_a_layer_that_was_cut_in_two_computes_the_same(tmp_path):
    """`save_pretrained` writes it whole, under every version."""
    config = DINOV2 | {"use_swiglu_ffn": True}
    expected = save_model(tmp_path, config)(random_images()).pooler_output
    network = Network(
        {"library": "transformers", "name": "", "config": config, "image_size": 32}, 3
    )
    stored = load_file(tmp_path / "model.safetensors")
    network.backbone.load_state_dict(Renaming.between(stored, network.backbone).weights(stored))
    torch.testing.assert_close(network.eval().features(random_images()), expected)


# The oldest that pyproject.toml allows, with the companions that it needs.
OLDEST = ("transformers==5.0.0", "huggingface_hub<2", "tokenizers==0.22.*", "kernels<0.11")
COMMANDS = """
import json, pathlib, sys, transformers
from onward import child
from tests.processes import Onward

assert transformers.__version__.startswith("5.0."), transformers.__version__
child.PRELOADED += ["onward.tasks.images.task", "transformers.models.dinov2.modeling_dinov2"]
with Onward(pathlib.Path.cwd(), pathlib.Path.cwd()) as onward:
    for words in json.loads(sys.argv[1]):
        onward(*words)
"""


def numbers(tensors):
    """In an order that owes nothing to their names, or to how layers are cut."""
    return torch.cat([tensor.flatten() for tensor in tensors]).sort().values


def assert_continued(folder, side):
    ends = load(folder / side), load(folder / f"{side}-resumed")
    assert ends[0]["state_dict"].keys() != ends[1]["state_dict"].keys()
    for key in ("state_dict", "current_model_state"):
        weights = [numbers(end[key].values()) for end in ends]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    states = [end["optimizer_states"][0]["state"].values() for end in ends]
    moments = [numbers(state["exp_avg_sq"] for state in each) for each in states]
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-12)
    loss = ends[0]["onward"]["metrics"]["val/loss"]
    assert ends[1]["onward"]["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(version("transformers").startswith("5.0."), reason="the oldest is installed")
def test_the_oldest_version_and_the_installed_one_continue_each_other(onward, tmp_path, images):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "oldest", *OLDEST], check=True)
    env = importing(PROJECT)
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path / 'oldest'}"
    save_model(tmp_path / "backbone", DINOV2 | {"use_swiglu_ffn": True})
    words = (f"data.root={images}", "model.name=backbone", "finetune=full", *RECIPE)

    def resume(side):
        return "train", f"ckpt_path={side}/{MIDWAY}", f"run_dir={side}-resumed"

    onward("train", "run_dir=new", *words)
    commands = json.dumps([resume("new"), ("train", "run_dir=old", *words)])
    oldest = [sys.executable, "-c", COMMANDS, commands]
    subprocess.run(oldest, cwd=tmp_path, env=env, check=True)
    onward(*resume("old"))
    assert_continued(tmp_path, "new")
    assert_continued(tmp_path, "old")
