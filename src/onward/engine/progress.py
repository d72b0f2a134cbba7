"""What a run shows as it goes: one bar, a line for each validation, and its vitals."""

import logging
import math
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from onward.engine.console import SECONDS_BETWEEN_LINES, Bar, has_terminal
from onward.engine.hardware.precision import MixedPrecision, gradient_norm
from onward.engine.hardware.sharding import whole
from onward.engine.resume.lightning_internals import is_due_for_logging, is_logged_by_module
from onward.engine.resume.optimizer_state import parameters_in
from onward.engine.text import duration, figures

log = logging.getLogger(__name__)


class Progress(Callback):
    """Without a terminal, it logs plain lines instead of the bar."""

    def __init__(self, monitor: str, show_bar: bool = True) -> None:
        self.monitor, self.show_bar = monitor, show_bar
        self._bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = self._logged_at = time.monotonic()
        self._first_share: float | None = None
        self._share = 0.0
        if trainer.progress_bar_callback:  # the user's own takes its place
            self.show_bar = False
        if self.show_bar and trainer.is_global_zero and has_terminal():
            self._bar = Bar()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._share = _share_done(trainer, batch_idx + 1)
        if self._first_share is None:  # the first batch is slow, so time is counted from its end
            self._first_share, self._started = self._share, time.monotonic()
        if self._bar:
            self._bar.draw(self._share, self._status(trainer))
        elif self.show_bar and time.monotonic() - self._logged_at > SECONDS_BETWEEN_LINES:
            self._log(trainer, "")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            logged = trainer.callback_metrics
            shown = dict.fromkeys(
                ("val/loss", self.monitor, *trainer.progress_bar_metrics, "train/loss")
            )
            values = {name: float(logged[name]) for name in shown if name in logged}
            self._log(trainer, figures(values))

    def on_train_end(self, *_: Any) -> None:
        if self._bar:
            self._bar.close()
        self._bar = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _log(self, trainer: Trainer, metrics: str) -> None:
        log.info("%s", f"{self._status(trainer)}  {metrics}".rstrip())
        self._logged_at = time.monotonic()

    def _status(self, trainer: Trainer) -> str:
        of_epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        status = f"epoch {trainer.current_epoch + 1}{of_epochs}  step {trainer.global_step}"
        if (gained := self._share - (self._first_share or 0)) > 0:
            left = (time.monotonic() - self._started) / gained * (1 - self._share)
            status += f"  {duration(left)} left"
        return status


def _share_done(trainer: Trainer, batches: int) -> float:
    epochs = trainer.current_epoch + batches / trainer.num_training_batches
    limits = ((epochs, trainer.max_epochs or -1), (trainer.global_step, trainer.max_steps))
    return min(1.0, max(done / (limit if limit > 0 else math.inf) for done, limit in limits))


class Vitals(Callback):
    """Logs the learning rate, gradient norm and loss scale with the step's other metrics."""

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Gradients are unscaled by now, and not yet clipped."""
        if optimizer is not trainer.optimizers[0] or not is_due_for_logging(trainer):
            return
        gradients = [p.grad for p in parameters_in(optimizer) if p.grad is not None]
        vitals: dict[str, Any] = {
            "lr": max(float(group["lr"]) for group in optimizer.param_groups),
            "grad_norm": whole(gradient_norm(gradients)),
        }
        for name, value in vitals.items():
            if not is_logged_by_module(trainer, name):
                pl_module.log(name, value)
        if isinstance(plugin := trainer.precision_plugin, MixedPrecision):
            pl_module.log("loss_scale", plugin.scaler.get_scale())
            pl_module.log("skipped_steps", float(plugin.skipped_steps))  # before this one
