"""`cuda_graph=true`: the call of `forward` in a training step is replayed, backward pass too."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from onward.engine.hardware.capture import Capture, Passes, as_cuda_graphs
from onward.engine.hardware.strategies import ResumableFSDP

log = logging.getLogger(__name__)
KEPT = 2  # a full batch and an epoch's last; each holds the memory of a step
MOST_CAPTURES_AN_EPOCH = 3


class GraphReplay(Callback):
    """Stands in for `forward` for one call a batch. At any obstacle it says so, and steps aside."""

    def __init__(self, capture: Capture = as_cuda_graphs) -> None:
        self.capture, self.is_on, self.replays = capture, True, 0
        self._passes: dict[Hashable, Passes] = {}
        self._settings: _Settings | None = None
        self._captures = 0
        self._is_waiting = self._is_lent = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = pl_module
        # Otherwise a step's gradients are dropped before the next replay writes over them.
        self._keeps_gradients = trainer.accumulate_grad_batches > 1 or any(
            is_overridden(hook, pl_module) for hook in ("optimizer_zero_grad", "optimizer_step")
        )
        if self.capture is as_cuda_graphs and pl_module.device.type != "cuda":
            self._give_up(f"the device is {pl_module.device.type}")
        elif isinstance(trainer.strategy, ResumableFSDP):
            self._give_up("FSDP gathers the weights at every step")
        elif not pl_module.automatic_optimization:
            self._give_up("the module optimizes manually")

    def on_train_epoch_start(self, *_: Any) -> None:
        self._captures = 0

    def on_train_batch_start(self, *_: Any) -> None:
        if self.is_on:
            self._own_forward = vars(self._module).get("forward")
            vars(self._module)["forward"], self._is_waiting = self._forward, True

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._is_waiting:
            self._give_up("training_step does not call self(inputs)")
        if self._is_lent and self._keeps_gradients:
            self._borrowers = [p for p in pl_module.parameters() if p.grad is None]

    def on_after_backward(self, *_: Any) -> None:
        """A parameter that had no gradient now holds the recording's own memory."""
        if self._is_lent and self._keeps_gradients:
            for parameter in self._borrowers:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()
        self._is_lent = False

    def on_train_batch_end(self, *_: Any) -> None:
        self._step_aside()

    def on_exception(self, *_: Any) -> None:
        self._step_aside()

    def on_train_end(self, *_: Any) -> None:
        self._passes.clear()

    def _step_aside(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            del vars(self._module)["forward"]
            if self._own_forward:
                vars(self._module)["forward"] = self._own_forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._step_aside()
        is_plain = len(args) == 1 and isinstance(args[0], Tensor) and not args[0].requires_grad
        if kwargs or not is_plain or not torch.is_grad_enabled():
            self._give_up("forward is not given one tensor of data, with gradients on")
        elif passes := self._passes_for(args[0]):
            self.replays, self._is_lent = self.replays + 1, True
            return passes(args[0])
        return self._module.forward(*args, **kwargs)

    def _passes_for(self, inputs: Tensor) -> Passes | None:
        change = self._settings and self._settings.change()
        if change or not self._settings:
            self._passes.clear()
        key = inputs.shape, inputs.stride(), inputs.dtype
        if key in self._passes:
            return self._passes[key]
        self._captures += 1
        if self._captures > MOST_CAPTURES_AN_EPOCH:
            self._give_up(f"{change or 'the shape of the batch'} keeps changing")
            return None
        if len(self._passes) == KEPT:
            del self._passes[next(iter(self._passes))]
        try:
            self._passes[key] = Passes(self._module, inputs, self.capture)
        except Exception as error:  # eager passes either work, or fail with the real cause
            log.debug("The capture failed.", exc_info=True)
            self._give_up(str(error).partition("\n")[0].rstrip(".") or type(error).__name__)
            return None
        self._settings = _Settings(self._module)
        level = logging.DEBUG if self.replays else logging.INFO
        log.log(level, "The network's passes are captured, and match eager ones bit for bit.")
        return self._passes[key]

    def _give_up(self, reason: str) -> None:
        self._step_aside()
        self._passes.clear()
        self.is_on = False
        log.warning("cuda_graph is not used: %s. Training goes on eagerly.", reason)


class _Settings:
    """What a recording takes as fixed: the layers' modes and numbers, and which tensors train."""

    def __init__(self, module: nn.Module) -> None:
        layers = [(n, m) for n, m in module.named_modules() if not isinstance(m, Metric)]
        self._places = [
            (f"{path}.{name}".lstrip("."), vars(layer), name)
            for path, layer in layers
            for name, value in vars(layer).items()
            if isinstance(value, int | float) and not name.startswith("_")
        ]
        self._parameters = list(module.parameters())
        self._numbers, self._tensors = self._numbers_now(), self._tensors_now()

    def change(self) -> str | None:
        if (now := self._numbers_now()) != self._numbers:
            pairs = zip(self._places, self._numbers, now, strict=True)
            return next(place[0] for place, was, value in pairs if was != value)
        return "what trains" if self._tensors_now() != self._tensors else None

    def _numbers_now(self) -> list[Any]:
        return [attributes.get(name) for _, attributes, name in self._places]

    def _tensors_now(self) -> list[int]:
        return [p.data_ptr() + p.requires_grad for p in self._parameters]
