"""Changes to a run's ends: a validation before its first step or after its last; an early end."""

import math
import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from onward.engine.hardware.world import World
from onward.engine.resume import lightning_internals
from onward.engine.resume.seeding import RandomState


class ValidateFirst(Callback):
    """Scores a new run's starting weights, so that they are a candidate for the best checkpoint."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By this hook every callback has started."""
        if trainer.global_step == 0 and trainer.enable_validation:
            state = RandomState.now()  # a resume does not come this way
            lightning_internals.validate_now(trainer)
            state.restore()


class ValidateLast(Callback):
    """Scores the final weights, wherever the validation interval falls."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        is_last = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or trainer.global_step == trainer.max_steps:
            lightning_internals.validate_after_this_batch(trainer)


class EndStep(Callback):
    """Finishes the run at `step`, or at the last one that leaves time to validate by `deadline`.

    The schedule stays that of the whole run. `record` is given a step that the clock chose.
    """

    def __init__(
        self, world: World, step: int | None, deadline: float, record: Callable[[int], None]
    ) -> None:
        self.world, self.step, self.deadline, self.record = world, step, deadline, record
        self._validation_seconds = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen, self._since = trainer.global_step, time.time()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.time()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_seconds, self._since = time.time() - self._since, time.time()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, now = trainer.global_step, time.time()
        if step == self._seen:
            return
        next_end = now + (now - self._since) + self._validation_seconds
        self._seen, self._since = step, now
        if self.step is None and self.world.all_max(next_end >= self.deadline)[0]:
            if step >= trainer.estimated_stepping_batches:
                return
            self.record(step)
            self.step = step
        if step >= (self.step or math.inf):
            lightning_internals.stop_after_this_batch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == self.step:
            trainer.should_stop = False  # or a resume would take it for early stopping
