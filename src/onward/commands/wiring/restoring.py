"""Rebuilding a task from a checkpoint alone, to score it on this machine."""

from onward.commands.config.changes import refuse_impossible
from onward.commands.config.compose import overlay
from onward.commands.config.request import Request
from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.trust import refuse_unknown_targets
from onward.commands.config.validation import check_engine_settings
from onward.commands.wiring.hardware import resolve_hardware
from onward.commands.wiring.parts import Context
from onward.commands.wiring.trainer import check_trainer_keys
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.hardware.devices import available_accelerators


def settings_for_scoring(checkpoint: Checkpoint, request: Request) -> Settings:
    """The run's settings, on one of this machine's devices, with what was typed on top."""
    saved = Settings(checkpoint.settings)
    if (
        saved["trainer.accelerator"] not in available_accelerators()
        or "trainer.accelerator" in saved["resolved"]
    ):
        saved["trainer.accelerator"] = AUTO
    saved["trainer"].update(devices=1, num_nodes=1, strategy="auto")
    if "data.root" in request.paths:
        saved["data"].update({key: None for key in ("labels", "dataset") if key in saved["data"]})
    settings = overlay(saved, request)
    check_engine_settings(settings)
    check_trainer_keys(settings)
    refuse_impossible(saved, settings)
    refuse_unknown_targets(settings, request)
    resolve_hardware(settings)
    return settings


def scoring_context(settings: Settings, checkpoint: Checkpoint) -> Context:
    return Context(
        device=settings["trainer.accelerator"],
        training=False,
        origin=checkpoint.run_folder,
        remembered=checkpoint.task,
    )
