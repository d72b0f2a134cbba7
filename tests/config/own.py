"""A user's code, as it is written for Hydra. Tests copy it into their working folder."""

import copy
import json
import os
import pickle
from pathlib import Path

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def rows(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


class Data(LightningDataModule):
    def __init__(self, batch_size=8, folder=None):
        super().__init__()
        self.batch_size = batch_size
        assert folder is None or Path(folder).is_dir(), folder

    def train_dataloader(self):
        return DataLoader(rows(32, 0), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(16, 1), self.batch_size)

    def test_dataloader(self):
        return DataLoader(rows(16, 2), self.batch_size)


class Net(LightningModule):
    def __init__(self, lr=0.05, net=None, out=None):
        super().__init__()
        self.lr, self.out = lr, out
        self.net = net or nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        if self.global_step == int(os.environ.get("KILL_AT", -1)):
            self.trainer.strategy.checkpoint_io.wait()
            os.kill(os.getpid(), 9)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def on_validation_end(self):
        if self.out:
            Path(self.out).write_text(self.out)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class OwnOptimizer(Net):
    def __init__(self, optimizer, net=None):
        super().__init__(net=net)
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(params=self.parameters())


class OwnLoaders(Net):
    def setup(self, stage):
        self.rows = rows(32, 0)

    def train_dataloader(self):
        return DataLoader(self.rows, 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(16, 1), 8)


class Configured(Net):
    def __init__(self, cfg):
        super().__init__(lr=cfg.optim.lr)
        self.save_hyperparameters()
        for twin in (self.hparams.cfg, copy.deepcopy(cfg), pickle.loads(pickle.dumps(cfg))):
            assert twin.layers[0].width == 3 and json.dumps(twin) == json.dumps(cfg)


class SeesDDP(Net):
    def on_train_start(self):
        Path("ddp.txt").write_text(str(self.trainer.model.gradient_as_bucket_view))
