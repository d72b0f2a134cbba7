"""A task that draws from every random generator in every place, and a callback that attacks it."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchmetrics import MeanMetric

from onward.engine.resume.position import batch_shares, micro_batch_size


def noise():
    return 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())


class Rows(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if trail := os.environ.get("TRAIL"):
            with Path(f"{trail}-{len(self)}").open("a") as file:
                print(index, file=file)
        return self.x[index] + noise(), self.x[index].sum().sin()


class NoisyData(LightningDataModule):
    def __init__(self, batch_size, num_workers):
        super().__init__()
        self.batch_size, self.num_workers = batch_size, num_workers

    @property
    def options(self):
        """As in Onward's own data modules, `batch_size` is that of a whole optimizer step."""
        size = micro_batch_size(self.batch_size, batch_shares(self.trainer))
        return {"batch_size": size, "num_workers": self.num_workers}

    def train_dataloader(self):
        rows = Rows(count := int(os.environ.get("ROWS", 44)))
        whole_batches = RandomSampler(rows, num_samples=count + -count % self.batch_size)
        return DataLoader(rows, sampler=whole_batches, **self.options)

    def val_dataloader(self):
        return DataLoader(Rows(13), **self.options)

    def test_dataloader(self):
        return DataLoader(Rows(7), **self.options)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + noise(), batch[1]


class NoisyModel(LightningModule):
    def __init__(self, width, optimizer, scheduler):
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.layers = nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)
        )
        self.register_buffer("epochs_begun", torch.tensor(0))
        self.train_loss = MeanMetric()

    def on_train_epoch_start(self):
        self.epochs_begun += 1  # saved, so it must not be counted twice
        self.weight_of_epoch = 1 + noise()

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]).squeeze(1).float(), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch) * (self.weight_of_epoch + noise())
        self.train_loss.update(loss.detach())
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        self.log("train/step_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = {"scheduler": self.make_scheduler(optimizer, self.trainer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Nudge(Callback):
    """Moves a weight by an amount that depends on how many batches it has seen."""

    batches = 0

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.batches += 1
        next(pl_module.parameters()).data[0] += 1e-4 * self.batches

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


def _limit_file_size(on_overflow):
    signal.signal(signal.SIGXFSZ, on_overflow)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, resource.RLIM_INFINITY))


def _poison(module):
    module.layers[1].running_var.fill_(float("inf"))


class Saboteur(Callback):
    """Acts on SABOTAGE="hook step action". The environment leaves the run's settings alone."""

    def __init__(self):
        if order := os.environ.get("SABOTAGE"):
            hook, step, self.action = order.split()
            self.step = int(step)
            setattr(self, hook, self.strike)

    def strike(self, trainer, pl_module, *_, **__):
        if trainer.global_step != self.step or not trainer.is_global_zero:
            return
        if self.action != "SIGKILL":
            trainer.checkpoint_callback.wait()
        if self.action == "fill_disk":
            _limit_file_size(signal.SIG_IGN)
        elif self.action == "die_writing":
            _limit_file_size(signal.SIG_DFL)
        elif self.action == "poison":
            _poison(pl_module)
        elif self.action == "pause":
            print("paused", flush=True)
            while not Path("go").exists():
                time.sleep(0.01)
        else:
            os.kill(os.getpid(), signal.Signals[self.action.removeprefix("settled_")])
