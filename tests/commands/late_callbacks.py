"""Lightning code whose state a drill has to judge."""

import time
from types import SimpleNamespace

import torch
from lightning import Callback

from tests.noisy_task import NoisyData, NoisyModel

SWITCH = SimpleNamespace(is_on=False)


class Late(Callback):
    """From one epoch on, it moves a weight at every batch. A resume forgets a global variable."""

    def __init__(self, epoch, remembers):
        self.epoch, self.switch = epoch, SimpleNamespace(is_on=False) if remembers else None

    def on_train_epoch_end(self, trainer, pl_module):
        is_due = trainer.current_epoch + 1 == self.epoch % trainer.max_epochs
        (self.switch or SWITCH).is_on |= is_due

    def on_train_batch_end(self, trainer, pl_module, *_):
        next(pl_module.parameters()).data[0] += 1e-3 * (self.switch or SWITCH).is_on


class Stopwatch(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.log("clock", time.monotonic() % 1000)

    def state_dict(self):
        return {"saved_at": time.time()}


class TwoLoaders(NoisyData):
    def train_dataloader(self):
        return {"used": super().train_dataloader(), "spare": self.val_dataloader()}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["used"] if isinstance(batch, dict) else batch


class TwoOptimizers(NoisyModel):
    def __init__(self, width):
        super().__init__(width, None, None)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[n].parameters(), 0.01) for n in (0, 3)]
