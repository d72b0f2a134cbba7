"""Imported by the server that forks the tests' commands. They need not repeat what it does."""

import gc
from importlib import import_module

from onward.config.compose import compose
from onward.config.request import Request
from onward.engine import secrets
from onward.engine.report import page
from onward.tasks.images.config import ImageConfig, Settings

for _name in (
    "train",
    "eval",
    "export",
    "predict",
    "drill",
    "sweep",
    "doctor",
    "inspect",
    "compare",
):
    import_module(f"onward.commands.{_name}")
for _name in ("onward.tasks.images.task", "onward.tasks.tabular.model", "timm"):
    import_module(_name)
import_module("torch.utils.tensorboard")
import_module("PIL.Image").init()

_tree = compose(Request("train", ("logger=csv", "seed=1", "+a={b:[1,2.0,c.d]}", "+e='${seed}'")))
Settings.parse(_tree), ImageConfig.parse(_tree)
for _name in (_templates := page.templates(str)).list_templates(["html"]):
    _templates.get_template(_name)
secrets._credentials_in_environment.cache_clear()  # each command has an environment of its own
gc.freeze()
