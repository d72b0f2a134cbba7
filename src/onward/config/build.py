"""Building objects from `_target_` nodes.

Hydra's `instantiate` would resolve any `${...}` that it finds, and a stored setting is only data.
"""

import inspect
import traceback
from collections.abc import Mapping
from functools import partial
from typing import Any

from onward.engine.errors import UserError, suggest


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
        name: _built(value, f"{key}.{name}") if node.get("_recursive_", True) else value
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

    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}={target} cannot be imported: {error.__cause__ or error}",
            "Check its spelling, and that its module is installed or lies in the current folder.",
        ) from error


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


def _built(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_built(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return build(value, key)
    return {name: _built(item, f"{key}.{name}") for name, item in value.items()}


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
