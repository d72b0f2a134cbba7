"""A researcher's script, as tests call it in their own process or start it as a program.

`python script.py '{"devices": 2}'` takes the Trainer's arguments. KILL="step signal" sends that
signal to the first rank after that step, or with "parent" after it, to the process above.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def table(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True))


class Crash(Exception):
    """Stands in for a kill: nothing is saved on the way out."""


class Net(L.LightningModule):
    """5 batches an epoch, the last of 3 samples."""

    def __init__(self, crash_at=None, noisy=True):
        super().__init__()
        self.crash_at, self.noisy = crash_at, noisy
        with torch.random.fork_rng():
            torch.manual_seed(0)
            block = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2 * noisy))
            self.net = nn.Sequential(block, nn.Linear(8, 1))

    def train_dataloader(self):
        return DataLoader(table(35), 8, shuffle=self.noisy)

    def val_dataloader(self):
        return DataLoader(table(11), 4)

    test_dataloader = predict_dataloader = val_dataloader

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        if self.crash_at == (self.current_epoch, batch_idx):
            self.crash_at = None
            raise Crash
        self.log("train_loss", loss := nn.functional.mse_loss(self(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def on_train_batch_end(self, *_):
        step, *order = os.environ.get("KILL", "never").split()
        if step == str(self.global_step) and self.global_rank == 0:
            os.kill(os.getppid() if "parent" in order else os.getpid(), int(order[0]))
            time.sleep("parent" in order)  # for it to pass the signal on

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def trainer(folder, **arguments):
    usual = {"max_epochs": 3, "save_every_n_steps": 1, "log_every_n_steps": 1, "accelerator": "cpu"}
    return onward.Trainer(default_root_dir=folder, **QUIET | usual | arguments)


def fit_with_crashes(folder, places, make=dict, model=Net):
    for place in places:
        with suppress(Crash):
            trainer(folder, **make()).fit(model(crash_at=place), ckpt_path="last")
            raise AssertionError(f"it never got to {place}")
    trainer(folder, **make()).fit(last := model(), ckpt_path="last")
    return last


if __name__ == "__main__":
    model, fitter = Net(), trainer(sys.argv[1], **json.loads(sys.argv[2]))
    fitter.fit(model, ckpt_path="last")
    fitter.loggers = []  # a row for the test would depend on how the ranks were started
    scores = fitter.test(model, ckpt_path="best", verbose=False)
    if fitter.is_global_zero:
        Path(sys.argv[1], "scores.json").write_text(json.dumps(scores))
