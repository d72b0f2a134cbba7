"""Hydra composes; what comes out is plain values, and its errors come out as ours."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from onward.config.request import CONF, NAMED_CLASS, Request, group_options
from onward.config.schema import Section
from onward.config.tree import Tree, is_under
from onward.engine.errors import UserError, suggest

Options = TypeVar("Options", bound=Section)
OVERLAYS = ("experiment", "debug")  # groups that may set any key
REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.-]+)\s*[},\[$]")


def compose(request: Request) -> Tree:
    """The verb's defaults with everything typed on top, and interpolations resolved."""
    groups, values = split_overrides(request)
    tree = _choose(request, groups)
    _note_references(tree, tree)  # also those that a typed value replaces
    _set_values(tree, values)
    _set_paths(tree, {key: _inert(path) for key, path in request.paths.items()})
    _note_references(tree, tree)
    return _resolved(tree)


def compose_options(schema: type[Options], request: Request) -> Options:
    """For a verb that does not train. A typed `_target_` only vouches for a stored one."""
    typed = [word for word in request.overrides if not NAMED_CLASS.search(word)]
    return parse_options(schema, compose(replace(request, overrides=tuple(typed))))


def split_options(schema: type[Options], request: Request) -> tuple[Options, Request]:
    """For a verb that also takes train's keys: its own options, and a request for the rest."""
    own = list(schema.model_fields)
    ours, rest = request.split(own)
    tree = compose(ours)
    options = parse_options(schema, Tree({key: tree.pop(key) for key in own}))
    tree.pop("interpolated")
    # What the verb's file sets beyond train.yaml counts as typed, before the command's own words.
    includes_train = "model._target_" in tree
    usual = compose(Request("train", config_dirs=rest.config_dirs)) if includes_train else Tree({})
    set_there = {k: v for k, v in tree.flat().items() if v not in (None, usual.get(k))}
    return options, replace(rest, verb="train").after(set_there)


def parse_options(schema: type[Options], tree: Tree) -> Options:
    read = tree.pop("interpolated") or []
    options = schema.parse(tree)
    if unknown := [key for key in options.unknown_keys() if not is_read(key, read)]:
        raise tree.not_a_setting(unknown[0])
    return options


def is_read(key: str, interpolated: list[str]) -> bool:
    return any(is_under(other, key) for other in interpolated)


def overlay(saved: Tree, request: Request) -> Tree:
    """A run's saved settings with everything typed on top. A typed group replaces its subtree."""
    settings = Tree(saved.values)
    groups, values = split_overrides(request)
    if groups:
        _overlay_groups(settings, request, groups)
    if typed := next((value for value in values if "${" in str(value.value())), None):
        raise UserError(
            f"{typed.input_line} holds an interpolation; a resume does not resolve those.",
            "Type the value itself.",
        )
    _set_values(settings, values)
    _set_paths(settings, request.paths)
    return settings


def parse_overrides(words: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(words))
    except OverrideParseException as error:
        key, _, value = error.override.partition("=")
        raise UserError(
            f"Cannot read the setting {error.override}.",
            f"If the value is text with special characters, quote it twice: \"{key}='{value}'\".",
        ) from None


def split_overrides(request: Request) -> tuple[list[Override], list[Override]]:
    """Those that choose from a config group, and those that set a value."""
    options = group_options(request.config_folders)
    groups, values = [], []
    for override in parse_overrides(request.overrides):
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line} has several values.",
                "Add -m to train once with each, or write a list as [a,b].",
            )
        key, value = override.key_or_group, override.value()
        if key not in options or isinstance(value, dict):
            values.append(override)
            continue
        for choice in value if isinstance(value, list) else [value]:
            if choice is not None and choice not in options[key]:
                raise UserError(f"{key}={choice} is not a config.", suggest(choice, options[key]))
        is_off = value is None or override.is_delete()
        word = f"~{key}" if is_off else f"{key}={override.get_value_element_as_str()}"
        groups += [] if is_off and key in OVERLAYS else parse_overrides([word])
    return groups, values


