"""Choosing the accelerator, and describing the machine."""

import os
import platform
import re
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil
import torch

from onward.engine.errors import UserError
from onward.engine.hardware import slurm
from onward.engine.hardware.world import World, nodes_are_unnamed

LIBRARIES: tuple[str, ...] = (
    "onward",
    "torch",
    "torchvision",
    "lightning",
    "torchmetrics",
    "numpy",
)
LIBRARIES += ("pillow", "timm", "transformers")
# The most that may be asked for, unless the machine has more logical cores than that.
MOST_RANKS = 32
MOST_LOADER_WORKERS = 128
MOST_THREADS = 512
Devices = int | list[int] | str
"""A value of `trainer.devices`."""


def available_accelerators() -> list[str]:
    """Best first."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [*(name for name, found in present.items() if found), "cpu"]


def choose_accelerator(wanted: str = "auto") -> str:
    available = available_accelerators()
    if wanted == "auto" or (wanted == "gpu" and available[0] != "cpu"):
        return available[0]
    if wanted not in available:
        raise UserError(
            f"trainer.accelerator={wanted}, but torch {torch.__version__} sees no such device.",
            "Use trainer.accelerator=auto, or check the driver, CUDA_VISIBLE_DEVICES and that "
            "this is a CUDA build of torch.",
        )
    return wanted


def device_count(accelerator: str) -> int:
    return torch.cuda.device_count() if accelerator == "cuda" else 1


def require_devices(accelerator: str, devices: int | list[int]) -> None:
    needed = max(devices) + 1 if isinstance(devices, list) else devices
    is_shared_out = slurm.binds_gpus() and not isinstance(devices, list)
    if accelerator == "cpu":
        require_few_ranks(len(devices) if isinstance(devices, list) else devices)
    elif needed > device_count(accelerator) and not is_shared_out:
        raise UserError(
            f"trainer.devices={devices}, but torch sees {device_count(accelerator)} {accelerator}.",
            "Use trainer.devices=auto, or check CUDA_VISIBLE_DEVICES.",
        )


def require_few_ranks(count: int) -> None:
    if not World.from_launcher():  # whose ranks are there already
        require_at_most("trainer.devices", count, MOST_RANKS)


def require_at_most(key: str, count: int, most: int) -> None:
    """Far more threads or processes than cores would bring the machine to a halt."""
    cores = os.cpu_count() or 1
    if count > (limit := max(most, cores)):
        raise UserError(
            f"{key}={count} is too many for {cores} logical core(s): the limit here is {limit}.",
            f"Use {key}=auto, or a smaller number.",
        )


def nearest_batch(wanted: int, shares: int) -> int:
    """The batch size nearest to `wanted` that so many micro-batches can share equally."""
    return max(1, round(wanted / shares)) * shares


def rank_device(accelerator: str, local_rank: int) -> torch.device:
    """The device of this rank of its node."""
    if accelerator != "cuda":
        return torch.device(accelerator)
    is_shared_out = slurm.binds_gpus() or nodes_are_unnamed()  # so a rank may see only its own
    if local_rank >= (seen := device_count(accelerator)) and not is_shared_out:
        raise UserError(
            f"{platform.node()} has over {local_rank} ranks, but torch sees {seen} cuda there.",
            "Start one rank for each GPU, or check CUDA_VISIBLE_DEVICES.",
        )
    return torch.device("cuda", local_rank % seen)


def gpu_ids(devices: Devices) -> list[int]:
    """The GPUs of this node that `trainer.devices` stands for. They need not be alike."""
    if isinstance(devices, list):
        return devices
    seen = list(range(device_count("cuda")))
    return seen[:devices] if isinstance(devices, int) and devices > 0 else seen


def total_bytes(accelerator: str, devices: Devices = "auto") -> int:
    """Of the run's smallest GPU. Unlike the free memory, it is the same at every start."""
    if accelerator != "cuda":
        return 0
    return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpu_ids(devices))


def require_kernels(device: torch.device) -> None:
    """Without this, the first kernel fails with "no kernel image is available"."""
    built_for = torch.cuda.get_arch_list()
    major, minor = torch.cuda.get_device_capability(device)
    if not has_kernels(built_for, major, minor):
        raise UserError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
            f"(compute capability {major}.{minor}). It was built for {', '.join(built_for)}.",
            "Install a build that has them, with make install TORCH_INDEX=URL and an index from "
            "PyTorch's install page: an older CUDA for an older card, a newer for a newer. Or use "
            "trainer.accelerator=cpu.",
        )


def has_kernels(built_for: list[str], major: int, minor: int) -> bool:
    """`sm_80` runs on 8.0 and later 8.x. The driver compiles `compute_80` for any later card."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for))  # none under ROCm
    return not builds or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    )


def can_fork() -> bool:
    """macOS's libraries do not survive a fork. Nor does CUDA, once any import has asked for it."""
    return sys.platform == "linux" and hasattr(os, "fork") and not torch.cuda.is_available()


def device_name(accelerator: str) -> str:
    if accelerator == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def physical_id(logical: int) -> str:
    """What the driver calls the GPU that this process knows as `cuda:<logical>`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[logical].strip() if visible else str(logical)


def describe_device(device: torch.device) -> str:
    """Its ids, its name, and the memory that this process has taken."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        allocated = torch.cuda.max_memory_allocated(device)
        reserved, total = torch.cuda.max_memory_reserved(device), gpu.total_memory
        name = f"{device} (physical {physical_id(device.index)}), {gpu.name}"
    elif device.type == "mps":
        allocated = torch.mps.current_allocated_memory()
        reserved, total = torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
        name = f"mps, {device_name('mps')}"
    else:
        resident, total = psutil.Process().memory_info().rss, psutil.virtual_memory().total
        return f"cpu, {device_name('cpu')}: {resident / 1e9:.2f} GB resident, of {total / 1e9:.1f}"
    taken = f"{allocated / 1e9:.2f} GB allocated, {reserved / 1e9:.2f} reserved"
    return f"{name}: {taken}, of {total / 1e9:.1f}"


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES}


@cache
def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"
