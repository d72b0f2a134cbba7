"""The callback that shortens a drill's runs, notes each step, and kills them."""

import math
import time
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from onward.drill.course import Course, Save
from onward.engine.checkpoint.checkpointer import Checkpointer
from onward.engine.checkpoint.compare import keep_fingerprint
from onward.engine.resume.lightning_internals import training_loaders
from onward.engine.resume.signals import kill_self
from onward.engine.run import Run

EPOCHS_IF_UNKNOWN = 3


class Drill(Callback):
    """Epochs get shorter, but not fewer: schedules and callbacks count on `max_epochs`.

    The first run ends itself after `steps`, once it is through `epochs` or its `seconds` are over.
    The others end at its `cut_at`, and die one batch after saving each of `kills`.
    """

    def __init__(
        self,
        steps: int,
        epochs: int,
        seconds: float = math.inf,
        kills: list[int] | None = None,
        cut_at: int | None = None,
    ) -> None:
        self.steps, self.epochs, self.seconds = steps, epochs, seconds
        self.kills, self.cut_at = kills, cut_at
        self.course, self._is_doomed = Course(), False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run, self._own_limit = Run(Path(trainer.default_root_dir)), trainer.limit_train_batches
        self._max_epochs = _limit(trainer.max_epochs)  # before a callback adds one, as SWA does
        known = self._max_epochs if self._max_epochs < math.inf else EPOCHS_IF_UNKNOWN
        steps = max(2, math.ceil(self.steps / min(self.epochs, known)))
        self._accumulation = trainer.accumulate_grad_batches
        if isinstance(self._own_limit, float) or steps * self._accumulation < self._own_limit:
            trainer.limit_train_batches = steps * self._accumulation
        for number, saver in enumerate(trainer.checkpoint_callbacks):
            if not isinstance(saver, ModelCheckpoint) or not saver.dirpath:
                continue
            # A folder of the user's would get the drill's files, and both runs would share it.
            if not Path(saver.dirpath).is_relative_to(self.run.folder):
                saver.dirpath = str(self.run.folder / f"checkpoints-{number}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._began = trainer.global_step, time.monotonic()
        self._whole_epoch = self._steps_of_a_whole_epoch(trainer)
        if (short := trainer.num_training_batches // self._accumulation) < self._whole_epoch:
            self.course.cut_epochs_to = int(short)
        kinds = map(type, trainer.callbacks)  # type: ignore[attr-defined]
        ours = ("onward.engine.", "onward.drill.")
        self.course.callbacks = [k.__name__ for k in kinds if not k.__module__.startswith(ours)]
        self.course.processes = trainer.world_size

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """SafePoints has just saved, if the last batch took a step."""
        step, course = trainer.global_step, self.course
        if trainer.is_global_zero and step != self._step:
            self._count_step(trainer)
            next(c for c in trainer.checkpoint_callbacks if isinstance(c, Checkpointer)).wait()
            keep_fingerprint(self.run, step)
            if self._ends_here(trainer):
                course.cut_at = step
                course.write(self.run.folder)
                kill_self()  # the real run calls no closing hook here
            course.saves.append(Save(step, trainer.current_epoch, batch_idx == 0))
            self._is_doomed = step in (self.kills or ())
        course.epochs = trainer.current_epoch + 1

    def on_train_batch_end(self, *_: Any) -> None:
        if self._is_doomed:
            kill_self()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            if trainer.global_step != self._step:
                self._count_step(trainer)
            self.course.stopped_early = trainer.should_stop
            self.course.write(self.run.folder)

    def _count_step(self, trainer: Trainer) -> None:
        """Also measures the configured run: `max_steps` counts each optimizer's steps."""
        course, self._step = self.course, trainer.global_step
        course.steps += 1
        most = _limit(trainer.max_steps) * course.steps / trainer.global_step
        epochs = most / self._whole_epoch if self._whole_epoch < math.inf else math.inf
        course.run_epochs = _whole(min(self._max_epochs, epochs))
        course.run_steps = _whole(min(self._max_epochs * self._whole_epoch, most))

    def _ends_here(self, trainer: Trainer) -> bool:
        if self.kills is not None:
            return trainer.global_step >= _limit(self.cut_at)
        epochs = min(self.epochs, _limit(self.course.run_epochs))
        # A run that is wanted up to max_epochs ends by itself, after any epoch that was added.
        is_through = epochs <= trainer.current_epoch and epochs < self._max_epochs
        is_late = time.monotonic() - self._began >= self.seconds
        return self.course.steps >= self.steps and (is_through or is_late)

    def _steps_of_a_whole_epoch(self, trainer: Trainer) -> float:
        if trainer.num_training_batches < trainer.limit_train_batches:  # the data ends first
            return max(1, trainer.num_training_batches // self._accumulation)
        try:
            batches: float = max(map(len, training_loaders(trainer)))
        except TypeError:  # a stream
            batches = math.inf
        limit = self._own_limit
        batches = batches * limit if isinstance(limit, float) else min(batches, limit)
        return max(1, batches // self._accumulation) if batches < math.inf else batches


def _limit(count: int | None) -> float:
    """Lightning writes no limit as None or -1."""
    return count if count and count > 0 else math.inf


def _whole(count: float) -> int | None:
    return math.ceil(count) if count < math.inf else None
