"""A rehearsal that shows whether a run fits into memory."""

import math

from lightning import Callback, LightningModule, Trainer

from onward.engine.resume.lightning_internals import set_max_epochs
from onward.engine.resume.metric_state import metrics_of

MOST_EPOCHS = 300


class Rehearsal(Callback):
    """Cuts every epoch down to one optimizer step.

    That reaches every phase of the run, such as an unfreeze or a larger input size. It adds
    one epoch, because a layer's first step is taken before it has any optimizer state.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The second micro-batch runs with the first one's gradients in memory.
        trainer.limit_train_batches = min(2, trainer.accumulate_grad_batches)
        epochs = trainer.max_epochs or -1
        self._epochs = min(epochs, MOST_EPOCHS) if epochs > 0 else MOST_EPOCHS
        set_max_epochs(trainer, self._epochs + 1)  # before a scheduler asks for the length
        for metric in metrics_of(pl_module).values():
            metric.distributed_available_fn = lambda: False  # another rank may have run out

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.max_steps > 0:
            epochs = math.ceil(trainer.max_steps / getattr(trainer.train_dataloader, "steps", 1))
            set_max_epochs(trainer, min(epochs, self._epochs) + 1)
