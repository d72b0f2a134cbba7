"""The user's code that the stored runs name. They hold its weights, so its layers must stay."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from lightning import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def rows(count, seed):
    x = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1).sin())


class Net(LightningModule):
    def __init__(self, rate=0.1, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, x):
        return self.layers(x).squeeze(1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class NetWithLoaders(Net):
    def train_dataloader(self):
        return DataLoader(rows(48, 0), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(16, 1), 8)


class Data(LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def loader_batch(self):
        return self.batch_size

    def train_dataloader(self):
        return DataLoader(rows(48, 0), self.loader_batch(), shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(16, 1), self.loader_batch())


class DividingData(Data):
    def loader_batch(self):
        return self.batch_size // (self.trainer.world_size if self.trainer else 1)


def total(tensors):
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum(tensor.detach().double().abs().sum().item() for tensor in local)


class Witness(Callback):
    """Notes each micro-batch in the folder $WITNESS. $KILL_AT is "RUN STEP"."""

    def on_train_batch_start(self, trainer, module, batch, _):
        run = Path(trainer.default_root_dir).name
        if os.environ.get("KILL_AT") == f"{run} {trainer.global_step}":
            time.sleep(3)  # for the checkpoint that is being written
            os.killpg(int(os.environ["KILL_GROUP"]), signal.SIGKILL)
        if folder := os.environ.get("WITNESS"):
            optimizer = trainer.optimizers[0]
            seen = {
                "step": trainer.global_step,
                "targets": [round(target, 5) for target in batch[1].tolist()],
                "lr": max(group["lr"] for group in optimizer.param_groups),
                "weights": total(module.parameters()),
                "moments": total(t for state in optimizer.state.values() for t in state.values()),
            }
            with Path(folder, f"{run}-rank{trainer.global_rank}.jsonl").open("a") as file:
                print(json.dumps(seen), file=file)
