"""From settings to what a Trainer is given: arguments, strategy, callbacks and optimizer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from onward.config.build import build, locate, parameters_of
from onward.config.hardware import (
    claim_device,
    loss_scaling,
    precision_in_use,
    raised_eps,
)
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.console import quiet_libraries
from onward.engine.errors import UserError, suggest
from onward.engine.hardware.devices import device_count
from onward.engine.hardware.memory import DeviceReport
from onward.engine.hardware.precision import precision_plugin
from onward.engine.hardware.strategies import WorldEnvironment
from onward.engine.hardware.world import World
from onward.engine.loggers.tracker import Tracker
from onward.engine.run import Run
from onward.trainer import Trainer

Factory = Callable[..., Any]
"""`optimizer(parameters)`, or `scheduler(optimizer, trainer)`."""
# Trainer arguments that Onward sets itself, and what to use in their place.
TAKEN = {
    "callbacks": "callbacks=",
    "logger": "logger=",
    "plugins": "amp.* and checkpoint.*",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.*",
    "barebones": "logger=csv",
}
DDP_OPTIONS = ("gradient_as_bucket_view", "bucket_cap_mb", "broadcast_buffers", "init_sync")
FUSED = ("torch.optim.Adam", "torch.optim.AdamW")  # fused SGD cannot take on layers part way


def check_trainer_keys(config: Settings) -> None:
    known = [name for name in parameters_of(lightning.Trainer) if name not in TAKEN]
    for name in config.trainer.extra_arguments():
        if name in TAKEN:
            raise UserError(f"Onward sets trainer.{name} itself.", f"Use {TAKEN[name]}.")
        if name not in known:
            raise UserError(
                f"trainer.{name} is not a setting.",
                suggest(f"trainer.{name}", (f"trainer.{other}" for other in known)),
            )
    for name in config.trainer.strategy_options or ():
        if config.trainer.strategy == "fsdp":
            raise UserError(
                f"Nothing reads trainer.strategy.{name}: FSDP takes no options here.",
                "Leave it out. The blocks of each ModuleList and Sequential are sharded.",
            )
        if name not in DDP_OPTIONS:
            raise UserError(
                f"trainer.strategy.{name} is not an option of DDP that Onward passes on.",
                suggest(name, DDP_OPTIONS),
            )


def trainer_arguments(
    config: Settings, world: World, folder: Path | None, writer: DurableWriter | None = None
) -> dict[str, Any]:
    """All but the callbacks, the loggers and what concerns saving."""
    quiet_libraries()
    settings, device = config.trainer, claim_device(config, world)
    arguments = {
        name: build(value, f"trainer.{name}")
        if isinstance(value, dict) and "_target_" in value
        else value
        for name, value in settings.to_dict().items()
        if name not in ("strategy_options", "precision", "max_time", "fast_dev_run")
    }
    if steps := int(settings.fast_dev_run):  # the stock one drops the loggers and our checkpoints
        arguments |= {"max_steps": steps, "limit_val_batches": steps, "limit_test_batches": steps}
    if settings.accelerator == "cpu":
        arguments["devices"] = settings.local_size
    elif device.type == "cuda" and (
        settings.local_size > device_count("cuda") or settings.local_size < world.local_size
    ):  # srun shows this rank only its own GPU, or the nodes have different numbers of them
        arguments |= {"devices": [device.index], "num_nodes": world.size}
    if world.size == 1:
        arguments["strategy"] = SingleDeviceStrategy(device)
        arguments["strategy"].local_rank = world.local_rank  # only local rank 0 calls prepare_data
    elif settings.strategy != "fsdp":
        arguments["strategy"] = DDPStrategy(**settings.strategy_options or {})
    return arguments | {
        "seed": config.seed,
        "default_root_dir": folder,
        "enable_progress_bar": False,
        "enable_autolog_hparams": False,
        "plugins": [
            WorldEnvironment(world)
            if world.size > 1
            else LightningEnvironment(),  # and not SLURM's
            precision_plugin(precision_in_use(config), device.type, loss_scaling(config)),
            writer or DurableWriter(),
        ],
    }


def build_trainer(
    config: Settings,
    world: World,
    callbacks: Sequence[Callback] = (),
    writer: DurableWriter | None = None,
    folder: Path | None = None,
    when_built: Callable[[], None] | None = None,
) -> Trainer:
    """One that leaves nothing behind: for scoring, trials and the doctor."""
    quiet = [one for one in callbacks if not isinstance(one, Checkpoint | ProgressBar)]
    trainer = Trainer(
        **trainer_arguments(config, world, folder, writer),
        callbacks=[*quiet, DeviceReport(world)],
        logger=DummyLogger(),  # which takes any call to its `experiment`
        enable_checkpointing=False,
    )
    vars(trainer.strategy)["when_built"] = when_built
    return trainer


def chosen_callbacks(config: Settings) -> list[Callback]:
    """Those under `callbacks`. One that is set to null is off."""
    return [
        build(node, f"callbacks.{name}") for name, node in (config.callbacks or {}).items() if node
    ]


def catch_up_trackers(config: Settings, run: Run) -> None:
    """A finished run has no Trainer to send what an outage kept from its trackers."""
    offer = {"folder": run.folder, "run_id": config.id, "settings": run.read_settings() or {}}
    for name, node in (config.logger or {}).items():
        kind = node and locate(node.get("_target_", ""), f"logger.{name}._target_")
        if isinstance(kind, type) and issubclass(kind, Tracker):
            build(node, f"logger.{name}", offer).finalize("success")


def default_rate(config: Settings) -> float:
    return 0.03 if config.optimizer.target == "torch.optim.SGD" else 1e-3


def optimizer_factory(config: Settings) -> Factory:
    node = config.optimizer.to_dict() | {"_partial_": True}
    if config.optimizer.lr in (AUTO, None):  # no step will be taken with it
        node["lr"] = default_rate(config)
    if eps := raised_eps(config):
        node["eps"] = eps
    # A fused optimizer unscales gradients itself, which is too late for clipping and logging.
    can_fuse = precision_in_use(config) != "16-mixed" and not config.trainer.is_sharded
    if can_fuse and config.optimizer.target in FUSED and config.trainer.accelerator != "mps":
        node.setdefault("fused", True)
    if node.get("nesterov") and node.get("momentum") == 0:
        node["nesterov"] = False  # it only says how momentum is applied
    factory = build(node, "optimizer")
    try:
        if config.optimizer.target.startswith("torch.optim."):
            factory([torch.zeros(2, 2, requires_grad=True)])
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        options = ", ".join(f"{name}={value}" for name, value in factory.keywords.items())
        raise UserError(
            f"The optimizer refuses its settings ({options}): {error}",
            "Correct that optimizer.* setting. A pair is written as optimizer.betas=[0.9,0.999].",
        ) from error
    return factory


def scheduler_factory(config: Settings) -> Factory:
    return build(config.scheduler.to_dict() | {"_partial_": True}, "scheduler")
