"""Modules with loaders of their own, and no `num_workers` setting."""

import copy

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, get_worker_info


class Rows(TensorDataset):
    def __init__(self):
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
        super().__init__(x, x.sum(1, keepdim=True))

    def __getitem__(self, index):
        if get_worker_info():
            print("read by a worker", flush=True)
        return super().__getitem__(index)


class Data(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Rows(), 8, num_workers=1, persistent_workers=True, timeout=600)


class Line(LightningModule):
    def __init__(self, break_at=None):
        super().__init__()
        self.net, self.break_at = nn.Linear(4, 1), break_at

    def train_dataloader(self):
        return DataLoader(Rows(), 8, shuffle=True)

    def training_step(self, batch):
        if self.global_step == self.break_at:
            breakpoint()
        return functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class MomentumContrast(Line):
    def __init__(self, freezes=True, has_queue=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))
        self.keys, self.has_queue = copy.deepcopy(self.net).requires_grad_(not freezes), has_queue
        self.register_buffer("queue", functional.normalize(torch.randn(64, 8)))

    def training_step(self, batch):
        with torch.no_grad():
            for key, query in zip(self.keys.parameters(), self.net.parameters(), strict=True):
                key.copy_(0.99 * key + 0.01 * query)
            keys = functional.normalize(self.keys(batch[0] + 0.1 * torch.randn_like(batch[0])))
        queries = functional.normalize(self.net(batch[0]))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        if self.has_queue:
            self.queue = torch.cat([keys, self.queue])[:64]
        return functional.cross_entropy(logits / 0.5, torch.zeros(len(keys), dtype=torch.long))


def words(model="Line", data=None):
    source = [f"+data._target_={__name__}.{data}"] if data else []
    return ["data=null", "model=null", f"+model._target_={__name__}.{model}", *source]