def _overlay_groups(settings: Tree, request: Request, groups: list[Override]) -> None:
    """An experiment or a debug preset sets the keys in which it differs from the defaults."""
    request = Request("train", config_dirs=request.config_dirs)
    plain = [group for group in groups if group.key_or_group not in OVERLAYS]
    chosen = _choose(request, groups)
    before = chosen if plain == groups else _choose(request, plain)
    for key in before.flat().keys() - chosen.flat().keys():
        settings.pop(key)
    _note_references(settings, chosen)
    changed = [key for key, value in chosen.flat().items() if before.get(key, ...) != value]
    for key in (*changed, *(group.key_or_group for group in plain)):
        value = chosen.get(key, {})
        if "${" in str(value):  # in a config that was just chosen, so it is not stored text
            value = _resolved(_with_saved(chosen, settings, key))[key]
        settings[key] = value


def _with_saved(chosen: Tree, saved: Tree, key: str) -> Tree:
    """`chosen`, in which interpolations under `key` see the run's values for all other keys."""
    merged = Tree(chosen.values)
    for other, value in saved.flat().items():
        if not is_under(other, key):
            merged[other] = _inert(value)
    return merged


def _set_values(settings: Tree, values: list[Override]) -> None:
    for override in values:
        key, value = override.key_or_group, override.value()
        # `trainer.*` is checked later, against the Trainer itself.
        if not (override.is_add() or override.is_force_add() or key.startswith("trainer.")):
            _require_key(key, settings)
        if override.is_delete():
            _require_key(key, settings)
            settings.pop(key)
        elif isinstance(value, dict) and isinstance(settings.get(key), dict):
            settings[key] |= value
        else:
            settings[key] = value


def _set_paths(settings: Tree, paths: dict[str, str | None]) -> None:
    for key, path in paths.items():
        if key != "model.weights":  # which every model takes
            _require_key(key, settings)
        settings[key] = path


def _require_key(key: str, settings: Tree) -> None:
    if key.removesuffix("._target_") not in settings:  # a null may be given a class
        raise settings.not_a_setting(key)


def _note_references(settings: Tree, unresolved: Tree) -> None:
    """List the keys that interpolations read, while that can still be seen."""
    keys = set(settings.get("interpolated", []))
    for key, value in unresolved.flat().items():
        for dots, name in REFERENCE.findall(str(value)):
            keys.add(".".join([*key.split(".")[: -len(dots)], name.rstrip(".")]))
    if keys:
        settings["interpolated"] = sorted(keys)


def _choose(request: Request, groups: list[Override]) -> Tree:
    folders = ",".join(_quoted(f"file://{folder}") for folder in request.config_folders[1:])
    words = [*(group.input_line or "" for group in groups), f"hydra.searchpath=[{folders}]"]
    with _hydra_errors_as_ours(), initialize_config_dir(str(CONF), version_base="1.3"):
        tree = OmegaConf.to_container(hydra_compose(request.verb, words))
    return Tree(cast(dict[str, Any], tree))


def _resolved(settings: Tree) -> Tree:
    with _hydra_errors_as_ours():
        config = OmegaConf.create(settings.values)
        tree = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return Tree(cast(dict[str, Any], tree))


@contextmanager
def _hydra_errors_as_ours() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error).split("\n\n")[0].strip()
        raise UserError(
            f"The settings do not compose: {cause}",
            "Correct that setting or config file; --cfg job prints the result.",
        ) from None


def _quoted(text: str) -> str:
    return "'" + text.replace("'", r"\'") + "'"


def _inert(value: Any) -> Any:
    """Escaped, so that resolving gives the same text back."""
    if isinstance(value, dict):
        return {key: _inert(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_inert(part) for part in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", value)
    return value
