"""Building objects from `_target_` nodes.

Hydra's `instantiate` would resolve any `${...}` that it finds, and a stored setting is only data.
"""

import inspect
import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from onward.engine.errors import UserError, suggest
from onward.engine.files import digest
from onward.engine.lightning_alias import refuse_other_package
from onward.engine.secrets import is_masked_credential


class AttributeDict(dict[Any, Any]):
    """A dict argument. Code that was written for Hydra reads `cfg.lr` from it."""

    __attrs_attrs__ = ()  # OmegaConf.create takes a subclass of dict only if it is an attrs class

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} is not among these settings: {', '.join(map(str, self))}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # or a logger's hparams.yaml would name the class
    _dumper.add_representer(AttributeDict, _dumper.represent_dict)


def build(
    node: Mapping[str, Any], key: str, offer: Mapping[str, Any] | None = None, **extra: Any
) -> Any:
    """Call `node["_target_"]` with the node's other entries and `extra`.

    What is in `offer` is passed only to a target that asks for it by name.
    """
    if "_target_" not in node:
        raise UserError(f"{key} has no _target_.", f"Add {key}._target_=module.Class.")
    target = locate(node["_target_"], f"{key}._target_")
    parameters = parameters_of(target)
    arguments = {name: value for name, value in (offer or {}).items() if name in parameters}
    arguments |= {
        name: _built(value, f"{key}.{name}", node.get("_recursive_", True))
        for name, value in node.items()
        if not (name.startswith("_") and name.endswith("_"))
    }
    call = partial(target, *_built(node.get("_args_", []), key), **arguments | extra)
    _check_arguments(call, key, complete=not node.get("_partial_"))
    if node.get("_partial_"):
        return call
    try:
        return call()
    except (ValueError, TypeError) as error:
        place = traceback.extract_tb(error.__traceback__)[1:2]
        where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in place)
        raise UserError(
            f"{key} cannot be built{where}: {error}", f"Correct that setting of {node['_target_']}."
        ) from error


def locate(target: str, key: str) -> Any:
    from hydra.utils import get_object  # deferred: `onward --help` does without Hydra

    logging.getLogger("hydra.utils").disabled = True  # it would print the error a second time
    try:
        found = get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}={target} cannot be imported: {error.__cause__ or error}",
            "Check its spelling, and that its module is installed or lies in the current folder.",
        ) from error
    refuse_other_package(found)
    return found


def source_digest(target: str) -> str:
    """Of the file that defines `target`, which is not imported. Empty if there is no such file."""
    with suppress(ImportError, ValueError, OSError):
        if (spec := find_spec(target.rpartition(".")[0])) and spec.origin:
            return digest(Path(spec.origin))
    return ""


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {}


def keywords_of(kind: type) -> set[str]:
    """A class's arguments, with those that its `**kwargs` passes on to its parents."""
    names: set[str] = set()
    for parent in kind.__mro__:
        parameters = parameters_of(parent).values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
    return names


def _built(value: Any, key: str, recursive: bool = True) -> Any:
    if isinstance(value, list):
        return [_built(item, key, recursive) for item in value]
    if not isinstance(value, dict):
        return None if is_masked_credential(value) else value
    if recursive and "_target_" in value:
        return build(value, key)
    return AttributeDict({k: _built(item, f"{key}.{k}", recursive) for k, item in value.items()})


def _check_arguments(call: partial, key: str, complete: bool) -> None:
    if not (parameters := parameters_of(call.func)):
        return
    signature = inspect.signature(call.func)
    try:
        (signature.bind if complete else signature.bind_partial)(*call.args, **call.keywords)
    except TypeError as error:
        stray = next((name for name in call.keywords if name not in parameters), None)
        fix = suggest(stray, parameters) if stray else f"Add it under {key}."
        raise UserError(f"{key} does not fit {call.func.__name__}: {error}.", fix) from None


def model_node(model: Any) -> dict[str, Any]:
    """What the model is built from. `weights` is left out, unless it has such an argument."""
    node = model.to_dict()
    if starting_file(model) or (model.weights is None and not _takes_weights(model)):
        node.pop("weights", None)
    return node


def starting_file(model: Any) -> str | None:
    """The file that Onward loads into a new run's model."""
    return model.weights if isinstance(model.weights, str) and not _takes_weights(model) else None


def _takes_weights(model: Any) -> bool:
    target = locate(model.target, "model._target_")
    return "weights" in (keywords_of if isinstance(target, type) else parameters_of)(target)
