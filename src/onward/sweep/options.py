"""A sweep's own settings. conf/search/ and conf/launcher/ explain each key."""

import re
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
