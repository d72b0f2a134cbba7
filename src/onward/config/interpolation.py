"""Resolving `${...}`, in what was typed and in config files. Stored text is never resolved."""

import os
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers.oc import env

from onward.config.groups import hydra_errors_as_ours, say_once
from onward.config.run_paths import CWD, FIND_THE_RUN, RUN_DIR
from onward.config.secrets import note_secrets
from onward.config.tree import Tree, map_text
from onward.engine.errors import UserError
from onward.engine.secrets import masked

REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.-]+)\s*[},\[$]")
HYDRA_RESOLVER = re.compile(r"(?<!\\)\$\{\s*hydra:\s*")
PROJECT_ROOT = re.compile(r"(?<!\\)\$\{oc\.env:PROJECT_ROOT\}")
ENV_RESOLVER = re.compile(r"(?<!\\)\$\{\s*oc\.env:")
_variables_read: dict[str, str] = {}


def resolved(settings: Tree) -> Tree:
    """With stand-ins for the run folder and the working folder; see run_paths.py."""
    keys = [key for key in FIND_THE_RUN if settings.get(key) is not None]
    with hydra_errors_as_ours():
        config = _config_of(settings)
        places = {key: _select(config, key) for key in keys}
        config.run_dir = RUN_DIR
        tree = Tree({name: _plain(config, name, name, {}) for name in map(str, config)})
    masked(tree.values)  # which notes the secrets, before any message can show one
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


def resolved_key(settings: Tree, key: str) -> Any:
    """One setting, for which the others need not resolve."""
    with hydra_errors_as_ours():
        return _select(_config_of(settings), key)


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


def _config_of(settings: Tree) -> DictConfig:
    masked(settings.values)  # so that an interpolation's copy of a secret is known for one
    tree = Tree(map_text(settings.values, _with_plain_keys))
    tree["hydra.runtime.output_dir"] = tree["hydra.run.dir"] = "${run_dir}"
    tree["hydra.runtime.cwd"] = CWD
    if tree.get("run_dir") is None:
        tree["run_dir"] = RUN_DIR
    OmegaConf.register_new_resolver("onward.env", _read_variable, replace=True)
    return OmegaConf.create(tree.values)


def _read_variable(name: str, *default: Any) -> str | None:
    value = env(name, *default)
    if name in os.environ:
        _variables_read[name] = os.environ[name]
    return value


def _select(config: DictConfig, key: str) -> Any:
    parent, _, name = key.rpartition(".")
    return _plain(OmegaConf.select(config, parent), name, key, {})


def _plain(parent: Any, name: Any, key: str, variables: dict[str, str]) -> Any:
    """`parent[name]` as plain values, noting the secrets that interpolations put into them."""
    _variables_read.clear()
    node = parent[name]
    variables = variables | _variables_read
    if isinstance(node, DictConfig | dict):
        return {part: _plain(node, part, f"{key}.{part!s}", variables) for part in node}
    if isinstance(node, ListConfig | list):
        return [_plain(node, index, key, variables) for index in range(len(node))]
    is_made = variables or (
        OmegaConf.is_config(parent) and OmegaConf.is_interpolation(parent, name)
    )
    if is_made and isinstance(node, str):
        note_secrets(key, node, variables)
    return node


def _with_plain_keys(text: str) -> str:
    """Hydra's resolver only works inside @hydra.main, so its values are given as ordinary keys."""
    if PROJECT_ROOT.search(text) and "PROJECT_ROOT" not in os.environ:
        say_once("PROJECT_ROOT is not set, so the configs read the working folder for it.")
        text = PROJECT_ROOT.sub(CWD, text)
    return ENV_RESOLVER.sub("${onward.env:", HYDRA_RESOLVER.sub("${hydra.", text))
