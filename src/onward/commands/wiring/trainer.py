"""Building Lightning's Trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import Strategy

from onward.commands.config.settings import Settings
from onward.commands.wiring.components import build, parameters_of
from onward.commands.wiring.hardware import claim_device, local_size, precision_in_use, scaling
from onward.engine.console import quiet_libraries
from onward.engine.errors import UserError, suggest
from onward.engine.hardware.memory import DeviceReport
from onward.engine.hardware.precision import precision_plugin
from onward.engine.hardware.strategies import ResumableDDP, ResumableFSDP, ResumableSingleDevice
from onward.engine.hardware.world import World
from onward.engine.resume.metric_state import CountOnce

# Trainer arguments that Onward sets itself, and what to use in their place.
TAKEN = {
    "callbacks": "callbacks=",
    "logger": "logger=",
    "plugins": "amp.* and checkpoint.*",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.*",
    "use_distributed_sampler": "an ordinary DataLoader: Onward shares it out over the ranks",
    "barebones": "logger=csv",
}
# Under Lightning's names, but counted in optimizer steps, whatever the accumulation.
COUNTED_IN_STEPS = ("val_check_interval", "limit_train_batches", "overfit_batches")


def check_trainer_keys(settings: Settings) -> None:
    known = [name for name in parameters_of(Trainer) if name not in TAKEN]
    for name in settings["trainer"]:
        if name in TAKEN:
            raise UserError(f"Onward sets trainer.{name} itself.", f"Use {TAKEN[name]}.")
        if name not in known:
            raise UserError(
                f"trainer.{name} is not a setting.",
                suggest(f"trainer.{name}", (f"trainer.{other}" for other in known)),
            )


def build_trainer(
    settings: Settings,
    team: World,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    writer: CheckpointIO | None = None,
    folder: Path | None = None,
    **seeking: Any,
) -> Trainer:
    """`seeking` says where the training loader starts; see `WrapsLoaders`."""
    quiet_libraries()
    arguments = {
        name: build(value, f"trainer.{name}")
        if isinstance(value, dict) and "_target_" in value
        else value
        for name, value in settings["trainer"].items()
        if name not in ("precision", "max_time")
    }
    for name in COUNTED_IN_STEPS:
        if type(arguments.get(name)) is int:
            arguments[name] *= arguments["accumulate_grad_batches"]
    if arguments.pop("fast_dev_run", False):  # the stock one drops the loggers and our checkpoints
        steps = int(settings["trainer.fast_dev_run"])
        arguments |= {"max_steps": steps, "limit_val_batches": steps, "limit_test_batches": steps}
    arguments |= {
        "strategy": _strategy(settings, team, writer, seeking),
        "devices": local_size(settings)
        if arguments["accelerator"] == "cpu"
        else arguments["devices"],
        "plugins": [LightningEnvironment()] if team.size == 1 else [],  # or it would detect SLURM
        "callbacks": [*callbacks, CountOnce(), DeviceReport(team)],
        "logger": list(loggers) or False,
        "default_root_dir": folder,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_autolog_hparams": False,
        "use_distributed_sampler": False,
    }
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(
            f"The Trainer refuses its settings: {error}", "Correct that trainer.* setting."
        ) from error


def _strategy(
    settings: Settings, team: World, writer: CheckpointIO | None, seeking: dict[str, Any]
) -> Strategy:
    device = claim_device(settings, team)
    options = seeking | {
        "seed": settings["seed"],
        "checkpoint_io": writer,
        "precision_plugin": precision_plugin(
            precision_in_use(settings), device.type, scaling(settings)
        ),
    }
    if team.size == 1:
        return ResumableSingleDevice(team.local_rank, device=device, **options)
    if settings["trainer.strategy"] == "fsdp":
        return ResumableFSDP(team, settings.get("checkpoint.sharded", False), **options)
    return ResumableDDP(team, **options)
