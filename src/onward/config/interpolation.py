"""Resolving `${...}`, in what was typed and in config files. Stored text is never resolved."""

import os
import re
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from onward.config.groups import hydra_errors_as_ours
from onward.config.hydra_keys import say_once
from onward.config.run_paths import CWD, FIND_THE_RUN, RUN_DIR
from onward.config.tree import Tree, map_text
from onward.engine.errors import UserError

REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.-]+)\s*[},\[$]")
HYDRA_RESOLVER = re.compile(r"(?<!\\)\$\{\s*hydra:\s*")
PROJECT_ROOT = re.compile(r"(?<!\\)\$\{oc\.env:PROJECT_ROOT\}")


def resolved(settings: Tree) -> Tree:
    """With stand-ins for the run folder and the working folder; see run_paths.py."""
    tree = Tree(map_text(settings.values, _with_plain_keys))
    tree["hydra.runtime.output_dir"] = tree["hydra.run.dir"] = "${run_dir}"
    tree["hydra.runtime.cwd"] = CWD
    keys = [key for key in FIND_THE_RUN if tree.get(key) is not None]
    if "run_dir" not in keys:
        tree["run_dir"] = RUN_DIR
    with hydra_errors_as_ours():
        config = OmegaConf.create(tree.values)
        places = {key: OmegaConf.select(config, key, throw_on_missing=True) for key in keys}
        config.run_dir = RUN_DIR
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    tree = Tree(cast(dict[str, Any], values))
    tree["run_dir"] = None
    for key, place in places.items():
        if RUN_DIR in str(place):
            raise UserError(
                f"{key} reads the run folder, which has no name yet.", "Add run_dir=FOLDER."
            )
        tree[key] = map_text(place, lambda text: text.replace(CWD, str(Path.cwd())))
    for key in {"hydra", "run_dir"} - settings.values.keys() | {"hydra"}:
        tree.pop(key)
    return tree


def inert(value: Any) -> Any:
    """Escaped, so that resolving gives the same text back."""
    return map_text(value, lambda text: re.sub(r"(\\*)\$\{", lambda m: m[1] * 2 + r"\${", text))


def note_references(settings: Tree, unresolved: Tree) -> None:
    """List the keys that interpolations read, while that can still be seen."""
    keys = set(settings.get("interpolated", []))
    for key, value in unresolved.flat().items():
        for dots, name in REFERENCE.findall(str(value)):
            keys.add(".".join([*key.split(".")[: -len(dots)], name.rstrip(".")]))
    if keys:
        settings["interpolated"] = sorted(keys)


def _with_plain_keys(text: str) -> str:
    """Hydra's resolver only works inside @hydra.main, so its values are given as ordinary keys."""
    if PROJECT_ROOT.search(text) and "PROJECT_ROOT" not in os.environ:
        say_once("PROJECT_ROOT is not set, so the configs read the working folder for it.")
        text = PROJECT_ROOT.sub(CWD, text)
    return HYDRA_RESOLVER.sub("${hydra.", text)
