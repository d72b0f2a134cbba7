"""The learning-rate range test: train at a rising rate, and see where the loss turns."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.engine.hardware.world import World

RATES = np.geomspace(1e-6, 10, 71).tolist()  # ten steps to a factor of ten
QUIET_STEPS = 10  # these rates move nothing, so their losses show the noise between batches
WINDOW = 5
MARGIN = 10  # the loss turns well after the rate has become too high for a whole run


class LrFinder(Callback):
    """For a throwaway model whose optimizer was made with `RATES[0]`. Groups keep their shares."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.losses: list[float] = []
        self._loss, self._step = 0.0, 0
        self._shares: dict[Optimizer, list[float]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._shares = {
            optimizer: [
                float(g.get("initial_lr", g["lr"])) / RATES[0] for g in optimizer.param_groups
            ]
            for optimizer in trainer.optimizers
            if optimizer.defaults.get("lr") == RATES[0]
        }
        if not self._shares:
            raise UserError(
                "optimizer.lr=auto cannot reach this model, which makes its own optimizer.",
                "Give the module an `optimizer` argument, and call it in configure_optimizers.",
            )
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # there is no validation for a plateau to watch

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._loss += loss.item() / (scaler.get_scale() if scaler else 1)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        shares = self._shares.get(optimizer, [])
        for group, share in zip(optimizer.param_groups, shares, strict=False):
            group["lr"] = share * RATES[len(self.losses)]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step != self._step:
            self.losses.append(sum(self.world.all_gather(self._loss)) / self.world.size)
            self._loss, self._step = 0.0, trainer.global_step
            trainer.should_stop = len(self.losses) == len(RATES) or has_diverged(self.losses)


def has_diverged(losses: list[float]) -> bool:
    if not math.isfinite(losses[-1]):
        return True
    quiet = losses[:QUIET_STEPS]
    ceiling = np.mean(quiet) + abs(np.mean(quiet)) + 4 * np.std(quiet)
    return len(losses) > QUIET_STEPS and bool(min(losses[-2:]) > ceiling)


def choose_rate(losses: list[float]) -> float:
    """A tenth of the highest rate at which the loss is still at its lowest, give or take noise."""
    curve = smoothed(losses)
    if len(curve) <= QUIET_STEPS:
        raise UserError(
            f"The range test got only {len(curve)} finite losses, at rates too low to be at fault.",
            "Run `onward doctor` with the same settings, or give optimizer.lr a number.",
        )
    noise = np.std(losses[:QUIET_STEPS]) / math.sqrt(WINDOW)
    turn = np.flatnonzero(curve <= curve.min() + noise)[-1]
    return float(f"{RATES[turn] / MARGIN:.2g}")


def smoothed(losses: list[float]) -> np.ndarray:
    finite, reach = [loss for loss in losses if math.isfinite(loss)], WINDOW // 2
    windows = (finite[max(0, step - reach) : step + reach + 1] for step in range(len(finite)))
    return np.array([np.mean(window) for window in windows])


def plot(losses: list[float], chosen: float, path: Path) -> None:
    from matplotlib.figure import Figure

    curve, figure = smoothed(losses), Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(RATES[: len(losses)], losses, ".", color="0.7", label="one step")
    axes.plot(RATES[: len(curve)], curve, label=f"mean of {WINDOW}")
    axes.axvline(chosen, color="C1", linestyle="--", label=f"chosen: {chosen:g}")
    low, start = min(losses[: len(curve)]), max(losses[:QUIET_STEPS])
    span = start - low or 1.0
    axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    axes.set_ylim(low - span / 10, start + span)  # cut off the divergence, which dwarfs the rest
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120)
