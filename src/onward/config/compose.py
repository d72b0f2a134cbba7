"""Hydra composes; what comes out is plain values, and its errors come out as ours."""

import glob
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException

from onward import migrations
from onward.config.groups import TRAINING_VERBS, apply_hydra_keys, choose, own_primary
from onward.config.interpolation import inert, note_references, resolved, resolved_key
from onward.config.key_aliases import respell
from onward.config.request import (
    CONFIG_NAME,
    HYDRA_WORD,
    SEVERAL,
    Request,
    group_options,
    is_needed_again,
)
from onward.config.run_paths import with_folders
from onward.config.schema import AUTO, Section
from onward.config.secrets import comparable, fits, keep_secret, note_stored_secrets
from onward.config.settings import USUAL_BATCH
from onward.config.tree import Tree, is_under, map_text
from onward.engine.console import silenced
from onward.engine.errors import NotASetting, UserError, suggest
from onward.engine.run import Run
from onward.engine.secrets import is_masked, masked

log = logging.getLogger(__name__)
Options = TypeVar("Options", bound=Section)
OVERLAYS = ("experiment", "debug")  # groups that may set any key
PLAIN_CHOICE = re.compile(r"[+~]?[\w/@.-]+(=[\w/.,'\[\] -]+)?")
NOW, ANY_TIME = re.compile(r"(?<!\\)\$\{now:[^}]*\}"), "<any time>"


def compose(request: Request) -> Tree:
    """The verb's defaults with everything typed on top, and interpolations resolved."""
    tree = resolved(_unresolved(request))
    if request.verb in TRAINING_VERBS:
        respell(tree, typed_keys(request))
    if migrations.MARK in tree:  # as the job of a stored sweep may have
        tree = Tree(migrations.settings(tree.values))
    return with_folders(tree)


def configured_runs(request: Request) -> list[Run] | None:
    """If the configs name the run folder by the time, the runs so named, oldest first."""
    tree = _unresolved(request)
    if not NOW.search(str(tree.values)):
        return None
    with silenced():
        folder = resolved(Tree(map_text(tree.values, lambda t: NOW.sub(ANY_TIME, t))))["run_dir"]
    if ANY_TIME not in str(folder):
        return None
    folders = glob.glob(glob.escape(folder).replace(ANY_TIME, "*"))  # noqa: PTH207
    runs = filter(Run.exists, map(Run, map(Path, folders)))
    return sorted(runs, key=lambda run: (run.launched, run.folder))


def compose_options(schema: type[Options], request: Request) -> Options:
    """For a verb that does not train. A typed `_target_` or secret is only for the stored run."""
    own = request.split(list(schema.model_fields))[0].overrides
    typed = [word for word in request.overrides if word in own or not is_needed_again(word)]
    request = _at_configured_run(schema, replace(request, overrides=tuple(typed)))
    return parse_options(schema, compose(request))


def split_options(schema: type[Options], request: Request) -> tuple[Options, Request]:
    """For a verb that also takes train's keys: its own options, and a request for the rest."""
    own = list(schema.model_fields)
    ours, rest = _at_configured_run(schema, request).split(own)
    # The user's configs are for the training, which is composed from the rest.
    tree = compose(replace(ours, config_dirs=()) if request.verb in TRAINING_VERBS else ours)
    options = parse_options(schema, Tree({key: tree.pop(key) for key in own}))
    tree.pop("interpolated")
    # What the verb's file sets beyond train.yaml counts as typed, before the command's own words.
    includes_train = "model._target_" in tree
    usual = compose(Request("train")) if includes_train else Tree({})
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
        if split := saved.get("trainer.split_batches"):  # or `trainer=ddp` would multiply the batch
            settings["trainer.split_batches"] = split
    live = Tree(inert(settings.values))  # in which only what is typed now can be resolved
    _set_hydra_keys(live, request)
    for tree in (settings, live):
        _set_values(tree, values)
    for key in [value.key_or_group for value in values if "${" in str(value.value())]:
        note_references(settings, Tree({key: live.get(key)}))
        settings[key] = resolved(live).get(key)
    _set_paths(settings, request.paths)
    respell(settings, typed_keys(request))
    _restore_secrets(settings, saved, request)
    return settings


