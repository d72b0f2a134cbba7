"""The callbacks that watch over every training: the cheap checks and the non-finite guard."""

from lightning import Callback

from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.validation import auto, check, flag, whole
from onward.commands.launch.plan import Plan
from onward.commands.wiring.parts import Parts
from onward.engine.diagnose import step_checks
from onward.engine.diagnose.guard import NonFiniteGuard
from onward.engine.diagnose.incident import Investigator
from onward.engine.diagnose.preflight import Preflight
from onward.engine.hardware.world import World

RULES = {"guard.enabled": flag, "guard.preflight": flag, "guard.every_n_steps": whole(1) | auto}
CHEAP_RUNGS = {"value ranges": step_checks.value_ranges, "parameters": step_checks.optimized}
STEPS_BETWEEN_SYNCS = 50


def watchers(plan: Plan, team: World, parts: Parts) -> list[Callback]:
    settings = plan.settings
    check(settings, RULES)
    callbacks: list[Callback] = []
    if settings.get("guard.preflight", True):
        callbacks.append(Preflight(CHEAP_RUNGS, checkpoints_kept(settings)))
    if settings.get("guard.enabled", True):
        investigator = Investigator(
            team,
            settings["seed"],
            plan.run.folder / "non-finite",
            {"settings": plan.stored_settings(), "task": parts.description},
            lambda path: plan.request.command("doctor", f"replay={path}"),
        )
        callbacks.append(NonFiniteGuard(_steps_between_looks(settings), team, investigator))
    return callbacks


def checkpoints_kept(settings: Settings) -> int:
    return sum(max(2, settings[f"checkpoint.keep_{which}"]) for which in ("last", "best"))


def _steps_between_looks(settings: Settings) -> int:
    if (steps := settings.get("guard.every_n_steps", AUTO)) != AUTO:
        return steps
    return 1 if settings["trainer.accelerator"] == "cpu" else STEPS_BETWEEN_SYNCS
