"""Hydra's own settings, typed or in a config file: each works, is announced, or is refused."""

import logging
import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any

from onward.config.tree import Tree
from onward.engine.errors import UserError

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
