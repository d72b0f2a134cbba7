"""The engine's callbacks and loggers, put together into a Trainer that can resume exactly."""

import math

from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from onward.commands.config.settings import Settings
from onward.commands.config.validation import seconds_in
from onward.commands.launch.plan import Plan
from onward.commands.wiring.components import build
from onward.commands.wiring.hardware import environment
from onward.commands.wiring.optimization import follow_monitor
from onward.commands.wiring.parts import Parts
from onward.commands.wiring.trainer import build_trainer
from onward.commands.wiring.watchers import watchers
from onward.engine.checkpoint.checkpointer import Cadence, Checkpointer, SafePoints
from onward.engine.checkpoint.store import Retention
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.diagnose.vitals import Vitals
from onward.engine.hardware.devices import versions
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.progress import Progress
from onward.engine.recipe.schedule import PlateauWatch
from onward.engine.resume.exact import ExactResume


def chosen_callbacks(settings: Settings) -> list[Callback]:
    """Those under `callbacks`. One that is set to null is off."""
    names = [name for name, node in (settings.get("callbacks") or {}).items() if node]
    for name in names:
        follow_monitor(settings, f"callbacks.{name}")
    return [build(settings[f"callbacks.{name}"], f"callbacks.{name}") for name in names]


def build_loggers(plan: Plan) -> list[Logger]:
    """metrics.csv, and those under `logger`, each set to carry on from the checkpoint."""
    saved = plan.checkpoint.ours if plan.checkpoint else {}
    csv = MetricsCsv(plan.run.metrics_file, rows=saved.get("metric_rows", 0))
    offer = {
        "folder": plan.run.folder,
        "run_id": plan.settings["id"],
        "first_step": saved.get("logger_step", 0),
        "settings": plan.stored_settings(),
    }
    nodes = (plan.settings.get("logger") or {}).items()
    return [csv, *(build(node, f"logger.{name}", offer) for name, node in nodes if node)]


def resumable_trainer(
    plan: Plan, team: World, parts: Parts, callbacks: list[Callback], changes: list[str]
) -> Trainer:
    settings, saving = plan.settings, plan.settings["checkpoint"]
    writer = DurableWriter(plan.checkpoint)
    other_data = settings["allow_data_change"] or any(
        change.startswith("data.") for change in changes
    )
    resume = ExactResume(settings["seed"], team, plan.checkpoint, bool(changes), other_data)
    checkpointer = Checkpointer(
        plan.run,
        writer,
        Cadence(saving["every_n_steps"], saving["every_n_epochs"], saving["every_n_minutes"]),
        Retention(saving["keep_last"], saving["keep_best"]),
        saving["monitor"],
        saving["mode"],
        description={
            "settings": plan.stored_settings(),
            "seed": settings["seed"],
            "task": parts.description,
            "versions": versions(),
            "environment": environment(settings),
        },
    )
    seconds = seconds_in(settings["trainer.max_time"])
    deadline = math.inf if seconds is None else plan.request.started + seconds
    in_order = [
        resume,
        SafePoints(checkpointer, team, deadline),
        *parts.callbacks,
        *callbacks,
        *watchers(plan, team, parts),
        PlateauWatch(),
        Vitals(),
        Progress(saving["monitor"], show_bar=settings["trainer.enable_progress_bar"]),
        checkpointer,
    ]
    return build_trainer(
        _with_early_monitor_check(settings),
        team,
        in_order,
        build_loggers(plan),
        writer,
        plan.run.folder,
        start=resume.position,
        stream_state=resume.stream_state,
    )


def _with_early_monitor_check(settings: Settings) -> Settings:
    """One validation batch up front shows whether a typed `checkpoint.monitor` is ever logged."""
    settings = settings.copy()
    if "checkpoint.monitor" not in settings.get("resolved", []):
        settings["trainer.num_sanity_val_steps"] = settings["trainer.num_sanity_val_steps"] or 1
    return settings
