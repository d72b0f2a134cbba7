"""Running a module's own steps outside the Trainer's loop."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from onward.engine.checkpoint.snapshot import tensors_in


def training_loss(module: LightningModule, batch: Any, batch_idx: int = 0) -> Tensor | None:
    with torch.enable_grad():
        output = run_step(module, "training_step", batch, batch_idx)
    return output.get("loss") if isinstance(output, dict) else output


def run_step(module: LightningModule, name: str, batch: Any, batch_idx: int = 0) -> Any:
    """Through the run's strategy, uncompiled so that hooks see every layer, and logging nothing."""
    arguments = (batch, batch_idx, 0)[: len(inspect.signature(getattr(module, name)).parameters)]
    vars(module)["log"] = lambda *_, **__: None
    try:
        with torch.compiler.set_stance("force_eager"):
            return getattr(module.trainer.strategy, name)(*arguments)
    finally:
        del vars(module)["log"]


def floats_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((where, t) for where, t in tensors_in(value) if t.is_floating_point() and t.numel())


def layer_names(module: nn.Module) -> dict[nn.Module, str]:
    return {
        layer: f"{name} ({type(layer).__name__})" if name else type(layer).__name__
        for name, layer in module.named_modules()
        if not isinstance(layer, torch.jit.ScriptModule)  # which takes no hooks
    }
