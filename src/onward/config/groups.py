"""Hydra's part: from config files and the chosen groups to one tree, not yet interpolated.

Each of Hydra's own settings, typed or in a file, works, is announced as unused, or is refused.
"""

import logging
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from onward.config.request import CONF, TASK_CONFS, Project, Request
from onward.config.schema import CLASS_KEYS
from onward.config.tree import Tree
from onward.engine.errors import UserError, suggest

OURS = (CONF, *TASK_CONFS)
TRAINING_VERBS = ("train", "data", "doctor", "drill")
PRIMARY = "onward_primary"
CHOICES = "hydra.runtime.choices"
NOT_IN_DEFAULTS = re.compile(r"Could not (?:override|delete) '([^'=]+)")
FILLED_BY_HYDRA = (
    "runtime.",
    "overrides.",
    "searchpath",
    "job.override_dirname",
    "job.config_name",
)
log = logging.getLogger(__name__)

FOR_INTERPOLATIONS = ("hydra.job.name", "hydra.job.config_name")
AS_ONWARD_DOES = r"hydra(\.job\.chdir=false|\.mode=(runmode\.)?run|/(launcher|sweeper)=basic)"
# The first pattern that matches the start of a key counts. Its group names the key in the message.
ANNOUNCED = {
    r"hydra[./](job_logging|hydra_logging|verbose)": "the log is run.log, in the run folder",
    r"hydra[./](output_subdir|output)\b": "the settings are config.yaml, in the run folder",
    r"hydra\.(sweep)\.": "with -m, job n is in the folder n of run_dir",
    r"hydra[./](help|hydra_help)": "`onward --help` has its own text",
    r"hydra\.(job\.config)\.": "override_dirname is every typed setting, joined by commas",
}
REFUSED = {
    r"hydra[./]launcher": "Use -m launcher=local on one machine, or -m launcher=slurm.",
    r"hydra[./](sweeper|mode)": "Use -m, with search=grid or search=optuna, and type what varies.",
    r"hydra\.job\.chdir": "Leave it out, and give your code the run folder as '${run_dir}'.",
    r"hydra[./](job\.env_|env)": "Set the variable in the shell that starts the command.",
    r"hydra\.searchpath": "Give each folder with --config-dir.",
    r"hydra[./]callbacks": "Use a Lightning callback, under callbacks.",
    r"hydra": "Leave it out. Of Hydra's own keys, Onward takes hydra.run.dir and hydra.job.name.",
}


def choose(request: Request, words: Sequence[str], may_add: Collection[str] = ()) -> Tree:
    """`words` choose from groups. One in `may_add` is added if no defaults list has it."""
    folders, name = request.config_folders, own_primary(request)
    if name and request.verb in TRAINING_VERBS:
        ours = _composed(request.verb, OURS, [])
        theirs = _composed(name, folders, words, {*may_add, *ours[CHOICES]})
        tree = _on_top(ours, theirs)
    elif shadowing := _find(request.verb, request.own_folders):
        if request.verb == "eval":
            say_once(f"Not used: {_short(shadowing)}; eval takes its settings from the checkpoint.")
        return _composed(request.verb, (*OURS, *request.own_folders), words, may_add)
    else:
        tree = _composed(name := request.verb, folders, words, may_add)
    _name_replaced_files(request, name, tree[CHOICES])
    return tree


def own_primary(request: Request) -> str | None:
    """The name of the user's config that goes on top of conf/train.yaml, if there is one."""
    name = request.config_name or "train"
    if name == "train" or name == request.verb:
        return "train" if _find("train", request.own_folders) else None
    if not _find(name, request.config_folders):
        known = [file.stem for folder in request.own_folders for file in folder.glob("*.yaml")]
        fix = suggest(name, known) if known else "Name its folder with --config-dir."
        raise UserError(f"--config-name {name} is not a config.", fix)
    return name


@contextmanager
def hydra_errors_as_ours() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error).split("\n\n")[0].strip() or str(error.__cause__)
        fix = "Correct that setting or config file; --cfg job prints the result."
        if "key 'hydra." in cause:
            fix = "Onward has hydra:runtime.output_dir, .cwd and .choices, and hydra:job.name."
        if "hydra.searchpath" in cause:
            cause, fix = "a config sets hydra.searchpath.", "Give each folder with --config-dir."
        raise UserError(f"The settings do not compose: {cause}", fix) from None


def _composed(
    name: str, folders: Sequence[Path], words: Sequence[str], may_add: Collection[str] = ()
) -> Tree:
    """Of Hydra's own node, only what an interpolation may read is left."""
    with hydra_errors_as_ours(), initialize_config_dir(str(folders[0]), version_base="1.3"):
        places = ",".join("'file://" + str(f).replace("'", r"\'") + "'" for f in folders[1:])
        # Hydra would look for a primary config in the first folder only.
        ConfigStore.instance().store(PRIMARY, {"defaults": [name, "_self_"]})
        tree = _with_hydra_node(PRIMARY, [*words, f"hydra.searchpath=[{places}]"], may_add)
        hydra = Tree(tree.pop("hydra"))
        settings = _set_in_files(hydra, folders)
    deleted = {word[1:]: None for word in words if word.startswith("~")}
    tree[CHOICES] = hydra["runtime.choices"] | deleted
    tree["hydra.job"] = {"name": name, "config_name": name}
    if tree.get("run_dir") in ("${hydra:runtime.output_dir}", "${hydra:run.dir}"):
        tree["run_dir"] = None
    if tree.get("run_dir") and settings.pop("hydra.run.dir", None):
        say_once("Not used: hydra.run.dir; run_dir is set too.")
    apply_hydra_keys(tree, settings)
    return tree


