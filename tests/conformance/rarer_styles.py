"""Less common styles, and some that a stock Trainer has no one right answer for."""

from collections import defaultdict

import numpy as np
import torch
from lightning import Callback
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from tests.conformance.styles import Data, Net, table


class Named(Net):
    """Its validation logs the loss under the given names."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def validation_step(self, batch, batch_idx):
        self.log_dict(dict.fromkeys(self.names, self.loss(batch)))


class Gathers(Net):
    """It collects its outputs by hand, and logs something on the first rank alone."""

    def on_validation_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.outputs.append(batch[0][:, 0])
        if self.trainer.is_global_zero:
            self.log("val/alone", 1.0)

    def on_validation_epoch_end(self):
        self.log("val/gathered", float(self.all_gather(torch.cat(self.outputs)).numel()))
        self.log("val/rank", float(self.global_rank))


class Scheduled(Net):
    def __init__(self, optimizer, scheduler):
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler

    def configure_optimizers(self):
        optimizer = self.make_optimizer(p for p in self.parameters() if p.requires_grad)
        schedule = self.make_scheduler(optimizer, self.trainer)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Stream(IterableDataset):
    def __iter__(self):
        return (table(24, 5)[index] for index in torch.randperm(24))


class StreamAndTable(Data):
    def train_dataloader(self):
        return [self.loader(table(32), True), DataLoader(Stream(), 8)]


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(2)


class Decay(Callback):
    """It keeps its state through the checkpoint's hooks, and has no `state_dict`."""

    epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_end(self, trainer, module, *_):
        module.head.bias.data *= 1 - 0.01 * self.epochs

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["epochs_begun"] = self.epochs

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.epochs = checkpoint["epochs_begun"]


class Evens(DistributedSampler):
    def __iter__(self):
        return iter(range(2 * self.rank, len(self.dataset), 2 * self.num_replicas))


class Sampled(Data):
    """Each rank is given its share of 32 samples, or of 64, in the way that `how` names."""

    def __init__(self, batch_size, how):
        super().__init__(batch_size)
        self.how = how

    def train_dataloader(self):
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        if self.how == "subclass":
            return DataLoader(table(64), 8, sampler=Evens(table(64), ranks, rank))
        if self.how == "batches":
            batches = BatchSampler(DistributedSampler(table(32), ranks, rank), 8, False)
            return DataLoader(table(32), batch_sampler=batches)
        return DataLoader(table(32), 8, sampler=range(rank, 32, ranks))


class Budget:
    def __iter__(self):
        return (part.tolist() for part in torch.randperm(32).tensor_split(np.random.randint(4, 9)))


class Budgeted(Data):
    def train_dataloader(self):
        return DataLoader(table(32), batch_sampler=Budget())


class HalfAndWhole(Data):
    def train_dataloader(self):
        return [DataLoader(table(16), 4), DataLoader(table(32), 8), DataLoader(table(16), 4)]


class Collects(Net):
    def __init__(self):
        super().__init__()
        self.outputs = defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.outputs["x"].append(batch[0].numpy())
        self.log("train/loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.log("train/first", np.concatenate(self.outputs.pop("x"))[0, 0])


class HalvesItsRate(Net):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Chained(Net):
    def configure_optimizers(self):
        optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
        both = [kinds.ExponentialLR(optimizer, 0.5), kinds.StepLR(optimizer, 3)]
        return [optimizer], [kinds.ChainedScheduler(both)]


class TakesAnIterator(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])
