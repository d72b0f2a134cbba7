"""Dict arguments, the older package name, and modules that own their loaders."""

import json

import pytest
import yaml
from hydra.utils import instantiate
from omegaconf import OmegaConf

from onward.config.build import build
from onward.engine.errors import UserError
from tests.config.typed import KILLED, own
from tests.runs import assert_same_runs, load, summary

CFG = {"optim": {"lr": 0.1}, "layers": [{"width": 3}]}


@pytest.mark.parametrize("option", [{}, {"_recursive_": False}, {"_convert_": "all"}])
def test_a_dict_argument_has_attributes_and_is_a_dict(option):
    cfg = build({"_target_": "builtins.dict", "cfg": CFG} | option, "model")["cfg"]
    assert (cfg.optim.lr, cfg.layers[0].width, getattr(cfg, "absent", None)) == (0.1, 3, None)
    assert isinstance(cfg, dict) and cfg == CFG == yaml.safe_load(yaml.safe_dump(cfg))


@pytest.mark.filterwarnings("ignore:.*subclasses `Dict`")
def test_omegaconf_and_hydra_take_a_dict_argument():
    node = CFG | {"act": {"_target_": "fractions.Fraction", "numerator": 3}}
    cfg = build({"_target_": "builtins.dict", "_recursive_": False, "cfg": node}, "model")["cfg"]
    merged = OmegaConf.merge(OmegaConf.create(cfg), {"more": 1})
    assert OmegaConf.to_container(merged) == node | {"more": 1}
    assert instantiate(cfg.act) == 3


def test_code_for_pytorch_lightning_trains_with_a_dict_argument(onward, project):
    code = (project / "own.py").read_text().replace("from lightning ", "from pytorch_lightning ")
    (project / "own.py").write_text(f"import pytorch_lightning.callbacks.early_stopping\n{code}")
    onward(*own("Configured"), "+model.cfg={optim:{lr:0.1},layers:[{width:3}]}", "run_dir=run")
    assert load(project / "run")["hyper_parameters"] == {"cfg": CFG}


def test_outside_a_command_the_older_package_gets_its_fix(project):
    (project / "old.py").write_text("class A:\n    __module__ = 'pytorch_lightning.core.module'")
    with pytest.raises(UserError, match=r"replace `pytorch_lightning` by `lightning\.pytorch`"):
        build({"_target_": "old.A"}, "model")


def test_a_module_that_owns_its_loaders_resumes_and_is_scored(onward, project):
    command, vouched = own("OwnLoaders", None), "+model._target_=own.OwnLoaders"
    onward(*command, "run_dir=whole")
    onward(*command, **KILLED)
    onward(*command, "ckpt_path=last")
    (run,) = project.glob("runs/*_OwnLoaders")
    assert_same_runs(project / "whole", run)
    onward("eval", vouched, "output=scores.json")
    assert json.loads((project / "scores.json").read_text())["metrics"] == summary(run)["metrics"]


@pytest.mark.slow
def test_its_loaders_serve_two_processes_and_a_debug_preset(onward, project):
    onward(*own("OwnLoaders", None), "trainer.devices=2", "debug=plain", "run_dir=run")
    assert summary(project / "run")["environment"]["processes"] == 2


def test_no_data_and_no_loaders_is_one_message(onward, project):
    assert "Net has no train_dataloader" in onward(*own(data=None), status=2).output
