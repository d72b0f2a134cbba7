"""Letting a task choose settings by trying them, and ending the run within its budget."""

import logging
import shlex
from dataclasses import replace
from functools import partial
from typing import Any

from lightning import Callback

from onward.engine.budget import Budget, as_words
from onward.engine.hardware.world import World
from onward.engine.recipe.ends import EndStep
from onward.engine.resume.seeding import RandomState
from onward.launch.planning import RunPlan
from onward.task import Task

log = logging.getLogger(__name__)
LEAST_CLOSING = 2.0


def chosen_settings(plan: RunPlan, task: Task[Any]) -> dict[str, Any]:
    """On the first rank. They go to config.yaml at once, and are never chosen again."""
    budget = Budget(plan.run, plan.config.budget_seconds, plan.request.started)
    if plan.checkpoint or budget.record.chosen is not None:
        if plan.config.budget != (plan.run.read_settings() or {}).get("budget") and budget.is_set:
            log.warning("This run's settings are chosen already: budget= only limits this launch.")
        return {}
    state = RandomState.now()
    chosen = task.choose(plan.config, budget)
    state.restore()
    if not (budget.is_set or budget.record.trials):
        return chosen
    plan.run.write_settings(replace(plan, config=plan.config.resolve(chosen)).stored_settings())
    budget.record.chosen = as_words(chosen)
    budget.save()
    if chosen:
        log.info("Chose %s.", shlex.join(budget.record.chosen))
    return chosen


def ending(plan: RunPlan, world: World) -> list[Callback]:
    """A launch that resumes has the whole budget again, so that a kill does not shorten the run."""
    config = plan.config
    if not (config.budget or config.end_step):
        return []
    closing = Budget(plan.run, config.budget_seconds, plan.request.started).record.closing
    deadline = plan.request.started + config.budget_seconds - max(closing, LEAST_CLOSING)
    return [EndStep(world, config.end_step, deadline, partial(_record_end, plan, world))]


def _record_end(plan: RunPlan, world: World, step: int) -> None:
    plan.config = plan.config.updated({"end_step": step})
    if not world.is_rank_zero:
        return
    plan.run.write_settings(plan.stored_settings())
    search = plan.run.summary.get("search") or {}
    words = [word for word in search.get("chosen") or [] if not word.startswith("end_step=")]
    plan.run.update(search=search | {"chosen": [*words, f"end_step={step}"]})
    plan.run.note(step, "stop", "The budget ran out")
    log.warning(
        "The budget runs out, so training ends before its schedule does: end_step=%d.", step
    )