def with_secrets(stored: dict[str, Any], request: Request) -> Tree:
    """Stored settings, with those secrets that the command or the user's configs have."""
    note_stored_secrets(stored, request)
    tree = Tree(stored)
    if not (lacking := [key for key, value in tree.flat().items() if is_masked(value)]):
        return tree
    return overlay(tree, replace(request.split(lacking)[0], verb="train"))


def note_secret_sources(tree: Tree, request: Request) -> None:
    """A resume need not choose the configs again, so the run keeps the choice."""
    if is_masked(masked(tree.values)):
        names = [word for word in request.overrides if word.startswith(CONFIG_NAME)]
        groups = [group.input_line or "" for group in split_overrides(request)[0]]
        words = [*tree.get("secrets_from", []), *names, *groups]
        tree["secrets_from"] = list({w.partition("=")[0].lstrip("+~"): w for w in words}.values())


def typed_keys(request: Request) -> list[str]:
    """Each key that the command sets. A group counts as the key that it fills."""
    groups, values = split_overrides(request)
    keys = [_package(group) for group in groups if not group.is_delete()]
    return [*keys, *(value.key_or_group for value in values), *request.paths]


def parse_overrides(words: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(words))
    except OverrideParseException as error:
        key, _, value = error.override.partition("=")
        raise NotASetting(
            f"Cannot read the setting {error.override}.",
            f"If the value is text with special characters, quote it twice: \"{key}='{value}'\".",
            key,
        ) from None


def split_overrides(request: Request) -> tuple[list[Override], list[Override]]:
    """Those that choose from a config group, and those that set a value."""
    options = group_options(request.config_folders)
    groups, values = [], []
    for override in parse_overrides([w for w in request.overrides if not HYDRA_WORD.match(w)]):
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
            if choice is not None and str(choice).removesuffix(".yaml") not in options[key]:
                fix = suggest(choice, options[key])
                raise NotASetting(f"{key}={choice} is not a config.", fix, key)
        is_off = value is None or override.is_delete()
        group = ("~" if is_off else "+" * override.is_add()) + _listed_as(override)
        word = group if is_off else f"{group}={override.get_value_element_as_str()}"
        groups += [] if is_off and key in OVERLAYS else parse_overrides([word])
    return groups, values


def _restore_secrets(settings: Tree, saved: Tree, request: Request) -> None:
    """Each comes from the same key of the user's configs. So stored text can choose among those
    configs, but cannot name a variable, nor send its value anywhere else."""
    for key, stored in saved.flat().items():
        if is_masked(stored) and settings.get(key) != stored:
            keep_secret(key, settings.get(key), stored)
    lacking = {key: stored for key, stored in settings.flat().items() if is_masked(stored)}
    with suppress(UserError):
        configs = _secret_sources(saved, request) if lacking else Tree({})
        for key in filter(configs.__contains__, lacking):
            with suppress(UserError):  # its variable is not set
                if fits(key, value := resolved_key(configs, key), lacking[key]):
                    settings[key] = value
    before, now = comparable(saved), comparable(settings)
    for key in lacking:
        if is_under(key, "data", "model") and before.get(key) != now.get(key):
            log.warning("%s came from a variable that has another value now.", key)


def _secret_sources(saved: Tree, request: Request) -> Tree:
    stored = [w for w in map(str, saved.get("secrets_from") or ()) if PLAIN_CHOICE.fullmatch(w)]
    names = [word for word in (*stored, *request.overrides) if word.startswith(CONFIG_NAME)]
    chosen = Request("train", tuple(stored), config_dirs=request.config_dirs)
    with silenced():
        groups, _ = split_overrides(chosen)
        tree = _chosen(replace(chosen, overrides=tuple(names)), groups, adding_all=True)
    for typed in split_overrides(request.with_classes_only("train"))[1]:
        tree[typed.key_or_group] = typed.value()  # a config may read it
    return tree


def _unresolved(request: Request) -> Tree:
    groups, values = split_overrides(request)
    tree = _chosen(request, groups)
    note_references(tree, tree)  # also those that a typed value replaces
    _set_hydra_keys(tree, request)
    _set_values(tree, values)
    _set_paths(tree, inert(request.paths))
    note_references(tree, tree)
    if "data.batch_size" in tree.get("interpolated", ()) and tree.get("data.batch_size") == AUTO:
        tree["data.batch_size"] = USUAL_BATCH  # whatever reads it needs a number now
    return tree


