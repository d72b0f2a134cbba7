"""A means of killing a run at known steps, however fast the steps are."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from onward.engine.resume.signals import kill_self


class SelfKill(Callback):
    """Sends its process SIGKILL the first time that the run completes each of `steps`."""

    def __init__(self, steps: list[int]) -> None:
        self.steps = steps
        self._before = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # With manual optimization, one batch may complete several steps.
        is_due = any(self._before < step <= trainer.global_step for step in self.steps)
        mark = Path(trainer.default_root_dir) / f"killed-at-{trainer.global_step}"
        if trainer.is_global_zero and is_due and not mark.exists():
            mark.touch()
            kill_self()
