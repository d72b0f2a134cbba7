"""`--cfg job`: print the settings that a command would start from."""

from pathlib import Path

from onward.config.compose import compose, overlay
from onward.config.request import Request
from onward.config.run_paths import with_folders
from onward.config.run_plan import compose_if_possible, with_configured_places
from onward.config.stored import with_defaults
from onward.config.tree import Tree
from onward.engine.console import show, silenced
from onward.engine.run import RUNS, dump_settings
from onward.engine.secrets import masked


def run(request: Request) -> None:
    with silenced():  # what is printed is YAML and nothing else
        settings = _settings(request)
    folder = settings.get("run_dir") or RUNS / "<time>_<name>"
    settings = with_folders(settings, Path(str(folder)))
    settings.pop("run_paths")
    show(dump_settings(masked(settings.values)).rstrip())


def _settings(request: Request) -> Tree:
    if request.verb != "train" or not (ckpt_path := request.paths.get("ckpt_path")):
        return compose(request)
    from onward.config.resume_point import saved_settings
    from onward.engine.checkpoint.store import Store, named_run, open_checkpoint

    if composed := compose_if_possible(request):
        request = with_configured_places(request, composed)
    named = named_run(ckpt_path, request.paths.get("run_dir"))
    if ckpt_path == "last" and not (named and named.exists()):
        return compose(request)
    saved = saved_settings(named, Store(named.checkpoints).newest()) if named else None
    return overlay(with_defaults(saved or open_checkpoint(ckpt_path).settings), request)
