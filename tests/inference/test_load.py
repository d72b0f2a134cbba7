import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import onward
from onward.engine.checkpoint.snapshot import Snapshots
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.inference.exporting import export
from onward.inference.rebuilding import trained_module
from tests.inference.own_code import Net
from tests.inference.own_runs import CODE, best_net, rows, with_class


def assert_is_trained(module, run):
    assert type(module) is Net and not any(part.training for part in module.modules())
    assert module(rows(5)).equal(best_net(run)(rows(5)))


def test_a_run_a_checkpoint_and_an_export_give_the_module(run, tmp_path, monkeypatch):
    export(open_checkpoint(str(run)), "safetensors", tmp_path, ())
    monkeypatch.chdir(run.parent)  # whose conf/ names the classes
    for path in (run, run / "checkpoints/best.ckpt", tmp_path):
        assert_is_trained(onward.load(path, "cpu"), run)


def test_classes_are_built_only_if_trusted(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError) as refusal:
        onward.load(run, "cpu", trust=[f"{CODE}.Net"])
    assert f"trust={[f'{CODE}.Net', 'torch.nn.Tanh', f'{CODE}.Data']}" in refusal.value.fix
    assert_is_trained(onward.load(run, "cpu", trust=[f"{CODE}.Net", "torch.nn.Tanh"]), run)
    assert_is_trained(onward.load(run, "cpu", config_dir=run.parent / "conf"), run)


@pytest.mark.parametrize(("copy", "cwd"), [("conf/run", "."), ("run", "run")])
def test_a_run_cannot_vouch_for_itself(run, tmp_path, monkeypatch, copy, cwd):
    shutil.copytree(run, tmp_path / copy)
    shutil.copytree(run.parent / "conf", tmp_path / copy / "conf")
    monkeypatch.chdir(tmp_path / cwd)
    with pytest.raises(UserError, match="no local config names"):
        onward.load(tmp_path / copy)


def test_a_module_loads_where_its_data_is_not(run, caplog):
    trusted = [f"{CODE}.ReadsFiles", f"{CODE}.Data", "torch.nn.Tanh"]
    module = trained_module(with_class(run, "ReadsFiles"), trusted)
    assert module(rows(5)).equal(best_net(run)(rows(5)))
    assert "`setup` is left out" in caplog.text and "FileNotFoundError" in caplog.text


def test_stock_loading_never_takes_a_default_for_an_object(run):
    path = run / "checkpoints/best.ckpt"
    with pytest.raises(TypeError, match=r"act was a Tanh.*onward\.load"):
        Net.load_from_checkpoint(path, "cpu")
    assert_is_trained(Net.load_from_checkpoint(path, "cpu", act=nn.Tanh()).eval(), run)


def test_plain_hyper_parameters_are_stored_as_they_are():
    contents = {"hyper_parameters": {"act": None, "sizes": [1, 2], "weight": torch.ones(1)}}
    assert repr(Snapshots().take(contents)) == repr(contents)


# The libraries' own imports are not ours to answer for, so they come before the first look.
SCRIPT = """
import gc, logging, os, random, signal, sys, warnings
import lightning, numpy, torch, torch._dynamo
torch.compile(torch.nn.Tanh(), backend="eager")

def state():
    loggers = map(logging.getLogger, ("", "onward", "lightning", "lightning.pytorch"))
    return {
        "collector": gc.get_threshold(),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": [(one.level, list(one.handlers), one.propagate) for one in loggers],
        "silence": logging.root.manager.disable,
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "path": list(sys.path),
        "threads": torch.get_num_threads(),
        "generators": (random.getstate(), torch.get_rng_state().tolist()),
        "numpy": numpy.random.get_state()[1].tolist(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "filling": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmark": torch.backends.cudnn.benchmark,
    }

torch.set_num_threads(2)
torch.backends.cudnn.benchmark = True
before = state()
import onward
for run in sys.argv[1:]:
    onward.load(run, "cpu", config_dir=f"{run}/../conf")
print([name for name, value in state().items() if value != before[name]])
"""


@pytest.mark.slow
def test_loading_changes_nothing_in_the_host(run, late_run, pytestconfig):
    command = [sys.executable, "-c", SCRIPT, run, late_run]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True) == "[]\n"
