"""The lowest rungs: the machine and its disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

from onward.engine.diagnose.findings import Finding
from onward.engine.diagnose.ladder import error, ok, warning
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.devices import device_name


def environment(device: torch.device) -> Iterator[Finding]:
    torch.ones(2, 2, device=device).matmul(torch.ones(2, 2, device=device)).sum().item()
    cores, memory = available_cores(), psutil.virtual_memory().available
    yield ok(
        f"torch {torch.__version__} computes on {device_name(device.type)}; "
        f"{cores} core(s), {_size(memory)} of free memory."
    )
    if Path("/dev/nvidiactl").exists() and not torch.cuda.is_available():
        yield warning(
            "This machine has an NVIDIA driver, but torch sees no GPU.",
            "Check CUDA_VISIBLE_DEVICES, and that torch is a CUDA build which the driver supports.",
        )
    if torch.get_num_threads() > cores:
        yield warning(
            f"torch runs {torch.get_num_threads()} threads on {cores} core(s), which is slow.",
            f"Set threads={cores}.",
        )


def disk_space(folder: Path, module: nn.Module, kept: int) -> Iterator[Finding]:
    """`kept` checkpoints must fit, and the one that is being written."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    sized = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    weights = sum(p.numel() * p.element_size() for p in sized)
    moments = 2 * sum(p.numel() * p.element_size() for p in sized if p.requires_grad)
    facts = f"{existing} has {_size(free)} free, and a checkpoint takes about "
    facts += _size(weights + moments)
    fix = "Free some space, or set run_dir to another disk."
    if free < weights:
        yield error(f"{facts}.", fix)
    elif free < (kept + 1) * (weights + moments):
        yield warning(f"{facts}; up to {kept + 1} exist at a time.", fix)
    else:
        yield ok(f"{facts}.")


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"
