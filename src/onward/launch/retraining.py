"""A finished run whose data has changed: what is different, and the command that trains anew."""

import json
import logging
import shlex
from dataclasses import replace
from typing import Any

from onward.config.request import Request, path_keys
from onward.config.run_paths import PLACES
from onward.engine.console import silenced
from onward.engine.errors import OnwardError
from onward.launch.planning import RunPlan
from onward.launch.tasks import task_class
from onward.task import Context

log = logging.getLogger(__name__)
NOT_REPEATED = (
    *(*PLACES, "id", "allow_data_change", "checkpoint.mirror"),
    *("model.weights", "model.pretrained", "model.carry_over"),
)
"""They belong to one run, or say where its first weights came from."""


def worth_repeating(request: Request) -> list[str]:
    """What was typed for a run, but for paths, which its settings have in full."""
    return list(request.split([*NOT_REPEATED, *_data_paths()])[1].overrides)


def data_changes(plan: RunPlan) -> str:
    assert plan.checkpoint is not None
    context = Context(origin=plan.run.folder, remembered=plan.checkpoint.task)
    try:
        with silenced():  # the run has said it all before
            return task_class(plan.config.to_tree())(plan.config, context).data_changes()
    except OnwardError as error:
        log.warning("Whether the data has changed cannot be told. %s", error.cause)
        return ""


def command(plan: RunPlan) -> str:
    """A new run from this one's weights, with what was typed for it then and now."""
    tree = plan.config.to_tree()
    data = {key: tree[key] for key in _data_paths() if tree.get(key)}
    paths: dict[str, str | None] = {k: v for k, v in data.items() if isinstance(v, str)}
    several = [f"{key}={_in_hydras_words(data[key])}" for key in data if key not in paths]
    words = [*plan.run.summary.get("typed", []), *worth_repeating(plan.request), *several]
    paths["model.weights"] = str(plan.run.folder)
    request = replace(
        plan.request, overrides=tuple(dict.fromkeys(words)), paths=paths, swept=frozenset()
    )
    return shlex.join(["onward", *request.masked_words()])


def _data_paths() -> list[str]:
    return sorted(key for key in path_keys() if key.startswith("data."))


def _in_hydras_words(value: Any) -> str:
    """Its grammar is JSON's, but takes no quotes around a key."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydras_words(v)}" for key, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
