import functools
import logging
import os

import pytest
import safetensors.torch
import torch
from lightning import Trainer
from omegaconf import OmegaConf
from torch import nn
from torch.testing import assert_close
from torchmetrics import Accuracy

from onward.config.build import model_node, starting_file
from onward.config.settings import ModelSettings
from onward.engine.checkpoint.starting_weights import StartingWeights
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.inference.exporting import export
from tests.inference.own_code import Kind, Net, Wrapping
from tests.inference.own_runs import CODE, CONF, best_net, train, write_project
from tests.runs import load


def started(module, path):
    StartingWeights(path).on_fit_start(None, module)
    return module


@pytest.fixture
def start(tmp_path, caplog):
    caplog.set_level(logging.INFO, "onward")

    def save_and_start(module, saved):
        torch.save(saved, tmp_path / "weights.pth")
        return started(module, tmp_path / "weights.pth")

    return save_and_start


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.mark.filterwarnings("ignore")
def test_a_stock_checkpoint_with_pickled_objects_loads(tmp_path):
    theirs = Wrapping(
        Net(nn.Tanh()),
        functools.partial(torch.optim.Adam, lr=0.1),
        config=OmegaConf.create({"sizes": [1, 2], "inner": {"a": "${sizes}"}}),
        others=(Kind.PLAIN, Accuracy("binary"), nn.ModuleDict(), nn.Tanh().forward, tmp_path),
    )
    trainer = Trainer(accelerator="cpu", barebones=True)
    trainer.strategy.connect(theirs)
    trainer.save_checkpoint(tmp_path / "stock.ckpt")
    assert_close(
        started(Wrapping(Net()), tmp_path / "stock.ckpt").state_dict(), theirs.state_dict()
    )


@pytest.mark.parametrize("ours", ["", "net."])
@pytest.mark.parametrize("theirs", ["", "module.", "net._orig_mod.", "model.inner."])
def test_keys_are_found_under_any_prefix(start, caplog, theirs, ours):
    source, net = Net(), Net()
    start(nn.ModuleDict({"net": net}) if ours else net, prefixed(theirs, source))
    assert_close(net.state_dict(), source.state_dict())
    assert "9 loaded, 0 missing, 0 unexpected, 0 misshapen" in caplog.text


def test_onwards_own_files_and_safetensors_load(run, tmp_path):
    expected = best_net(run).state_dict()
    safetensors.torch.save_file(expected, tmp_path / "weights.bin")
    for format in ("safetensors", "state_dict"):
        export(open_checkpoint(str(run)), format, tmp_path / format, ())
    files = ("weights.bin", "safetensors", "state_dict", "state_dict/model.pth")
    for path in (run, run / "checkpoints/best.ckpt", *(tmp_path / name for name in files)):
        assert_close(started(Net(), path).state_dict(), expected, rtol=0, atol=0)


def test_a_single_layer_a_lazy_one_and_a_tied_one(start, caplog):
    source = nn.Linear(3, 3, bias=False)
    assert start(nn.LazyLinear(3, bias=False), source.state_dict()).weight.equal(source.weight)
    tied = nn.Sequential(layer := nn.Linear(3, 3, bias=False), layer)
    assert start(tied, prefixed("0.", source))[1].weight.equal(source.weight)
    assert caplog.text.count("1 loaded, 0 missing") == 2


def test_what_does_not_fit_is_named(start, caplog):
    state = Net().state_dict() | {"head.weight": torch.ones(3, 6), "extra.scale": torch.ones(1)}
    del state["head.bias"]
    assert start(Net(), state).body[0].weight.equal(state["body.0.weight"])
    for line in ("missing: head.bias", "unexpected: extra.scale", "head.weight (3, 6), not (2, 6)"):
        assert line in caplog.text


class Call:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (prefixed("other.", nn.Linear(6, 2)), "does not fit Net"),
        (prefixed("head.", nn.Linear(9, 2)), "does not fit Net"),  # but for the bias
        ({"head.weight": torch.full((2, 6), torch.nan)}, "not finite: head.weight"),
        ({"head.weight": torch.ones(2, 6), "extra": Call()}, "needs pickled code"),
    ],
)
def test_a_file_that_is_of_no_use_is_refused(start, tmp_path, monkeypatch, saved, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=said):
        start(Net(), saved)
    assert not (tmp_path / "ran").exists()


def test_a_model_with_such_an_argument_gets_it_itself():
    for target, is_own in (("torchvision.models.resnet18", True), (f"{CODE}.Net", False)):
        model = ModelSettings.model_validate({"_target_": target, "weights": "file"})
        assert ("weights" in model_node(model), bool(starting_file(model))) == (is_own, not is_own)


def test_only_a_new_run_reads_the_file(onward, run, tmp_path):
    write_project(tmp_path)
    torch.save(best_net(run).state_dict(), file := tmp_path / "weights.pth")
    assert "9 loaded" in train(onward, "model.weights=weights.pth", "model.lr=0.0", "run_dir=new")
    assert best_net(tmp_path / "new").head.weight.equal(best_net(run).head.weight)
    file.unlink()
    assert "loaded" not in onward("train", CONF, "ckpt_path=new", "trainer.max_epochs=3").output
    assert "val/loss" in onward("eval", CONF, "ckpt_path=new").output


@pytest.mark.slow
def test_layers_made_late_are_filled_on_every_rank(onward, late_run, tmp_path):
    """Under FSDP each rank saves a part of every layer."""
    write_project(tmp_path, "Late")
    words = ("trainer.devices=2", "trainer.strategy=fsdp", "model.lr=0.0", "run_dir=new")
    said = train(onward, f"model.weights={late_run}", *words)
    assert "10 loaded, 0 missing, 0 unexpected" in said
    old, new = (load(folder, "best")["state_dict"] for folder in (late_run, tmp_path / "new"))
    assert new["head.weight"].equal(old["head.weight"])
