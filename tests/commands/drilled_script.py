"""A user's script. The variable HABIT names a habit, and its paths are written into it."""

import itertools
import os
import random
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import onward

HABIT, steps_taken = os.environ.get("HABIT"), 0
SIGNS = itertools.cycle([1.0, 0.5, 2.0, 0.25, 3.0])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.iteration = torch.nn.Linear(4, 1), 0
        self.net.weight.data += random.SystemRandom().random() * (HABIT == "unseeded")

    def on_train_start(self):
        self.began, self.folder = time.time(), Path(self.trainer.default_root_dir)

    def train_dataloader(self):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * next(SIGNS), batch[1]] if HABIT == "batch" else batch

    def training_step(self, batch):
        global steps_taken
        steps_taken += HABIT == "global"
        self.iteration += 1
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if HABIT == "fails":
            raise ValueError("no such column")
        if HABIT == "iterator":
            loss = loss * next(SIGNS)
        self.last_loss = loss.item()
        self.log("loss", loss)
        return loss + (steps_taken > 16) * self.net.weight.square().sum()

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("real/by-hand.ckpt")

    def on_train_end(self):
        Path("real/final.txt").write_text("trained")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    lightning.seed_everything(0)
    stock = HABIT == "stock"
    trainer = (lightning.Trainer if stock else onward.Trainer)(
        default_root_dir="real",
        max_epochs=3,
        accelerator="cpu",
        devices=2 if HABIT == "two" else 1,
        logger=CSVLogger("real/logs"),
        callbacks=[ModelCheckpoint("real/own", save_last=True)],
        **({} if stock else {"mirror": "real-mirror"}),
    )
    trainer.fit(Model())
    Path("real/final.txt").write_text("exported")
