"""The checks that are cheap enough for every launch: the machine, its disk, the first batch."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

from onward.engine.diagnose.bench import Bench
from onward.engine.diagnose.doctor import Checks, Finding, error, ok, warning
from onward.engine.errors import UserError
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.devices import device_name

log = logging.getLogger(__name__)


class Preflight(Callback):
    """Checks the machine, then the first batch. The checks must only read: no layer is run."""

    def __init__(self, candidates: Checks[Bench], checkpoints_kept: int) -> None:
        self.candidates, self.checkpoints_kept = candidates, checkpoints_kept
        self._checked = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            _report(environment(trainer.strategy.root_device))
            _report(disk_space(Path(trainer.default_root_dir), pl_module, self.checkpoints_kept))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._checked:
            self._checked = True
            for check in self.candidates.values():
                _report(check(Bench(trainer, pl_module, batch)))


def _report(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.severity == "error":
            raise UserError(finding.cause, finding.fix)
        if finding.severity == "warning":
            log.warning("%s %s", finding.cause, finding.fix)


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
