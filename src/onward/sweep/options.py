"""A sweep's own settings. conf/search/ and conf/launcher/ explain each key."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from onward.config.compose import compose, parse_options, parse_overrides
from onward.config.request import Request
from onward.config.schema import AUTO, Auto, Section
from onward.config.stored import refuse_unknown_targets
from onward.engine.errors import UserError, require_choice

SEARCH_WORD = re.compile(r"[+~]*search([.=]|$)")
LAUNCHER_WORD = re.compile(r"[+~]*launcher([.=]|$)")
log = logging.getLogger(__name__)

# The first pattern that matches a whole word counts.
EQUIVALENTS = {
    r"hydra\.mode=(?i:multirun)": "",
    r"hydra\.sweep\.dir=(['\"]?)((?!.*\$\{).+)\1": r"run_dir=\2",
    r"hydra/launcher=basic": "launcher=basic",
    r"hydra/launcher=(joblib|submitit_local)": "launcher=local",
    r"hydra/launcher=submitit_slurm": "launcher=slurm",
    r"hydra\.(launcher|sweeper)\.n_jobs=-1": "launcher.jobs=auto",
    r"hydra\.launcher\.(n_jobs|array_parallelism)=(.*)": r"launcher.jobs=\2",
    r"hydra\.launcher\.(?!submitit_folder)(.+=.*)": r"++launcher.\1",
    r"hydra/sweeper=basic": "search=grid",
    r"hydra/sweeper=optuna": "search=optuna",
    r"hydra/sweeper/sampler=tpe": "search=optuna",
    r"hydra\.sweeper\.n_trials=(.*)": r"search.trials=\1",
    r"hydra\.sweeper\.(n_jobs|max_batch_size)=(.*)": r"launcher.jobs=\2",
    r"hydra\.sweeper\.sampler\.seed=(.*)": r"search.seed=\1",
    r"hydra\.sweeper\.sampler\.(.+=.*)": r"++search.sampler.\1",
}
ADVICE = {
    r"hydra\.mode.*": "-m makes a sweep: leave out one of the two.",
    r"hydra\.(sweep|run)\.dir.*": "Give the sweep's folder as run_dir=FOLDER, with no ${...}.",
    r"hydra\.sweep\b.*": "Leave it out: job n is in the folder n of run_dir.",
    r"hydra\.launcher\.submitit_folder.*": "Leave it out: those files go to slurm/ in run_dir.",
    r"hydra[./]launcher.*": "Use launcher=local on one machine, or launcher=slurm on a cluster.",
    r"hydra\.sweeper\.direction=(?i:(min|max)imize)": (
        r"Use checkpoint.mode=\1, and name the metric with checkpoint.monitor."
    ),
    r"hydra\.sweeper\.params\.\+*(.+)=(.*)": r"Type it as a setting: \1='\2'.",
    r"hydra\.sweeper\.(params|search_space).*": (
        "Type each as a setting, such as optimizer.lr='interval(1e-4,1e-1)'."
    ),
    r"hydra\.sweeper\.(storage|study_name).*": (
        "Leave it out: the study is the sweep's folder, run_dir, and ckpt_path=last continues it."
    ),
    r"hydra/sweeper/sampler.*": (
        "Name its class: search=optuna '~search.sampler.n_startup_trials' "
        "search.sampler._target_=optuna.samplers.RandomSampler."
    ),
    r"hydra[./]sweeper.*": (
        "Use search=grid, or search=optuna with search.trials, search.seed and search.sampler."
    ),
}


class SearchSettings(Section):
    trials: PositiveInt
    seed: NonNegativeInt
    parallel: PositiveInt | Auto = AUTO
    sampler: dict[str, Any]


class LocalSettings(Section):
    kind: str
    jobs: PositiveInt | Auto


class SlurmSettings(LocalSettings):
    """Other keys are checked by submitit."""

    is_open = True
    timeout_min: PositiveInt
    signal_delay_s: PositiveInt
    max_num_timeout: NonNegativeInt
    nodes: PositiveInt
    tasks_per_node: PositiveInt
    gpus_per_node: NonNegativeInt | str | None
    cpus_per_task: PositiveInt | None
    mem_gb: PositiveFloat | None
    setup: list[str]
    additional_parameters: dict[str, Any]


class SweepOptions(Section):
    search: SearchSettings | None
    """None for a grid."""
    launcher: LocalSettings


class SlurmSweepOptions(SweepOptions):
    launcher: SlurmSettings


def sweep_options(words: Sequence[str], typed: Request) -> SweepOptions:
    own = [word for word in words if SEARCH_WORD.match(word) or LAUNCHER_WORD.match(word)]
    for override in parse_overrides(own):
        if override.is_sweep_override():
            key, _, value = (override.input_line or "").partition("=")
            raise UserError(
                f"{key} belongs to the whole sweep, so it cannot be swept.",
                f"Give it one value. Text with a comma is quoted twice: \"{key}='{value}'\".",
            )
    try:
        return _parsed(replace(typed, verb="sweep", overrides=tuple(own), paths={}), typed.trusted)
    except UserError as error:
        if not error.cause.endswith("is not a setting."):
            raise
        owners = "search=optuna has the search.* settings, and launcher=slurm those of a cluster."
        raise UserError(error.cause, f"{error.fix} Only {owners}") from None


def _parsed(request: Request, trusted: set[str]) -> SweepOptions:
    tree = compose(request)
    refuse_unknown_targets(tree.values, trusted)
    tree["search"] = tree.get("search") or None
    require_choice("launcher.kind", kind := tree.get("launcher.kind"), ("local", "slurm"))
    return parse_options(SlurmSweepOptions if kind == "slurm" else SweepOptions, tree)


def translated(request: Request) -> Request:
    """Each such word is replaced by its equivalent, or refused with what to type instead."""
    words = [ours for word in request.overrides if (ours := _equivalent(word))]
    return replace(request, overrides=()).plus(*words)


def _equivalent(word: str) -> str:
    for pattern, ours in EQUIVALENTS.items():
        if found := re.fullmatch(pattern, word.lstrip("+")):
            if equivalent := found.expand(ours):
                log.info("%s is taken as %s.", word, shlex.quote(equivalent.lstrip("+")))
            return equivalent
    for pattern, advice in ADVICE.items():
        if found := re.fullmatch(pattern, word.lstrip("+~")):
            raise UserError(f"Onward's sweeps do not take {word}.", found.expand(advice))
    return word
