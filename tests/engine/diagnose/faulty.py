"""A small classification task in which one fault at a time can be planted."""

import os
import pickle
import signal

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

ODD = 37  # the sample that a fault of the data is planted in
SIZE, BATCH = 96, 8


def task(data=None, model=None, epochs=2):
    """The words that train this task, with those faults."""
    return [
        *("experiment=tabular", "threads=1", "logger=csv", f"trainer.max_epochs={epochs}"),
        *(
            "data._target_=tests.engine.diagnose.faulty.Data",
            "model._target_=tests.engine.diagnose.faulty.Model",
        ),
        *(f"data.rows={SIZE}", f"data.batch_size={BATCH}", "model.hidden=16"),
        *([f"+data.fault={data}"] if data else []),
        *([f"+model.fault={model}"] if model else []),
    ]


class Squares(Dataset):
    """Noise that is brighter in the channel of its class."""

    def __init__(self, rows, fault=None):
        self.rows, self.fault, self.epoch = 0 if fault == "empty" else rows, fault, None
        self.transform = transforms.ToTensor() if fault == "to_tensor" else None

    def __len__(self):
        return self.rows

    seed_each_sample = True  # so it is told the epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def describe(self, index):
        return f"square-{index}.png"

    def __getitem__(self, index):
        x, y = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(index)), index % 3
        x[y] += 1
        x = self.transform(x) if self.transform else x
        match self.fault, index == ODD:
            case "bad_value", True:
                x[0, 0, 0] = torch.nan
            case "late_nan", True if self.epoch == 1:
                x[0, 0, 0] = torch.nan
            case "overflow", True if self.epoch == 1:
                x *= 1e6
            case "missing", True:
                raise FileNotFoundError("no such square")
            case "size", True:
                x = x[:, :3]
            case "target", True:
                y = 3
            case "killed", True if torch.utils.data.get_worker_info():
                os.kill(os.getpid(), signal.SIGKILL)  # a worker of the run that this test started
            case "grey", _:
                x = x[:1]
            case "double", _:
                x = x.double()
            case "unscaled", _:
                x = 128 + 60 * x
            case "blank", _:
                x = x * 0
        return x, y


class Data(LightningDataModule):
    def __init__(self, rows, batch_size, num_workers, fault=None):
        super().__init__()
        self.rows, self.batch_size, self.workers, self.fault = rows, batch_size, num_workers, fault

    def train_dataloader(self):
        squares = Squares(self.rows, self.fault)
        return DataLoader(squares, self.batch_size, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Squares(12), self.batch_size)


class Middle(nn.Module):
    """Does nothing, unless it has a fault."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.mean = fault, torch.zeros(())
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def forward(self, x):
        match self.fault:
            case "log":
                return x.log()
            case "root":
                return x + (x - x).sqrt()
            case "unlucky" if self.training and torch.rand(()) < 0.1:
                return x / 0
            case "detach":
                return x.detach()
            case "round":
                return x.round()
            case "dropout":
                return functional.dropout(x, 0.2)
            case "in_place":
                return x.sigmoid().add_(1)
            case "device":
                return x + torch.zeros(x.shape, device="meta")
            case "memory":
                return x + torch.empty(2**55).sum()
            case "unsaved" if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
            case "second_rank" if torch.distributed.get_rank() == 1:
                return x.sigmoid().add_(1)
        return x


class Model(LightningModule):
    def __init__(self, features, hidden, dropout, optimizer, fault=None):
        super().__init__()
        self.make_optimizer, self.fault = optimizer, fault
        self.conv, self.norm = nn.Conv2d(3, hidden, 3), nn.BatchNorm2d(hidden)
        self.middle, self.dropout = Middle(fault), nn.Dropout(dropout)
        self.head = nn.Linear(hidden, 3)
        match fault:
            case "sure":
                self.head.weight.data *= 200
            case "frozen":
                self.requires_grad_(False)
            case "frozen_norm" | "thawed":
                self.norm.requires_grad_(False)
            case "round":
                self.head.requires_grad_(False)
            case "wrapper":
                self.head = nn.DataParallel(self.head)
            case "keys":
                self.head.load_state_dict(nn.DataParallel(self.head).state_dict())
            case "lost_class":
                pickle.loads(b"c__main__\nOldNet\n.")

    def forward(self, x):
        if self.fault == "wrapper":
            return self.head.in_features
        if self.fault == "thawed" and self.training:
            self.norm.weight.data *= 0.99
        if self.fault == "trains_in_eval":
            self.norm.train()
        logits = self.head(self.dropout(self.middle(self.norm(self.conv(x))).mean((2, 3))))
        if self.fault == "deaf":
            return logits.mean(0).expand_as(logits)
        return logits.softmax(1) if self.fault == "softmax" else logits

    def training_step(self, batch):
        x, y = batch
        if self.fault == "broadcast":
            return functional.mse_loss(self(x)[:, :1], y.float())
        loss = functional.cross_entropy(self(x), y)
        self.log("train/loss", loss)
        return loss * 1e6 if self.fault == "steep" else loss

    def validation_step(self, batch):
        with torch.set_grad_enabled(self.fault == "eval_grad"):
            self.log("val/loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def on_load_checkpoint(self, checkpoint):
        if self.fault == "bad_load":
            checkpoint["state_dict"]["head.bias"].zero_()

    def on_save_checkpoint(self, checkpoint):
        if self.fault == "pickles":
            checkpoint["layer"] = self.head

    def configure_optimizers(self):
        return self.make_optimizer((self.head if self.fault == "left_out" else self).parameters())
