"""Comparing a launch with the checkpoint that it continues."""

import logging

from onward.commands.config.changes import cannot_continue, course_changes
from onward.commands.config.settings import Settings
from onward.commands.launch.plan import Plan
from onward.commands.wiring.hardware import environment
from onward.commands.wiring.parts import Parts
from onward.engine.hardware.devices import versions

log = logging.getLogger(__name__)


def settings_before(plan: Plan) -> Settings | None:
    return Settings(plan.checkpoint.settings) if plan.checkpoint else None


def review(plan: Plan, parts: Parts) -> list[str]:
    """What makes this launch differ from an unbroken run. Refuses what cannot be applied."""
    if plan.checkpoint is None:
        return []
    changes = course_changes(Settings(plan.checkpoint.settings), plan.settings)
    if misfits := plan.checkpoint.misfits(parts.model.state_dict()):
        culprits = [text for key, text in changes.items() if key.startswith(("model", "finetune"))]
        raise cannot_continue(f"{'; '.join(culprits) or 'the model code'} ({misfits[0]})")
    return list(changes.values())


def surroundings_changed(plan: Plan) -> list[str]:
    assert plan.checkpoint is not None
    before = plan.checkpoint.ours["versions"] | plan.checkpoint.ours["environment"]
    now = versions() | environment(plan.settings)
    names = [*versions(), "device", "precision"]  # the rest are settings
    return [
        f"{name}: {before.get(name)} -> {now[name]}"
        for name in names
        if before.get(name) != now[name]
    ]


def is_complete(plan: Plan) -> bool:
    if plan.checkpoint is None:
        return False
    limits = (
        (plan.checkpoint.ours["position"]["epoch"], plan.settings["trainer.max_epochs"]),
        (plan.checkpoint.step, plan.settings["trainer.max_steps"]),
    )
    return _stopped_early(plan) or any(
        isinstance(limit, int) and 0 < limit <= done for done, limit in limits
    )


def is_closed(plan: Plan) -> bool:
    """Complete, and scored and reported too."""
    run = plan.run
    return (
        is_complete(plan) and run.summary.get("status") == "finished" and run.report_file.exists()
    )


def say_nothing_to_do(plan: Plan) -> None:
    assert plan.checkpoint is not None
    saved = Settings(plan.run.read_settings() or plan.checkpoint.settings)
    if saved["checkpoint.mirror"] != plan.settings["checkpoint.mirror"]:
        saved["checkpoint.mirror"] = plan.settings["checkpoint.mirror"]
        plan.run.write_settings(saved.tree)
    if _stopped_early(plan):
        way_on = "It stopped early; raise callbacks.early_stopping.patience to train on."
    elif 0 < plan.settings["trainer.max_steps"] <= plan.checkpoint.step:
        way_on = f"To train on, raise trainer.max_steps above {plan.checkpoint.step}."
    else:
        epochs = plan.checkpoint.ours["position"]["epoch"]
        way_on = f"To train on, raise trainer.max_epochs above {epochs}."
    log.info(
        "%s is finished, at step %d: nothing to do. %s",
        plan.run.folder,
        plan.checkpoint.step,
        way_on,
    )


def _stopped_early(plan: Plan) -> bool:
    """By a callback, and with the callbacks as they still are."""
    assert plan.checkpoint is not None
    saved = plan.checkpoint.ours
    changed = course_changes(Settings(saved["settings"]), plan.settings)
    return (
        saved["finished"]
        and saved["should_stop"]
        and not any(key.startswith("callbacks") for key in changed)
    )
