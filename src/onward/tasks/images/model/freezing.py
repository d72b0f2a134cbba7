"""Carries out a fine-tuning plan. What is frozen follows from the epoch, so nothing is saved."""

import logging
import math
from itertools import groupby
from typing import Any

from lightning import Callback, Trainer

from onward.engine.console import table
from onward.engine.run import note_event
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.plan import HEAD, Plan

log = logging.getLogger(__name__)


class Freezing(Callback):
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # DDP averages only the gradients of what is trainable at the moment it wraps the model.
        pl_module.plan.apply(pl_module.network, math.inf)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.plan.apply(pl_module.network, trainer.current_epoch)
        self.shown = trainer.current_epoch
        self._show(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        epoch = trainer.current_epoch
        if batch_idx > 0 or epoch not in pl_module.plan.changes():
            return
        pl_module.plan.apply(pl_module.network, epoch)
        new = [name for name, start in pl_module.plan.starts.items() if start == epoch]
        order = [layer.name for layer in divide(pl_module.network.backbone)]
        note_event(trainer, "unfreeze", f"Unfroze {_span(sorted(new, key=order.index))}")
        if epoch != self.shown:
            self._show(trainer, pl_module)

    def _show(self, trainer: Trainer, module: Any) -> None:
        rate = trainer.optimizers[0].defaults["lr"]
        rows = group_rows(module.plan, module.network, trainer.current_epoch, rate)
        headers = ["layers", "trainable", "frozen", "peak rate"]
        log.info("Training from step %d:\n%s", trainer.global_step, table(headers, rows))


def group_rows(plan: Plan, network: Network, epoch: int, rate: float) -> list[list[str]]:
    """One row for each run of neighbouring layers that train, or that do not."""
    tensors = {layer.name: layer.parameters() for layer in divide(network.backbone)}
    names = [name for name in tensors if tensors[name]]
    runs = [list(run) for _, run in groupby(names, plan.layers_training(epoch).__contains__)]
    tensors[HEAD] = list(network.head.parameters())
    shares = plan.shares(network)
    rows = []
    for run in [*runs, [HEAD]]:
        trainable = sum(p.numel() for name in run for p in tensors[name] if p.requires_grad)
        frozen = sum(p.numel() for name in run for p in tensors[name]) - trainable
        rates = _span([f"{rate * shares[name]:.2g}" for name in run]) if trainable else "-"
        rows.append([_span(run), f"{trainable:,}", f"{frozen:,}", rates])
    return rows


def _span(items: list[str]) -> str:
    return items[0] if items[0] == items[-1] else f"{items[0]} to {items[-1]}"