def _chosen(request: Request, groups: list[Override], adding_all: bool = False) -> Tree:
    """A `+` is allowed on a group that the defaults list has already."""
    added = [_listed_as(group) for group in groups if adding_all or group.is_add()]
    return choose(request, [(group.input_line or "").lstrip("+") for group in groups], added)


def _at_configured_run(schema: type[Section], request: Request) -> Request:
    """`last` and `best` are looked for where the user's train.yaml puts its runs."""
    opens_run = "run_dir" in schema.model_fields
    ckpt_path = request.paths.get("ckpt_path", "last" if opens_run else None)
    if ckpt_path not in ("last", "best") or "run_dir" in request.paths or not own_primary(request):
        return request
    words = (
        () if request.config_name == request.verb else filter(HYDRA_WORD.match, request.overrides)
    )
    training = Request("train", tuple(words), config_dirs=request.config_dirs)
    with suppress(UserError), silenced():  # the configs may need what the run was given
        runs = configured_runs(training)
        folder = compose(training)["run_dir"] if runs is None else runs and runs[-1].folder
        return request.plus(f"run_dir={folder}") if folder else request
    return request


def _listed_as(group: Override) -> str:
    """As a defaults list names it: `optimizer`, or `optimizer@model.optimizer`."""
    return group.get_key_element().lstrip("+~")


def _package(group: Override) -> str:
    return group.package or group.key_or_group.replace("/", ".")


def _overlay_groups(settings: Tree, request: Request, groups: list[Override]) -> None:
    """A config such as an experiment sets the keys in which it differs from the defaults."""
    request = replace(request, verb="train")
    # The config that listed a nested group need not be typed again.
    chosen = _chosen(request, groups, adding_all=True)
    plain = [
        group
        for group in groups
        if group.key_or_group not in OVERLAYS
        and (_package(group) in chosen or _package(group) in settings)
    ]
    before = chosen if plain == groups else _chosen(request, plain, adding_all=True)
    for key in before.flat().keys() - chosen.flat().keys():
        settings.pop(key)
    note_references(settings, chosen)
    changed = [key for key, value in chosen.flat().items() if before.get(key, ...) != value]
    for key in (*changed, *map(_package, plain)):
        value = chosen.get(key, {})
        if "${" in str(value):  # in a config that was just chosen, so it is not stored text
            value = resolved(_with_saved(chosen, settings, key)).get(key)
        settings[key] = value
    settings.pop("hydra")


def _with_saved(chosen: Tree, saved: Tree, key: str) -> Tree:
    """`chosen`, in which interpolations under `key` see the run's values for all other keys."""
    merged = Tree(chosen.values)
    for other, value in saved.flat().items():
        if not is_under(other, key):
            merged[other] = inert(value)
    return merged


def _set_hydra_keys(settings: Tree, request: Request) -> None:
    words = [word for word in request.overrides if not HYDRA_WORD.match(word)]
    settings["hydra.job.override_dirname"] = inert(",".join(sorted(words)))
    typed = parse_overrides(list(filter(HYDRA_WORD.match, request.overrides)))
    apply_hydra_keys(settings, {override.key_or_group: override.value() for override in typed})


def _set_values(settings: Tree, values: list[Override]) -> None:
    for override in values:
        key, value = override.key_or_group, override.value()
        if isinstance(settings.get("trainer.strategy"), str):  # an option keeps the name
            key = re.sub(r"^trainer\.strategy\.(?!_target_)", "trainer.strategy_options.", key)
        # These are checked later: `trainer.*` against the Trainer itself.
        if not (override.is_add() or override.is_force_add() or is_under(key, "trainer", "train")):
            _require_key(key, settings)
        if override.is_delete():
            _require_key(key, settings)
            settings.pop(key)
        elif isinstance(value, dict) and isinstance(settings.get(key), dict):
            settings[key] |= value
        else:
            settings[key] = value


def _set_paths(settings: Tree, paths: dict[str, str | None]) -> None:
    """Every model takes `weights`, and the schema checks the keys of a mapping of paths."""
    for key, path in paths.items():
        if key != "model.weights" and not is_under(key.rpartition(".")[0], *SEVERAL):
            _require_key(key, settings)
        settings[key] = path


def _require_key(key: str, settings: Tree) -> None:
    if key.removesuffix("._target_") not in settings:  # a null may be given a class
        raise settings.not_a_setting(key)
