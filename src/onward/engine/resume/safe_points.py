"""The moments at which a run may be saved or stopped."""

import math
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer

from onward.engine.checkpoint.checkpointer import Checkpointer
from onward.engine.hardware.team import Team
from onward.engine.resume.signals import Stopped, stop_request


class SafePoints(Callback):
    """Saves and stops just before the first batch of an optimizer step.

    By then validation, schedulers and EMA have all finished with the step before, and no gradient
    is half accumulated. This is a callback of its own because Lightning runs checkpoint callbacks
    last, after other callbacks have begun on the next batch.
    """

    def __init__(self, checkpointer: Checkpointer, team: Team, deadline: float = math.inf) -> None:
        self.checkpointer, self.team, self.deadline = checkpointer, team, deadline
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        # Ranks get signals at different moments and read different clocks, so they confer.
        signal_number, time_is_up, is_due = self.team.highest(
            stop_request.signal_number,
            time.time() >= self.deadline,
            self.team.is_first and self.checkpointer.is_due(trainer, batch_idx),
        )
        if signal_number or time_is_up or is_due:
            self.checkpointer.save(trainer)
        if signal_number or time_is_up:
            self.checkpointer.wait()
            self.team.wait()  # a launcher ends every rank as soon as one has left
            raise Stopped(signal_number)
