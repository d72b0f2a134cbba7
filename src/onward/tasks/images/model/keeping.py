"""Storing with a checkpoint what held-out images have taught about its weights."""

import math
from typing import Any

import torch
from lightning import Callback, Trainer

from onward.engine.checkpoint.format import KEY, LEARNT
from onward.tasks.images.objectives import Objective


class Keeper(Callback):
    """Only the checkpoint of the same step gets `kept`, as it would mislead about other weights."""

    def __init__(self) -> None:
        self.kept: dict[int, dict[str, Any]] = {}

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if kept := self.kept.get(trainer.global_step):
            ours = checkpoint.setdefault(KEY, {})
            ours[LEARNT] = ours.get(LEARNT, {}) | kept

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self.kept = {checkpoint["global_step"]: checkpoint[KEY].get(LEARNT, {})}


class DecisionKeeper(Keeper):
    """Keeps each validation's calibration and thresholds. A run on all folds has them `at_end`."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.at_end: dict[str, Any] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:  # its one batch may hold one class, which gives no AUROC
            if "val/ap" in trainer.callback_metrics:
                trainer.callback_metrics.setdefault("val/auroc", torch.tensor(math.nan))
        elif decision := self.objective.decision:
            self.kept = {trainer.global_step: {"decision": decision}}

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.at_end:
            self.kept = {trainer.global_step: self.at_end}
