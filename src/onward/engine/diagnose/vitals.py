"""Logs the learning rate, the gradient norm and the loss scale with the step's other metrics."""

import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from onward.engine.hardware.precision import MixedPrecision
from onward.engine.hardware.sharding import whole
from onward.engine.resume.lightning_internals import is_due_for_logging
from onward.engine.resume.optimizer_state import parameters_in


class Vitals(Callback):
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Gradients are unscaled by now, and not yet clipped."""
        if optimizer is not trainer.optimizers[0] or not is_due_for_logging(trainer):
            return
        gradients = [p.grad for p in parameters_in(optimizer) if p.grad is not None]
        pl_module.log("lr", max(float(group["lr"]) for group in optimizer.param_groups))
        pl_module.log("grad_norm", whole(torch.nn.utils.get_total_norm(gradients)))
        if isinstance(plugin := trainer.precision_plugin, MixedPrecision):
            pl_module.log("loss_scale", plugin.scaler.get_scale())
            pl_module.log("skipped_steps", float(plugin.skipped_steps))  # before this one
