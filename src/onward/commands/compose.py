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

from onward.commands.config_folders import CONF, group_options
from onward.commands.request import Request
from onward.commands.settings import Settings
from onward.engine.errors import UserError, suggest

OVERLAYS = ("experiment", "debug")  # groups that may set any key


def compose(request: Request) -> Settings:
    """The verb's defaults with everything typed on top."""
    groups, values = split_overrides(request)
    defaults = _hydra(request, [group.input_line or "" for group in groups], resolve=False)
    words = [override.input_line or "" for override in groups]
    for override in values:
        _check_key(override, defaults)
        is_plain = not (override.is_add() or override.is_force_add() or override.is_delete())
        words.append(f"++{override.input_line}" if is_plain else override.input_line or "")
        if not override.is_delete():
            defaults[override.key_or_group] = override.value()
    for key in request.paths:
        _require_key(key, defaults)
    return _hydra(request, words, paths=request.paths)


def overlay(saved: Settings, request: Request) -> Settings:
    """A run's saved settings with everything typed on top. A typed group replaces its subtree."""
    settings = saved.copy()
    groups, values = split_overrides(request)
    if groups:
        _overlay_groups(settings, request, groups)
    for override in values:
        _check_key(override, settings)
        key, value = override.key_or_group, override.value()
        if "${" in str(value):
            raise UserError(
                f"{override.input_line} holds an interpolation; a resume does not resolve those.",
                "Type the value itself.",
            )
        if not override.is_delete():
            settings[key] = value
        elif key in settings:
            del settings[key]
    for key, path in request.paths.items():
        _require_key(key, settings)
        settings[key] = path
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
    request = Request("train", config_dirs=request.config_dirs)
    plain = [group for group in groups if group.key_or_group not in OVERLAYS]
    chosen = _hydra(request, [group.input_line or "" for group in groups])
    without_overlays = _hydra(request, [group.input_line or "" for group in plain])
    before, after = without_overlays.flat(), chosen.flat()
    for key in before.keys() - after.keys():
        if key in settings:
            del settings[key]
    for key, value in after.items():
        if key not in before or before[key] != value:
            settings[key] = value
    for group in plain:
        settings[group.key_or_group] = chosen.get(group.key_or_group, {})


def _check_key(override: Override, settings: Settings) -> None:
    # `trainer.*` is checked against the Trainer itself, later.
    is_free = (
        override.is_add() or override.is_force_add() or override.key_or_group.startswith("trainer.")
    )
    if not is_free:
        _require_key(override.key_or_group, settings)


def _require_key(key: str, settings: Settings) -> None:
    if key in settings:
        return
    known = [*settings.flat(), *settings.tree]
    namesakes = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    fix = f"Did you mean {namesakes[0]}?" if namesakes else suggest(key, dict.fromkeys(known))
    raise UserError(f"{key} is not a setting.", fix)


def _hydra(
    request: Request,
    words: list[str],
    paths: dict[str, str | None] | None = None,
    resolve: bool = True,
) -> Settings:
    folders = ",".join(_quoted(f"file://{folder}") for folder in request.config_dirs)
    with _hydra_errors_as_ours(), initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra_compose(request.verb, [*words, f"hydra.searchpath=[{folders}]"])
        for key, path in (paths or {}).items():
            OmegaConf.update(config, key, path and _escaped(path))
        tree = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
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


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", text)
