"""Resolving the `auto`s that depend on the machine, and setting a process up to compute."""

import logging
from dataclasses import fields
from typing import Any

import torch

from onward.config.schema import AUTO
from onward.config.settings import LARGEST_BATCH, USUAL_BATCH, Settings
from onward.engine.errors import UserError
from onward.engine.hardware import devices, slurm
from onward.engine.hardware.allocator import reuse_freed_memory
from onward.engine.hardware.cores import cores_per_rank, threads_from_environment
from onward.engine.hardware.determinism import prefer_deterministic_kernels
from onward.engine.hardware.precision import Scaling, allow_tf32, best_precision, is_native
from onward.engine.hardware.world import World, nodes_are_unnamed
from onward.engine.resume.position import micro_batch_size
from onward.engine.resume.signals import end_workers_at_exit

log = logging.getLogger(__name__)
PRECISION_NAMES: dict[object, str] = {32: "32-true", 16: "16-mixed", 64: "64-true"}
PRECISION_NAMES |= {str(bits): name for bits, name in PRECISION_NAMES.items()}
PRECISION_NAMES["bf16"] = "bf16-mixed"
MOST_WORKERS = 8
MOST_THREADS_BESIDE_A_GPU = 4  # idle threads spin, and take the cores of workers and other runs
FLOAT16_EPS = 1e-4


def resolve_hardware(config: Settings, before: Settings | None = None) -> Settings:
    """`before` is what a resumed checkpoint ran with."""
    loss_scaling(config)  # which checks its bounds
    check_counts(config)
    accelerator = devices.choose_accelerator(config.trainer.accelerator)
    config = config.resolve({"trainer.accelerator": accelerator})
    config = _resolve_processes(config.updated({"trainer.accelerator": accelerator}))
    usual = best_precision(accelerator, config.trainer.devices)
    config = config.resolve({"trainer.precision": usual})
    precision = PRECISION_NAMES.get(config.trainer.precision, config.trainer.precision)
    if (accelerator, precision) == ("mps", "64-true"):
        raise UserError("MPS has no float64.", "Add trainer.accelerator=cpu.")
    config = config.updated({"trainer.precision": precision})
    if config.trainer.accumulate_grad_batches == AUTO and not config.divides_batch:
        # Or it would save no memory.
        config = config.updated({"trainer.split_batches": "unless_divided"})
    now, then = config.trainer, (before or config).trainer
    if (then.accelerator, then.world_size) != (now.accelerator, now.world_size):
        config = config.reopen("trainer.accumulate_grad_batches")
    if then.local_size != now.local_size:  # else it is kept: it changes the order of sums
        config = config.reopen("threads")
    return _with_cores(_with_batch(config), (World.from_launcher() or now).local_size)


def with_shared_cores(config: Settings, before: Settings | None, world: World) -> Settings:
    """Ranks whose launcher names no nodes learn only when they meet that they share one."""
    if not nodes_are_unnamed() or world.local_size == 1:
        return config
    if before is None or before.trainer.local_size != config.trainer.local_size:
        config = config.reopen("threads")
    return _with_cores(config.reopen("data.num_workers"), world.local_size)


def _with_cores(config: Settings, ranks_on_host: int) -> Settings:
    cores, accelerator = cores_per_rank(ranks_on_host), config.trainer.accelerator
    # On the CPU a worker would only take a core from the model.
    workers = 0 if accelerator == "cpu" else min(cores - 1, MOST_WORKERS)
    threads = cores if accelerator == "cpu" else min(cores, MOST_THREADS_BESIDE_A_GPU)
    threads = threads_from_environment() or threads
    return config.resolve({"threads": threads, "data.num_workers": workers})


def check_counts(config: Settings) -> None:
    """Of processes and threads. This asks nothing of a GPU, so a sweep can call it."""
    devices.require_few_ranks(config.trainer.local_size)
    if config.threads != AUTO:
        devices.require_at_most("threads", config.threads, devices.MOST_THREADS)
    if (workers := config.data.num_workers) != AUTO:
        devices.require_at_most("data.num_workers", workers, devices.MOST_LOADER_WORKERS)


def check_batch(config: Settings) -> None:
    check_counts(config)  # or the batch would be blamed for too many ranks
    if batch := _with_batch(config).data.batch_size:
        if batch > LARGEST_BATCH:  # not in the schema, so that a task's lower limit is named first
            raise UserError(
                f"data.batch_size={batch} is not possible.",
                f"It takes a whole number from 1 up to {LARGEST_BATCH}.",
            )
        if config.divides_batch:
            micro_batch_size(batch, config.trainer.world_size * config.trainer.micro_batches)


def _with_batch(config: Settings) -> Settings:
    """An `auto` batch fits the devices. A resume keeps its own, if these can share it.

    A task may still choose a larger one, once it has seen the data.
    """
    if config.data.batch_size == AUTO:
        config = config.resolve({"data.batch_size": USUAL_BATCH})
    if "data.batch_size" not in config.resolved or not (batch := config.data.batch_size):
        return config
    shares = config.trainer.world_size * config.trainer.micro_batches if config.divides_batch else 1
    return config.updated({"data.batch_size": devices.nearest_batch(batch, shares)})


def precision_in_use(config: Settings) -> str:
    trainer, wanted = config.trainer, str(config.trainer.precision)
    usable = config.amp.force or is_native(wanted, trainer.accelerator, trainer.devices)
    return wanted if usable else "32-true"


