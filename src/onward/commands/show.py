"""`--cfg job`: print the settings that a command would start from."""

from onward.config.compose import compose, overlay
from onward.config.request import Request
from onward.config.stored import upgrade
from onward.config.tree import Tree
from onward.engine.console import show
from onward.engine.run import dump_settings


def run(request: Request) -> None:
    show(dump_settings(_settings(request).values).rstrip())


def _settings(request: Request) -> Tree:
    if request.verb != "train" or not (ckpt_path := request.paths.get("ckpt_path")):
        return compose(request)
    from onward.engine.checkpoint.store import Store, named_run, open_checkpoint
    from onward.launch.source import saved_settings

    named = named_run(ckpt_path, request.paths.get("run_dir"))
    if ckpt_path == "last" and not (named and named.exists()):
        return compose(request)
    saved = saved_settings(named, Store(named.checkpoints).newest()) if named else None
    return overlay(upgrade(saved or open_checkpoint(ckpt_path).settings), request)
