"""Hydra composes; what comes out is plain values, and its errors come out as ours."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from onward.commands.config.folders import CONF, group_options
from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.engine.errors import UserError, suggest

OVERLAYS = ("experiment", "debug")  # groups that may set any key


def compose(request: Request) -> Settings:
    """The verb's defaults with everything typed on top, and interpolations resolved."""
    groups, values = split_overrides(request)
    settings = _choose(request, groups)
    _set_values(settings, values)
    _set_paths(settings, {key: _inert(path) for key, path in request.paths.items()})
    return _resolved(settings)


def overlay(saved: Settings, request: Request) -> Settings:
    """A run's saved settings with everything typed on top. A typed group replaces its subtree."""
    settings = saved.copy()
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


def _overlay_groups(settings: Settings, request: Request, groups: list[Override]) -> None:
    """An experiment or a debug preset sets the keys in which it differs from the defaults."""
    request = Request("train", config_dirs=request.config_dirs)
    plain = [group for group in groups if group.key_or_group not in OVERLAYS]
    chosen = _choose(request, groups)
    before = chosen if plain == groups else _choose(request, plain)
    for key in before.flat().keys() - chosen.flat().keys():
        if key in settings:
            del settings[key]
    changed = [key for key, value in chosen.flat().items() if before.get(key, ...) != value]
    for key in (*changed, *(group.key_or_group for group in plain)):
        value = chosen.get(key, {})
        if "${" in str(value):  # in a config that was just chosen, so it is not stored text
            value = _resolved(_with_saved(chosen, settings, key))[key]
        settings[key] = value


def _with_saved(chosen: Settings, saved: Settings, key: str) -> Settings:
    """`chosen`, in which interpolations under `key` see the run's values for all other keys."""
    merged = chosen.copy()
    for other, value in saved.flat().items():
        if not f"{other}.".startswith(f"{key}."):
            merged[other] = _inert(value)
    return merged


def _set_values(settings: Settings, values: list[Override]) -> None:
    for override in values:
        key, value = override.key_or_group, override.value()
        # `trainer.*` is checked later, against the Trainer itself.
        if not (override.is_add() or override.is_force_add() or key.startswith("trainer.")):
            _require_key(key, settings)
        if override.is_delete():
            _require_key(key, settings)
            del settings[key]
        elif isinstance(value, dict) and isinstance(settings.get(key), dict):
            settings[key] |= value
        else:
            settings[key] = value


def _set_paths(settings: Settings, paths: dict[str, str | None]) -> None:
    for key, path in paths.items():
        _require_key(key, settings)
        settings[key] = path


def _require_key(key: str, settings: Settings) -> None:
    if key in settings:
        return
    known = [*settings.flat(), *settings.tree]
    namesakes = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    fix = f"Did you mean {namesakes[0]}?" if namesakes else suggest(key, dict.fromkeys(known))
    raise UserError(f"{key} is not a setting.", fix)


def _choose(request: Request, groups: list[Override]) -> Settings:
    folders = ",".join(_quoted(f"file://{folder}") for folder in request.config_dirs)
    words = [*(group.input_line or "" for group in groups), f"hydra.searchpath=[{folders}]"]
    with _hydra_errors_as_ours(), initialize_config_dir(str(CONF), version_base="1.3"):
        tree = OmegaConf.to_container(hydra_compose(request.verb, words))
    return Settings(cast(dict[str, Any], tree))


def _resolved(settings: Settings) -> Settings:
    with _hydra_errors_as_ours():
        config = OmegaConf.create(settings.tree)
        tree = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return Settings(cast(dict[str, Any], tree))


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
