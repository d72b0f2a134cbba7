"""Settling the `auto`s that depend on the machine."""

import logging
from dataclasses import fields
from typing import Any

import torch

from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.validation import Rule, check, flag, number, positive, whole
from onward.engine.errors import UserError
from onward.engine.hardware.cores import cores_per_rank
from onward.engine.hardware.devices import choose_accelerator, device_count, device_name
from onward.engine.hardware.memory import reuse_freed_memory
from onward.engine.hardware.precision import Scaling, allow_tf32, best_precision, is_native
from onward.engine.hardware.world import World
from onward.engine.resume.position import micro_batch_size

log = logging.getLogger(__name__)
PRECISION_NAMES = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}
MOST_WORKERS = 8
RULES = {
    "amp.force": flag,
    "amp.tf32": flag,
    "amp.init_scale": positive,
    "amp.growth_factor": Rule("a number above 1", lambda v: number(1).accepts(v) and v > 1),
    "amp.backoff_factor": Rule("above 0 and below 1", lambda v: positive.accepts(v) and v < 1),
    "amp.growth_interval": whole(1),
    "amp.min_scale": number(2**-64, 2**64),
    "amp.max_scale": number(2**-64, 2**64),
    "checkpoint.sharded": flag,
}


def resolve_hardware(settings: Settings, before: Settings | None = None) -> None:
    """`before` is what a resumed checkpoint ran with."""
    check(settings, RULES)
    check(settings, {"amp.max_scale": number(scaling(settings).min_scale)})
    accelerator = choose_accelerator(settings["trainer.accelerator"])
    settings.resolve("trainer.accelerator", accelerator)
    settings["trainer.accelerator"] = accelerator
    _resolve_processes(settings, accelerator)
    precision = settings.resolve("trainer.precision", best_precision(accelerator))
    settings["trainer.precision"] = PRECISION_NAMES.get(precision, precision)
    if before and _devices(before) != _devices(settings):
        _reopen(settings, "trainer.accumulate_grad_batches")
    cores = cores_per_rank(local_size(settings))
    # The thread count changes the order of sums, so a resume keeps it if it can.
    if before and local_size(before) != local_size(settings):
        _reopen(settings, "threads")
    settings.resolve("threads", cores)
    if "data.num_workers" in settings:
        # On the CPU a worker would only take a core from the model.
        settings.resolve(
            "data.num_workers", 0 if accelerator == "cpu" else min(cores - 1, MOST_WORKERS)
        )


def check_batch(settings: Settings) -> None:
    batch, accumulation = (
        settings.get("data.batch_size"),
        settings["trainer.accumulate_grad_batches"],
    )
    if isinstance(batch, int):
        micro_batch_size(batch, world_size(settings), 1 if accumulation == AUTO else accumulation)


def local_size(settings: Settings) -> int:
    devices = settings["trainer.devices"]
    return len(devices) if isinstance(devices, list) else devices


def world_size(settings: Settings) -> int:
    return local_size(settings) * settings["trainer.num_nodes"]


def precision_in_use(settings: Settings) -> str:
    wanted = settings["trainer.precision"]
    usable = settings["amp.force"] or is_native(wanted, settings["trainer.accelerator"])
    return wanted if usable else "32-true"


def scaling(settings: Settings) -> Scaling:
    names = {field.name for field in fields(Scaling)}
    return Scaling(**{name: value for name, value in settings["amp"].items() if name in names})


def is_sharded(settings: Settings) -> bool:
    return settings["trainer.strategy"] == "fsdp" and world_size(settings) > 1


def claim_device(settings: Settings, team: World) -> torch.device:
    """Set this process up to compute, and return its device."""
    torch.set_num_threads(settings["threads"])
    reuse_freed_memory()
    # Or deterministic algorithms would write to every new tensor once more than is needed.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    accelerator, devices = settings["trainer.accelerator"], settings["trainer.devices"]
    if accelerator != "cuda":
        return torch.device(accelerator)
    device = torch.device(
        "cuda", devices[team.local_rank] if isinstance(devices, list) else team.local_rank
    )
    torch.cuda.set_device(device)
    allow_tf32(settings["amp.tf32"])
    return device


def environment(settings: Settings) -> dict[str, Any]:
    """What, besides settings and library versions, the exact bits depend on."""
    return {
        "device": device_name(settings["trainer.accelerator"]),
        "processes": world_size(settings),
        "threads": settings["threads"],
        "precision": precision_in_use(settings),
    }


def announce_hardware(settings: Settings) -> None:
    log.info(
        "Hardware: %(processes)d x %(device)s, %(threads)d thread(s) each.", environment(settings)
    )
    if is_sharded(settings):
        log.info("Strategy: FSDP; each process holds a part of the weights and of the optimizer.")
    elif settings["trainer.strategy"] == "fsdp":
        log.info("Strategy: one process, so FSDP has nothing to shard.")
    elif settings.get("checkpoint.sharded"):
        log.warning("checkpoint.sharded is ignored: it needs trainer.strategy=fsdp.")
    wanted, used = settings["trainer.precision"], precision_in_use(settings)
    if used != wanted:
        log.info(
            "Precision: %s, because this device would only emulate %s (amp.force=true insists).",
            used,
            wanted,
        )
    else:
        tf32 = settings["trainer.accelerator"] == "cuda" and settings["amp.tf32"]
        log.info("Precision: %s%s.", used, ", with TF32 where the GPU has it" if tf32 else "")


def _devices(settings: Settings) -> tuple[str, int]:
    return settings["trainer.accelerator"], world_size(settings)


def _reopen(settings: Settings, key: str) -> None:
    """Let an `auto` be settled again, but keep a value that was typed."""
    if key in settings["resolved"]:
        settings[key] = AUTO


def _resolve_processes(settings: Settings, accelerator: str) -> None:
    if settings["trainer.devices"] == -1:
        settings["trainer.devices"] = AUTO
    team = World.from_launcher()
    settings.resolve("trainer.devices", team.local_size if team else device_count(accelerator))
    settings.resolve("trainer.num_nodes", team.size // team.local_size if team else 1)
    if team and (local_size(settings), world_size(settings)) != (team.local_size, team.size):
        log.info("The launcher started %d process(es), so trainer.devices follows that.", team.size)
        settings["trainer.devices"] = team.local_size
        settings["trainer.num_nodes"] = team.size // team.local_size
    if not team and settings["trainer.num_nodes"] > 1:
        raise UserError(
            "trainer.num_nodes is above 1, but no launcher started this process.",
            "Start it with torchrun or srun, or set trainer.num_nodes=1.",
        )
    devices = settings["trainer.devices"]
    if isinstance(devices, list) and len(set(devices)) < len(devices):
        raise UserError(f"trainer.devices={devices} names a device twice.", "Name each once.")
    needed = max(devices) + 1 if isinstance(devices, list) else devices
    if accelerator != "cpu" and needed > device_count(accelerator):
        raise UserError(
            f"trainer.devices={devices}, but torch sees {device_count(accelerator)} {accelerator}.",
            "Use trainer.devices=auto, or check CUDA_VISIBLE_DEVICES.",
        )
    if settings["trainer.strategy"] == "dp":
        log.info(
            "trainer.strategy=dp runs as DDP on the same global batch: DP is slower, and retired."
        )
        settings["trainer.strategy"] = "ddp"
