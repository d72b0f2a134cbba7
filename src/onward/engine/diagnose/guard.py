"""Stops a run at its first non-finite loss, gradient or weight."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from onward.engine.diagnose.bench import floats_in
from onward.engine.diagnose.incident import Incident, Investigator, MicroBatch
from onward.engine.hardware.precision import MixedPrecision
from onward.engine.hardware.sharding import local
from onward.engine.hardware.world import World
from onward.engine.resume.exact import training_loader
from onward.engine.resume.optimizer_state import parameters_in
from onward.engine.torch_internals import norms

NO_STEP = 2**62


@dataclass
class StepReadings:
    number: int
    modes: list[bool]
    """Which layers were in train mode. The check may come after the switch to validation."""
    batches: list[MicroBatch] = field(default_factory=list)
    readings: list[tuple[str, list[str], Tensor]] = field(default_factory=list)
    """What was measured, the tensors' names, and for each a number that is finite if it is."""

    def is_sound(self) -> Tensor:
        return torch.cat([values for *_, values in self.readings]).isfinite().all()

    def first_fault(self) -> tuple[str, str]:
        return next(
            (what, name)
            for what, names, values in self.readings
            for name, fine in zip(names, values.isfinite().tolist(), strict=True)
            if not fine
        )


class NonFiniteGuard(Callback):
    """Reads the loss, gradients and weights at every step, and leaves the readings on the device.

    The host checks them every `every_n_steps`, and before anything is validated or saved. On a CPU,
    checking every step is free and stops before the update. Otherwise a `StepBackup` keeps the
    faulty step's weights and batch until the next check.
    """

    def __init__(self, every_n_steps: int, world: World, investigator: Investigator) -> None:
        self.every_n_steps, self.world, self.investigator = every_n_steps, world, investigator
        self._steps: list[StepReadings] = []
        self._open: StepReadings | None = None
        self._weights: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}
        self._layers: list[nn.Module] = []
        self._backup: StepBackup | None = None
        self._scaler_handles_overflow = False
        self._skipped_steps = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._layers:  # only now has a resumed run all its state
            if trainer.global_step == 0 and any(map(is_lazy, pl_module.parameters())):
                return  # the first step gives such layers their weights
            self._start(trainer, pl_module)
        if self._open is None:
            modes = [layer.training for layer in self._layers]
            self._open = StepReadings(trainer.global_step + 1, modes)
            self._steps.append(self._open)
        if self._backup:
            batch = self._backup.keep_batch(batch, slot=len(self._open.batches))
        indices = getattr(training_loader(trainer), "latest", None)
        self._open.batches.append(MicroBatch(batch, batch_idx, indices))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._scaler_handles_overflow and self._open:  # only a NaN sample is a fault
            batch = self._open.batches[-1].batch
            spoiled = [t.isnan().any().to(loss.device) for _, t in floats_in(batch)]
            loss = loss.where(torch.stack(spoiled).any(), 0) if spoiled else torch.zeros_like(loss)
        self._read("loss", {"the loss": loss.detach()})

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not self._scaler_handles_overflow:
            gradients = {name: g for p, name in self._names.items() if (g := p.grad) is not None}
            self._read("gradient", gradients)
        if self._backup is None:
            self._check(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = self._open
        if step is None or (step.batches[-1].batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        self._close(step)
        if len(self._steps) >= self.every_n_steps:
            self._check(trainer)
            self._poll_scaler(trainer)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        if self._open:  # a validation or the epoch's end may cut a step's micro-batches short
            self._close(self._open)
        if self._steps:
            self._check(trainer)
            self._poll_scaler(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self.on_validation_start(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        self._check(trainer)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        self._layers = list(module.modules())
        optimized = {p for p in parameters_in(*trainer.optimizers) if not is_lazy(p)}
        self._names = {p: name for name, p in module.named_parameters() if p in optimized}
        buffers = {  # a buffer that starts out infinite is a mask
            name: buffer
            for name, buffer in module.named_buffers()
            if buffer.is_floating_point() and not buffer.is_meta and buffer.isfinite().all()
        }
        watched = {name: p for p, name in self._names.items()} | buffers
        self._weights = {name: local(tensor.detach()) for name, tensor in watched.items()}
        if self.every_n_steps > 1 and self._names:
            self._backup = StepBackup(list(self._weights.values()), next(iter(self._names)).device)
        self._skipped_steps = getattr(trainer.precision_plugin, "skipped_steps", 0)
        self._poll_scaler(trainer)

    def _read(self, what: str, tensors: dict[str, Tensor]) -> None:
        if self._open and tensors:
            with torch.no_grad():
                values = _readings(list(map(local, tensors.values())))
            self._open.readings.append((what, list(tensors), values))

    def _close(self, step: StepReadings) -> None:
        self._read("weight", self._weights)
        self._open = None
        if self._backup:
            self._backup.end_step(step.is_sound())

    def _check(self, trainer: Trainer) -> None:
        """The only place where the host waits for the device. Every rank comes here together."""
        if not self._steps:
            return
        faulty = None
        if self._backup is None or self._backup.frozen:
            faulty = next((s for s in self._steps if s.readings and not s.is_sound()), None)
        first = -self.world.all_max(-(faulty.number if faulty else NO_STEP))[0]
        if first != NO_STEP:
            self._stop(trainer, next(step for step in self._steps if step.number == first), faulty)
        self._steps = [self._open] if self._open else []
        if self._backup:
            self._backup.forget_batches()

    def _stop(self, trainer: Trainer, step: StepReadings, faulty: StepReadings | None) -> None:
        self._steps, self._open = [], None  # the investigation runs the step again
        if self._backup:
            self._backup.put_weights_back()
        for layer, training in zip(self._layers, step.modes, strict=True):
            layer.training = training
        fault = step.first_fault() if step is faulty else None
        self.investigator.stop(trainer, Incident(step.number, step.batches, fault))

    def _poll_scaler(self, trainer: Trainer) -> None:
        """Leave overflows to the loss scaler, until it skips steps at its lowest scale."""
        if isinstance(plugin := trainer.precision_plugin, MixedPrecision):
            can_back_off = plugin.scaler.get_scale() > plugin.scaling.min_scale
            self._scaler_handles_overflow = (
                can_back_off or plugin.skipped_steps == self._skipped_steps
            )
            self._skipped_steps = plugin.skipped_steps
        elif trainer.scaler:  # the stock one has no lowest scale
            self._scaler_handles_overflow = trainer.scaler.get_scale() >= 1


def _readings(tensors: list[Tensor]) -> Tensor:
    """For each tensor, a number that is finite just if all its values are. A sum could overflow."""
    if all(tensor.is_cuda and tensor.numel() and not tensor.is_sparse for tensor in tensors):
        return torch.stack(norms(tensors, math.inf))  # one kernel does the whole list
    return torch.stack([tensor.mul(0).sum() for tensor in tensors])  # 0 times infinity is NaN


class StepBackup:
    """Copies of the latest weights and batch. A flag on the device freezes them at a fault."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self.frozen = torch.zeros((), dtype=torch.bool, device=device)
        # Flatten in memory order, so that channels-last weights need no reordering.
        self._weights = [weight.as_strided((weight.numel(),), (1,)) for weight in weights]
        self._kept_weights = torch.cat(self._weights)
        self._batches: dict[Hashable, Tensor] = {}

    def keep_batch(self, batch: Any, slot: int) -> Any:
        places = count()
        return apply_to_collection(batch, Tensor, lambda t: self._keep(t, (slot, next(places))))

    def end_step(self, is_sound: Tensor) -> None:
        self.frozen |= ~is_sound
        kept = self._kept_weights
        torch.where(self.frozen, kept, torch.cat(self._weights), out=kept)

    def forget_batches(self) -> None:
        self._batches.clear()

    def put_weights_back(self) -> None:
        sizes = [len(weight) for weight in self._weights]
        for weight, kept in zip(self._weights, self._kept_weights.split(sizes), strict=True):
            weight.copy_(kept)

    def _keep(self, tensor: Tensor, place: Hashable) -> Tensor:
        if tensor.device != self.frozen.device or tensor.layout != torch.strided:
            return tensor
        key = (place, tensor.shape, tensor.dtype)
        if (kept := self._batches.get(key)) is None:
            return self._batches.setdefault(key, tensor.detach().clone())
        return torch.where(self.frozen, kept, tensor.detach(), out=kept)
