"""Ordinary Lightning code in many styles. None of it imports Onward.

With NOISY set, the data is shuffled and the models drop out. Without, a stock Trainer must agree.
"""

import json
import os
import signal
from pathlib import Path

import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import CombinedLoader
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy, MaxMetric, MeanMetric


def is_noisy():
    return "NOISY" in os.environ


def per_device(batch_size):
    """So a run has the same batches in all on any number of processes."""
    return batch_size // (distributed.get_world_size() if distributed.is_initialized() else 1)


def table(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


def linear(inputs, outputs):
    with torch.random.fork_rng():
        torch.manual_seed(inputs)
        return nn.Linear(inputs, outputs)


def inputs_in(batch):
    """Of every loader that has a share in the batch."""
    if batch is None or isinstance(batch, dict) or not torch.is_tensor(batch[0]):
        parts = batch.values() if isinstance(batch, dict) else batch or ()
        return [pair for part in parts for pair in inputs_in(part)]
    return [batch]


class Data(LightningDataModule):
    kind = DataLoader

    def __init__(self, batch_size):
        super().__init__()
        self.save_hyperparameters()

    def loader(self, dataset, trains=False):
        size = per_device(self.hparams.batch_size)
        return self.kind(dataset, size, shuffle=trains and is_noisy())

    def train_dataloader(self):
        return self.loader(table(32), trains=True)

    def val_dataloader(self):
        return self.loader(table(19, 1))

    def test_dataloader(self):
        return self.loader(table(11, 2))


class Standardised(Data):
    """It knows no stage but "fit", splits without a seed, and keeps its statistics as state."""

    mean = torch.zeros(4)

    def setup(self, stage):
        if stage == "fit":
            x = table(51).tensors[0]
            self.mean = (x + 20).mean(0)
            self.parts = (
                random_split(range(51), [32, 19]) if is_noisy() else (range(32), range(32, 51))
            )

    def part(self, number):
        x, y = table(51)[list(self.parts[number])]
        return self.loader(TensorDataset(x + 20 - self.mean, y), trains=number == 0)

    def train_dataloader(self):
        return self.part(0)

    def val_dataloader(self):
        return self.part(1)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class ShiftingLoader(DataLoader):
    def __iter__(self):
        for number, (x, y) in enumerate(super().__iter__()):
            yield x * 3 + (0.1 * number if len(self.dataset) == 32 else 0), y


class Batched(TensorDataset):
    def __getitems__(self, indices):
        return [(x + 1, y) for x, y in map(self.__getitem__, indices)]


class Shifted(Data):
    kind = ShiftingLoader

    def loader(self, dataset, trains=False):
        return super().loader(Batched(*dataset.tensors), trains)


class TwoTrain(Data):
    def train_dataloader(self):
        return {"long": self.loader(table(32), True), "short": self.loader(table(8, 3), True)}


class ThreeTrain(Data):
    def train_dataloader(self):
        return [self.loader(table(count, count), True) for count in (24, 32, 16)]


class Combined(ThreeTrain):
    def train_dataloader(self):
        return CombinedLoader(super().train_dataloader(), "max_size")


class TwoVal(Data):
    def val_dataloader(self):
        return [self.loader(table(20, 1)), self.loader(table(11, 4))]


class Reloaded(Data):
    def train_dataloader(self):
        epoch = self.trainer.current_epoch if self.trainer else 0
        return self.loader(table(32, torch.randint(99, ()).item() if is_noisy() else epoch), True)


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(linear(4, 16), nn.Tanh(), nn.Dropout(0.1 * is_noisy()))
        self.head = linear(16, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return sum(cross_entropy(self(x), y) for x, y in inputs_in(batch))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)


class WithMetrics(Net):
    """Metrics that are called, logged as objects, and computed by hand."""

    def __init__(self):
        super().__init__()
        self.train_loss, self.val_loss, self.best = MeanMetric(), MeanMetric(), MaxMetric()
        self.accuracy = Accuracy("multiclass", num_classes=2)

    def on_train_start(self):
        self.best.reset()

    def training_step(self, batch, batch_idx):
        self.train_loss(loss := self.loss(batch))
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_loss(self.loss(batch), len(batch[0]))
        self.accuracy(self(batch[0]), batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.accuracy})

    def on_validation_epoch_end(self):
        self.best(self.accuracy.compute())
        self.log("val/acc_best", self.best.compute(), sync_dist=True)


class PlainAverages(Net):
    """Tensors averaged by Lightning, a list averaged by hand, and a schedule that follows them."""

    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_start(self):
        self.log("train_once", 7.0)

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := self.loss(batch)).detach())
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("train_peak", batch[0].max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("lr", -1.0)
        return loss

    def on_train_epoch_end(self):
        self.log("train_by_hand", torch.stack(self.losses).mean(), sync_dist=True)
        self.losses.clear()
        self.logger.experiment.add_histogram("head", self.head.weight, self.current_epoch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), on_step=True)
        self.log("val_count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
        self.log("val_annealed", self.loss(batch) / (1 + self.current_epoch))
        self.logger.experiment.add_text("seen", "a batch")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "train_loss"},
        }


class PerLoader(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val/loss", self.loss(batch))
        self.log(f"val/mean{dataloader_idx}", batch[0].mean(), add_dataloader_idx=False)


class BuiltLate(Net):
    def __init__(self):
        super().__init__()
        self.body = self.head = None

    def setup(self, stage):
        self.head = linear(16, 2)  # anew in every stage

    def configure_model(self):
        if self.body is None:
            self.body = torch.compile(nn.Sequential(linear(4, 16), nn.Tanh()), backend="eager")


class ThawsItself(Net):
    """It changes modes, flags and groups once, in the middle of the run."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True).eval()
            self.trainer.optimizers[0].add_param_group({"params": self.body.parameters()})


class Adversarial(Net):
    """Two optimizers at different paces, so that gradients outlive a step.

    With NOISY set, each rank also has a buffer of its own, which DDP does not copy here.
    """

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.register_buffer("level", torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.level += 0.1 * is_noisy() * inputs_in(batch)[0][0].abs().mean()
        self.manual_backward(self.loss(batch) * self.level)
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.body, self.head)]


class OwnLoaders(Net):
    def train_dataloader(self):
        return DataLoader(table(32), per_device(8), shuffle=is_noisy())

    def val_dataloader(self):
        return DataLoader(table(19, 1), per_device(8))


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.body.append(nn.BatchNorm1d(16))


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Crash(Exception):
    pass


class Witness(Callback):
    """Writes what each step sees to the file SEEN, and dies at KILL="epoch batch".

    At CRASH="epoch batch" it raises an exception in place of that.
    """

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if os.environ.get("KILL") == f"{trainer.current_epoch} {batch_idx}":
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("CRASH") == f"{trainer.current_epoch} {batch_idx}":
            raise Crash
        if not (path := os.environ.get("SEEN")):
            return
        shares = [torch.tensor([len(x), x.sum()]) for x, _ in inputs_in(batch)]
        seen = {
            "place": [trainer.current_epoch, batch_idx, trainer.global_step],
            "batches": trainer.strategy.reduce(torch.cat(shares), reduce_op="sum").tolist(),
            "rates": [group["lr"] for one in trainer.optimizers for group in one.param_groups],
            "flags": [p.requires_grad for p in module.parameters()],
            "modes": [layer.training for layer in module.modules()],
        }
        if trainer.is_global_zero:
            with Path(path).open("a") as file:
                print(json.dumps(seen), file=file)
