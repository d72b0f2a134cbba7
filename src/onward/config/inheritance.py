"""Which settings a new run may take from the run of its `model.weights` or its `teacher`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import yaml

from onward.config.compose import compose, split_overrides, typed_keys
from onward.config.groups import CHOICES, choose, own_primary
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.tree import Tree, is_under
from onward.engine.console import silenced
from onward.engine.errors import UserError
from onward.engine.text import leaves


@dataclass(frozen=True)
class Inherited:
    """A mark: a new run from `model.weights` takes this setting from the run of those weights."""

    unless: tuple[str, ...] = ()
    """Not if one of these, which do the same job in another way, is given a new value."""


def marks(schema: type[Section]) -> dict[str, Inherited]:
    fields = ((key, mark) for key, field, _ in schema.walk() for mark in field.metadata)
    return {key: mark for key, mark in fields if isinstance(mark, Inherited)}


def defaults() -> Tree:
    with silenced():
        return compose(Request("train"))


def unset_keys(tree: Tree, schema: type[Section], *requests: Request) -> list[str]:
    """The Inherited keys that neither a command nor a config of the user's sets."""
    has_earlier_run = tree.get("teacher") or isinstance(tree.get("model.weights"), str)
    if not (has_earlier_run and (keys := marks(schema))):
        return []
    usual, given = defaults(), [key for request in requests for key in _given(request)]
    return [
        key
        for key in keys
        if tree.get(key) == usual.get(key) and not any(is_under(other, key) for other in given)
    ]


def keep_inherited(tree: Tree, saved: Tree, schema: type[Section], request: Request) -> None:
    """On a resume. A group that is typed again has the defaults, in place of what was inherited."""
    for key in unset_keys(tree, schema, request) if "data" in typed_keys(request) else ():
        if key not in saved["resolved"]:
            tree[key] = saved.get(key)


def _given(request: Request) -> Iterator[str]:
    """Also those that are given their default. A whole copy of the task's file gives none."""
    groups, values = split_overrides(request)
    yield from leaves({value.key_or_group: value.value() for value in values}) | request.paths
    with suppress(UserError), silenced():
        words = [(group.input_line or "").lstrip("+") for group in groups]
        choices = choose(request, words, [group.key_or_group for group in groups])[CHOICES]
        names = [own_primary(request)]
        for group, chosen in choices.items():
            options = chosen if isinstance(chosen, list) else [chosen]
            names += [f"{group.partition('@')[0]}/{option}" for option in options]
        for name in filter(None, names):
            files = (folder / f"{name}.yaml" for folder in request.config_folders)
            if file := next((file for file in files if file.is_file()), None):
                keys = leaves(yaml.safe_load(file.read_bytes()) or {})
                if not any(str(key).endswith("_task_") for key in keys):
                    yield from (*keys, *(f"{name.partition('/')[0]}.{key}" for key in keys))