def loss_scaling(config: Settings) -> Scaling:
    if config.amp.max_scale < config.amp.min_scale:
        raise UserError(
            f"amp.max_scale={config.amp.max_scale} is not possible.",
            f"It takes a number from amp.min_scale={config.amp.min_scale} up.",
        )
    return Scaling(**{field.name: getattr(config.amp, field.name) for field in fields(Scaling)})


def raised_eps(config: Settings) -> float | None:
    """Adam's second moment underflows in float16, and its usual `eps` would not bound the step."""
    is_small = isinstance(eps := config.optimizer.to_dict().get("eps"), float) and eps < FLOAT16_EPS
    return FLOAT16_EPS if config.trainer.precision == "16-true" and is_small else None


def claim_device(config: Settings, world: World) -> torch.device:
    """Set this process up to compute, and return its device."""
    torch.set_num_threads(config.threads)
    reuse_freed_memory()
    end_workers_at_exit()
    # Skip filling new tensors: it costs one extra write each.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    device = own_device(config, world)
    if device.type == "cuda":
        devices.require_kernels(device)
        torch.cuda.set_device(device)
        allow_tf32(config.amp.tf32)
    if config.trainer.deterministic:
        prefer_deterministic_kernels(device)
    return device


def own_device(config: Settings, world: World) -> torch.device:
    accelerator, ids = config.trainer.accelerator, config.trainer.devices
    if accelerator == "cuda" and isinstance(ids, list):
        # A rank that rehearses alone has a list of its own device only.
        return torch.device("cuda", ids[world.local_rank % len(ids)])
    return devices.rank_device(accelerator, world.local_rank)


def environment(config: Settings) -> dict[str, Any]:
    """What, besides settings and library versions, the exact bits depend on."""
    return {
        "device": devices.device_name(config.trainer.accelerator),
        "processes": config.trainer.world_size,
        "threads": config.threads,
        "precision": precision_in_use(config),
    }


def announce_hardware(config: Settings) -> None:
    trainer = config.trainer
    log.info(
        "Hardware: %(processes)d x %(device)s, %(threads)d thread(s) each.", environment(config)
    )
    if trainer.is_sharded:
        log.info("Strategy: FSDP; each process holds a part of the weights and of the optimizer.")
    elif trainer.strategy == "fsdp":
        log.info("Strategy: one process, so FSDP has nothing to shard.")
    elif config.checkpoint.sharded:
        log.warning("checkpoint.sharded is ignored: it needs trainer.strategy=fsdp.")
    if trainer.strategy_options and trainer.world_size == 1:
        log.info("Strategy: one process, so DDP's options have no effect.")
    used = precision_in_use(config)
    if used != "16-mixed" and loss_scaling(config) != Scaling():
        log.info("The loss scaler's settings under amp have no effect: it is for 16-mixed.")
    if (eps := raised_eps(config)) and config.optimizer.lr:  # else the model has its own optimizer
        log.info("optimizer.eps is raised to %g: with less, float16 weights would overflow.", eps)
    if used != trainer.precision:
        log.info(
            "Precision: %s, because this device would only emulate %s (amp.force=true insists).",
            used,
            trainer.precision,
        )
    else:
        tf32 = trainer.accelerator == "cuda" and config.amp.tf32
        log.info("Precision: %s%s.", used, ", with TF32 where the GPU has it" if tf32 else "")


def _layout(world: World, typed: devices.Devices) -> tuple[int, int]:
    """Devices and nodes, whose product is the ranks. On uneven nodes, each rank counts as one."""
    count = len(typed) if isinstance(typed, list) and nodes_are_unnamed() else world.local_size
    count = 1 if world.size % count else count
    return count, world.size // count


def _resolve_processes(config: Settings) -> Settings:
    if config.trainer.devices == -1:
        config = config.updated({"trainer.devices": AUTO})
    accelerator, world = config.trainer.accelerator, World.from_launcher()
    alone = devices.device_count(accelerator), 1
    count, nodes = _layout(world, config.trainer.devices) if world else alone
    found = {"trainer.devices": count, "trainer.num_nodes": nodes}
    config = config.resolve(found)
    asked = config.trainer.local_size, config.trainer.world_size
    if world and asked != (count, world.size):
        log.info(
            "The launcher started %d process(es), so trainer.devices follows that.", world.size
        )
        config = config.updated(found)
    if world and accelerator == "cuda" and slurm.binds_gpus() and world.local_size > 1:
        log.warning(
            "srun shows each task only its own GPUs. Where cgroups enforce that, NCCL cannot "
            "connect the ranks of a node. Ask for --gpus-per-node, or add --gpu-bind=none to srun."
        )
    if not world and slurm.tasks_started() > slurm.step_size():
        log.info("This is the shell of srun --pty, so no other task of srun takes part.")
    if not world and config.trainer.num_nodes > 1:
        raise UserError(
            "trainer.num_nodes is above 1, but no launcher started this process.",
            "Start it with torchrun or srun, or set trainer.num_nodes=1.",
        )
    if isinstance(ids := config.trainer.devices, list) and len(set(ids)) < len(ids):
        raise UserError(f"trainer.devices={ids} names a device twice.", "Name each once.")
    devices.require_devices(accelerator, ids)
    if config.trainer.strategy == "dp":
        log.info(
            "trainer.strategy=dp runs as DDP on the same global batch: DP is slower, and retired."
        )
        config = config.updated({"trainer.strategy": "ddp"})
    return config