def _with_hydra_node(name: str | None, words: list[str], may_add: Collection[str] = ()) -> Tree:
    try:
        config = compose(name, words, return_hydra_config=True)
        return Tree(cast(dict[str, Any], OmegaConf.to_container(config)))
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if not group.startswith("hydra/"):
            raise
        # A plugin's config. It would not be used, so the plugin need not be installed.
        ConfigStore.instance().store(option, {}, group)
    except ConfigCompositionException as error:
        key = (found := NOT_IN_DEFAULTS.match(str(error))) and found[1]
        word = next((word for word in words if word.partition("=")[0].lstrip("~") == key), None)
        if word is None or key not in may_add:
            raise
        words = [other for other in words if other != word] + [f"+{word}"] * (word[0] != "~")
    return _with_hydra_node(name, words, may_add)


def _set_in_files(hydra: Tree, folders: Sequence[Path]) -> dict[str, Any]:
    """The keys and groups of Hydra's own that differ from its defaults."""
    files = (file for folder in folders for file in folder.rglob("*.yaml") if file.stem != "help")
    if not any(b"hydra" in file.read_bytes() for file in files):  # which spares a composition
        return {}
    stock = Tree(_with_hydra_node(None, [])["hydra"])
    groups, stock_groups = hydra["runtime.choices"], stock["runtime.choices"]
    settings = {g: o for g, o in groups.items() if g[:6] == "hydra/" and o != stock_groups.get(g)}
    usual = stock.flat()
    for key, value in hydra.flat().items():
        if value != usual.get(key, ...) and not key.startswith(FILLED_BY_HYDRA):
            settings[f"hydra.{key}"] = value
    return settings


def _on_top(ours: Tree, theirs: Tree) -> Tree:
    """A group that they choose from, and a node that names its own class, is theirs alone."""
    for group in theirs[CHOICES]:
        ours.values.pop(group, None)
    if isinstance(logger := theirs.get("logger"), dict) and "_target_" in str(logger):
        ours.pop("logger")
    return Tree(_merged(ours.values, theirs.values))


def _merged(ours: Any, theirs: Any) -> Any:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)) or theirs.keys() & CLASS_KEYS:
        return theirs
    return ours | {name: _merged(ours.get(name), part) for name, part in theirs.items()}


def _name_replaced_files(request: Request, primary: str, choices: dict[str, Any]) -> None:
    names = [primary]
    for group, chosen in choices.items():
        options = chosen if isinstance(chosen, list) else [chosen]
        names += [f"{group.partition('@')[0]}/{option}" for option in options]
    replacing = [_find(name, request.own_folders) for name in names if _find(name, OURS)]
    if (files := ", ".join(map(_short, filter(None, replacing)))) and not Project.at(Path.cwd()):
        say_once(f"Your configs come before Onward's of the same name: {files}.")


def _short(file: Path) -> str:
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{name}.yaml" for folder in folders)), None)


@cache
def say_once(text: str) -> None:
    """A command composes its settings several times."""
    log.info("%s", text)


def apply_hydra_keys(tree: Tree, settings: Mapping[str, Any]) -> None:
    """`settings` has keys such as `hydra.run.dir`, and groups such as `hydra/launcher`."""
    unused: dict[str, set[str]] = {}
    for key, value in settings.items():
        if key == "hydra.run.dir":
            tree["run_dir"] = value
        elif key in FOR_INTERPOLATIONS:
            tree[key] = value
        elif not re.fullmatch(AS_ONWARD_DOES, f"{key}={value}".lower()):
            name, instead = _announced(key, settings)
            unused.setdefault(instead, set()).add(f"hydra.{name}")
    for instead, names in unused.items():
        say_once(f"Not used: {', '.join(sorted(names))}; {instead}.")


def _announced(key: str, settings: Mapping[str, Any]) -> tuple[str, str]:
    for pattern, instead in ANNOUNCED.items():
        if found := re.match(pattern, key):
            return found[1], instead
    fix = next(fix for pattern, fix in REFUSED.items() if re.match(pattern, key))
    if "search=" in fix and (example := _search_words(settings)):
        fix = f"Leave that config out, and type: -m search=optuna {shlex.join(example)}"
    raise UserError(f"Onward does not take {key}.", fix)


def _search_words(settings: Mapping[str, Any]) -> list[str]:
    """What a config for Hydra's Optuna sweeper comes to."""
    if settings.get("hydra/sweeper") != "optuna":
        return []
    ours = {"params.": "", "n_trials": "search.trials", "sampler.seed": "search.seed"}
    return [
        f"{key.replace(f'hydra.sweeper.{theirs}', name)}={value}"
        for key, value in settings.items()
        for theirs, name in ours.items()
        if key.startswith(f"hydra.sweeper.{theirs}")
    ]
