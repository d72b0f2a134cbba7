"""Building the data and the model that the settings name."""

import logging

from lightning import LightningModule

from onward.commands.config.settings import Settings
from onward.commands.wiring.components import build, locate, parameters_of
from onward.commands.wiring.optimization import follow_monitor, optimization
from onward.commands.wiring.parts import Context, Parts
from onward.engine.resume.seeding import seed_all

log = logging.getLogger(__name__)
DEFAULT_EPOCHS = 10


def build_parts(settings: Settings, context: Context) -> Parts:
    """Settles every `auto` that is the task's to choose."""
    seed_all(settings["seed"], "build")
    if settings["trainer.max_steps"] > 0:
        settings.resolve("trainer.max_epochs", -1)
    if "_target_" not in settings["data"]:  # conf/data/pictures.yaml
        from onward.commands.wiring import images

        parts = images.build_parts(settings, context)
    else:
        parts = Parts(build(settings["data"], "data"), build_model(settings))
    settings.resolve("trainer.max_epochs", DEFAULT_EPOCHS)
    follow_monitor(settings, "checkpoint")
    return parts


def build_model(settings: Settings) -> LightningModule:
    """Any module. One that takes an `optimizer` or a `scheduler` argument gets a factory for it."""
    taken = parameters_of(locate(settings["model._target_"], "model._target_"))
    if "optimizer" not in taken and settings["optimizer.lr"] is not None:
        log.warning("optimizer.* is ignored: the model has no `optimizer` argument.")
    offer = optimization(settings) if {"optimizer", "scheduler"} & taken.keys() else {}
    return build(settings["model"], "model", offer)
