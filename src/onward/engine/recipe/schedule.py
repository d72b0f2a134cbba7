"""Learning rates as a function of (settings, step), so that a resume obeys changed settings."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.engine.errors import UserError, require_logged
from onward.engine.resume.lightning_internals import steps_per_epoch


class Schedule(LRScheduler):
    """A constant rate after a linear warm-up. Subclasses give the rest of the run a shape.

    Step it after every optimizer step. `warmup` is a share of the whole run.
    """

    needs_length = False

    def __init__(self, optimizer: Optimizer, trainer: Trainer, warmup: float = 0.0) -> None:
        self.total_steps = trainer.estimated_stepping_batches
        if not 0 < self.total_steps < math.inf:
            if self.needs_length or warmup:
                raise UserError(
                    "The scheduler needs the run's length, and this run has no known end.",
                    "Set trainer.max_steps, or use scheduler=constant scheduler.warmup=0.",
                )
            self.total_steps = math.inf
        self.warmup_steps = round(warmup * self.total_steps) if warmup else 0
        self.steps_per_epoch = steps_per_epoch(trainer)
        self.counts_epochs = self.total_steps != trainer.max_steps
        super().__init__(optimizer)

    def shape(self, progress: float) -> float:
        """The share of the full rate, as the steps after warm-up go from 0 to 1."""
        return 1.0

    def rise(self, progress: float) -> float:
        return progress

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.rise((step + 1) / (self.warmup_steps + 1))
        length = max(1, self.total_steps - self.warmup_steps)
        return self.shape(min(1.0, (step - self.warmup_steps) / length))

    def get_lr(self) -> list[float | Tensor]:
        factor = self.factor(self.last_epoch)
        return [rate * factor for rate in self.base_lrs] + [
            group["initial_lr"] * factor if "initial_lr" in group else group["lr"]
            for group in self._added_groups()
        ]

    def step(self, epoch: int | None = None) -> None:
        """A group that a callback has added follows the schedule from the rate that it has."""
        for group in self._added_groups():
            group.setdefault("initial_lr", group["lr"] / (self.factor(self.last_epoch) or 1))
        super().step(epoch)

    def get_last_lr(self) -> list[float | Tensor]:
        return self.get_lr()

    def apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "steps_per_epoch": self.steps_per_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        stretch = self.steps_per_epoch / state_dict.get("steps_per_epoch", self.steps_per_epoch)
        if self.counts_epochs and 0 < stretch < math.inf:
            # With another batch size, the same point of the run has another step number.
            self.last_epoch = round(self.last_epoch * stretch)
        self.apply()

    def _added_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups[len(self.base_lrs) :]


class Cosine(Schedule):
    needs_length = True

    def __init__(
        self, optimizer: Optimizer, trainer: Trainer, warmup: float = 0.0, floor: float = 0.0
    ) -> None:
        self.floor = floor
        super().__init__(optimizer, trainer, warmup)

    def shape(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


class OneCycle(Cosine):
    """Half a cosine up from a 25th of the rate, and half a cosine down. Momentum stays as it is."""

    def rise(self, progress: float) -> float:
        return 0.04 + 0.96 * (1 - math.cos(math.pi * progress)) / 2


class Step(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        trainer: Trainer,
        every_n_epochs: int,
        gamma: float,
        warmup: float = 0.0,
    ) -> None:
        self.every_n_epochs, self.gamma = every_n_epochs, gamma
        super().__init__(optimizer, trainer, warmup)

    def factor(self, step: int) -> float:
        drops = step // (self.every_n_epochs * self.steps_per_epoch)
        return super().factor(step) * self.gamma**drops


class Plateau(Schedule):
    """Multiplies the rate by `gamma` after more than `patience` validations without a new best."""

    def __init__(
        self,
        optimizer: Optimizer,
        trainer: Trainer,
        monitor: str,
        mode: str,
        patience: int,
        gamma: float,
        warmup: float = 0.0,
    ) -> None:
        self.monitor, self.sign = monitor, 1 if mode == "min" else -1
        self.patience, self.gamma = patience, gamma
        self.history = {"scale": 1.0, "best": math.inf, "waited": 0}
        super().__init__(optimizer, trainer, warmup)

    def factor(self, step: int) -> float:
        return super().factor(step) * self.history["scale"]

    def observe(self, score: float) -> None:
        history = self.history
        history["waited"] = 0 if self.sign * score < history["best"] else history["waited"] + 1
        history["best"] = min(history["best"], self.sign * score)
        if history["waited"] > self.patience:
            history.update(scale=history["scale"] * self.gamma, waited=0)
            self.apply()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.history

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = {key: state_dict.get(key, value) for key, value in self.history.items()}
        super().load_state_dict(state_dict)


class PlateauWatch(Callback):
    """Tells each `Plateau` of every validation, at whatever interval those run."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for config in [] if trainer.sanity_checking else trainer.lr_scheduler_configs:
            if isinstance(plateau := config.scheduler, Plateau):
                require_logged("scheduler.monitor", plateau.monitor, trainer.callback_metrics)
                plateau.observe(float(trainer.callback_metrics[plateau.monitor]))
