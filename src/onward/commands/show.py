"""`--cfg job`: print the settings that a command would start from."""

import yaml

from onward.config.compose import compose, overlay
from onward.config.request import Request
from onward.config.stored import upgrade
from onward.config.tree import Tree


def run(request: Request) -> None:
    print(yaml.safe_dump(_settings(request).values, sort_keys=False, allow_unicode=True), end="")


def _settings(request: Request) -> Tree:
    if request.verb != "train" or not (ckpt_path := request.paths.get("ckpt_path")):
        return compose(request)
    from onward.engine.checkpoint.store import named_run, open_checkpoint

    named = named_run(ckpt_path, request.paths.get("run_dir"))
    if ckpt_path == "last" and not (named and named.exists()):
        return compose(request)
    saved = named.read_settings() if named else None
    return overlay(upgrade(saved or open_checkpoint(ckpt_path).settings), request)
