"""A finished run whose data has changed: what is different, and the command that trains anew."""

import logging
import shlex
from dataclasses import replace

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
    return list(request.split(list(NOT_REPEATED))[1].overrides)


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
    words = dict.fromkeys([*plan.run.summary.get("typed", []), *worth_repeating(plan.request)])
    data = {key: plan.config.to_tree().get(key) for key in path_keys() if key.startswith("data.")}
    paths: dict[str, str | None] = {k: v for k, v in sorted(data.items()) if isinstance(v, str)}
    paths["model.weights"] = str(plan.run.folder)
    request = replace(plan.request, overrides=tuple(words), paths=paths, swept=frozenset())
    return shlex.join(["onward", *request.words()])
