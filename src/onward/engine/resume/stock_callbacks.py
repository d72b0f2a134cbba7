"""What some of Lightning's own callbacks need to be true and to resume exactly."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)

from onward.engine import console
from onward.engine.checkpoint.archive import read_archive
from onward.engine.checkpoint.checkpointer import Checkpointer
from onward.engine.checkpoint.format import KEY
from onward.engine.errors import UserError
from onward.engine.open_run import OpenRun
from onward.engine.resume import lightning_internals

log = logging.getLogger(__name__)
FOLDER = "lightning_checkpoints"
TUNERS = {
    LearningRateFinder: ("optimizer.lr=auto", "lr_find"),
    BatchSizeFinder: ("trainer.accumulate_grad_batches=auto", "scale_batch_size"),
}


def with_resume_helpers(callbacks: list[Callback], opened: OpenRun) -> list[Callback]:
    """`callbacks`, each followed by what it needs."""
    helped: list[Callback] = []
    for callback in callbacks:
        helped.append(callback)
        for kind, (setting, method) in TUNERS.items():
            if isinstance(callback, kind):
                raise UserError(
                    f"{kind.__name__} rewinds the Trainer, so the run could not resume exactly.",
                    f"Leave it out, and set {setting}."
                    if console.owns_process
                    else f"Leave it out, and call Tuner(trainer).{method}(model) before fit.",
                )
        if isinstance(callback, StochasticWeightAveraging):
            helped.append(SwaResume(callback))
        elif isinstance(callback, ModelCheckpoint) and not isinstance(callback, Checkpointer):
            helped.append(ModelCheckpointResume(callback, opened))
        elif hasattr(callback, "already_saved"):  # SaveConfigCallback, which is slow to import
            helped.insert(-1, SaveConfigOnce(callback))
    return helped


class SaveConfigOnce(Callback):
    """LightningCLI would refuse to go on where an earlier launch has saved its config."""

    def __init__(self, saver: Any) -> None:
        self.saver = saver

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_there = Path(trainer.log_dir or "", self.saver.config_filename).is_file()
        if trainer.strategy.broadcast(is_there) and not self.saver.overwrite:
            self.saver.already_saved = True


class SwaResume(Callback):
    def __init__(self, swa: StochasticWeightAveraging) -> None:
        self.swa = swa

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """It sets itself up in its averaging epochs, which a resume may already have passed."""
        if trainer.current_epoch > self.swa.swa_end:
            with lightning_internals.as_if_in_epoch(trainer, int(self.swa.swa_end)):
                self.swa.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In its extra epoch for BatchNorm it replaces the weights that were just validated."""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, Checkpointer) and trainer.current_epoch > self.swa.swa_end:
                saver.validations.pop(trainer.global_step, None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Without BatchNorm the average takes the weights' place only now, and has no score."""
        if trainer.enable_validation and not self.swa.pl_module_contains_batch_norm(pl_module):
            with lightning_internals.as_if_in_epoch(trainer, trainer.current_epoch - 1):
                lightning_internals.validate_now(trainer)


class ModelCheckpointResume(Callback):
    """Keeps a ModelCheckpoint's files apart from the run's own, and a resume from doubling them."""

    def __init__(self, saver: ModelCheckpoint, opened: OpenRun) -> None:
        self.saver, self.run_id, run = saver, opened.description["settings"]["id"], opened.run
        if saver.dirpath is None or Path(saver.dirpath).resolve() == run.checkpoints.resolve():
            saver.dirpath = str(run.folder.resolve() / FOLDER)
            log.info("%s writes to %s.", type(saver).__name__, run.folder / FOLDER)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """What a killed launch wrote after the run's checkpoint is about to be written again."""
        for path in Path(str(self.saver.dirpath)).glob("*.ckpt") if trainer.is_global_zero else ():
            with suppress(UserError, LookupError, TypeError):  # a file that is not ours
                saved = read_archive(path, mmap=True)
                is_ours = saved[KEY]["settings"]["id"] == self.run_id
                if is_ours and saved["global_step"] > trainer.global_step:
                    path.unlink()
