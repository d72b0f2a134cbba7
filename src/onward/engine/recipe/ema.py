"""An exponential moving average of the weights."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from onward.engine.errors import UserError
from onward.engine.hardware.sharding import local, placed_like
from onward.engine.torch_internals import lerp_all


class WeightEma(Callback):
    """Validation, and a checkpoint's `state_dict`, use the average.

    The live weights are saved beside it as `current_model_state`, as Lightning's own averaging
    callback does. Early on the decay is lower, so that a short run forgets its starting weights.
    The average has 32 bits at least: in half precision its small steps would be rounded away.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise UserError(
                f"The EMA decay is {decay}.", "Use a number from 0 to below 1, like 0.999."
            )
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}
        self._live: dict[str, torch.Tensor] = {}
        self._step, self._has_started = 0, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_started = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._has_started = trainer.global_step, True
        saved = self.average
        self.average = {
            name: _widened(weight).clone().copy_(placed_like(weight, saved.get(name, weight)))
            for name, weight in _weights(pl_module).items()
        }

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        decay = min(self.decay, (1 + self._step) / (10 + self._step))
        # lerp leaves a weight that equals its average exactly as it is, so frozen stays frozen.
        live = [_widened(local(weight)) for weight in _weights(pl_module).values()]
        lerp_all([local(mean) for mean in self.average.values()], live, 1 - decay)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            for name, weight in _weights(pl_module).items():
                self._live[name] = weight.clone()
                weight.copy_(self.average[name])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights = _weights(pl_module)
        while self._live:
            name, live = self._live.popitem()
            weights[name].copy_(live)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        live = checkpoint["current_model_state"] = checkpoint["state_dict"]
        tensors = pl_module.state_dict(keep_vars=True)  # tied weights are one object in this
        by_tensor = {id(tensors[name]): mean for name, mean in self.average.items()}
        checkpoint["state_dict"] = {
            name: by_tensor.get(id(tensors.get(name)), value) for name, value in live.items()
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._has_started:  # a resume calls this hook again, after the opening hooks
            self.average = checkpoint["state_dict"]


def _widened(weight: torch.Tensor) -> torch.Tensor:
    return weight.float() if weight.itemsize < 4 else weight


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Floating-point parameters and saved buffers; a tied one under its first name only."""
    unique = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return {
        name: weight
        for name, weight in module.state_dict().items()
        if name in unique and weight.is_floating_point()
    }
