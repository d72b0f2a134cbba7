"""From settings to what a Trainer is given: arguments, strategy, callbacks and optimizer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import PassThroughProfiler

from onward.config.build import build, locate, parameters_of
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.engine.console import quiet_libraries
from onward.engine.errors import UserError, suggest
from onward.engine.hardware.devices import device_count
from onward.engine.hardware.memory import DeviceReport
from onward.engine.hardware.precision import converting_early, precision_plugin
from onward.engine.hardware.strategies import (
    ResumableDDP,
    ResumableFSDP,
    ResumableSingleDevice,
    WrapsLoaders,
)
from onward.engine.hardware.world import World
from onward.engine.loggers.tracker import Tracker
from onward.engine.resume.lightning_internals import leave_signals_alone
from onward.engine.resume.metric_state import CountOnce
from onward.engine.run import Run
from onward.launch.hardware import (
    claim_device,
    loss_scaling,
    own_device,
    precision_in_use,
    raised_eps,
)
from onward.task import Factory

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
DDP_OPTIONS = ("gradient_as_bucket_view", "bucket_cap_mb", "broadcast_buffers", "init_sync")
FUSED = ("torch.optim.Adam", "torch.optim.AdamW")  # fused SGD cannot take on layers part way


class NoProfiler(PassThroughProfiler):
    """The stock one makes a generator for every hook of every callback, at every step."""

    def profile(self, action_name: str) -> Any:
        return nullcontext(action_name)


def check_trainer_keys(config: Settings) -> None:
    known = [name for name in parameters_of(Trainer) if name not in TAKEN]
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


def trainer_arguments(config: Settings, world: World, folder: Path | None) -> dict[str, Any]:
    """All but the strategy, which carries the precision, and the callbacks and loggers."""
    quiet_libraries()
    settings = config.trainer
    arguments = {
        name: build(value, f"trainer.{name}")
        if isinstance(value, dict) and "_target_" in value
        else value
        for name, value in settings.to_dict().items()
        if name not in ("strategy", "strategy_options", "precision", "max_time", "fast_dev_run")
    }
    for name in COUNTED_IN_STEPS:
        if type(arguments.get(name)) is int:
            arguments[name] *= settings.accumulate_grad_batches
    if steps := int(settings.fast_dev_run):  # the stock one drops the loggers and our checkpoints
        arguments |= {"max_steps": steps, "limit_val_batches": steps, "limit_test_batches": steps}
    if settings.accelerator == "cpu":
        arguments["devices"] = settings.local_size
    elif settings.accelerator == "cuda" and settings.local_size > device_count("cuda"):
        # srun shows this rank only its own GPU, or its node has fewer than the first.
        arguments |= {"devices": [own_device(config, world).index], "num_nodes": world.size}
    return arguments | {
        "profiler": arguments.get("profiler") or NoProfiler(),
        "plugins": [LightningEnvironment()] if world.size == 1 else [],  # or it would detect SLURM
        "default_root_dir": folder,
        "enable_progress_bar": False,
        "enable_autolog_hparams": False,
        "use_distributed_sampler": False,
    }


def build_strategy(
    config: Settings, world: World, writer: CheckpointIO | None, **seeking: Any
) -> WrapsLoaders:
    """`seeking` says where the training loader starts; see `WrapsLoaders`."""
    device = claim_device(config, world)
    precision = precision_in_use(config)
    options = seeking | {
        "device": device,
        "seed": config.seed,
        "checkpoint_io": writer,
        "precision_plugin": precision_plugin(precision, device.type, loss_scaling(config)),
    }
    if world.size == 1:
        return converting_early(ResumableSingleDevice, precision)(world.local_rank, **options)
    if config.trainer.strategy == "fsdp":
        sharded = config.checkpoint.sharded
        return converting_early(ResumableFSDP, precision)(world, sharded, **options)
    options |= config.trainer.strategy_options or {}
    return converting_early(ResumableDDP, precision)(world, **options)


def build_trainer(
    config: Settings,
    world: World,
    callbacks: Sequence[Callback] = (),
    writer: CheckpointIO | None = None,
    folder: Path | None = None,
    when_built: Callable[[], None] = lambda: None,
) -> Trainer:
    """One that leaves nothing behind: for scoring, trials and the doctor."""
    quiet = [one for one in callbacks if not isinstance(one, Checkpoint | ProgressBar)]
    strategy = build_strategy(config, world, writer)
    strategy.when_built = when_built
    trainer = Trainer(
        **trainer_arguments(config, world, folder),
        strategy=strategy,
        callbacks=[*quiet, CountOnce(), DeviceReport(world)],
        logger=DummyLogger(),  # which takes any call to its `experiment`
        enable_checkpointing=False,
    )
    leave_signals_alone(trainer)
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
