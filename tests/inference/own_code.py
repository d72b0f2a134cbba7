"""Lightning code as users write it. None of it imports Onward."""

import enum

import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


def samples(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [(row, int(row[0] > 0), f"=row {number}") for number, row in enumerate(x)]


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


class TrainingData(LightningDataModule):
    width = 6

    def __init__(self, batch_size=6, counts=(20,), stream=False, notes=None):
        super().__init__()
        self.batch_size, self.counts, self.kind = batch_size, counts, Stream if stream else samples

    def train_dataloader(self):
        return DataLoader(samples(12), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(samples(6), self.batch_size)


class Data(TrainingData):
    def predict_dataloader(self):
        first, *rest = map(self.kind, self.counts)
        # A stock Trainer cannot predict with a batch size that is given by position.
        others = [DataLoader(dataset, self.batch_size, drop_last=True) for dataset in rest]
        return [DataLoader(first, batch_size=self.batch_size), *others]


class Net(LightningModule):
    def __init__(self, act=None, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), act or nn.ReLU())
        self.head = nn.Linear(6, 2)
        self.offset = 0

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))

    def on_predict_start(self):
        print("the hook ran")
        self.offset = 1

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0]) + self.offset
        return {
            "name": batch[2],
            "scores": (logits, logits.argmax(1)),
            "noise": torch.rand(len(logits)),
        }

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Late(Net):
    """It makes a layer to suit its data, ties a weight and compiles, all after `__init__`."""

    def __init__(self, act=None, lr=0.05):
        super().__init__(act, lr)
        self.head = self.module = None
        self.example_input_array = {"x": torch.zeros(1, 4), "scale": torch.ones(1, 1)}

    def setup(self, stage):
        if self.head is None:
            self.head = nn.Linear(self.trainer.datamodule.width, 2)
            self.module = nn.Linear(self.head.in_features, 2, bias=False)
            self.module.weight = self.head.weight

    def configure_model(self):
        if isinstance(self.body, nn.Sequential):
            self.body = torch.compile(self.body, backend="eager")

    def forward(self, x, scale=1):
        return (self.head(hidden := self.body(x)) + self.module(hidden)) * scale


class ReadsFiles(Net):
    def setup(self, stage):
        self.table = torch.load("table.pt")


class TwoInputs(Net):
    def __init__(self, act=None, lr=0.05):
        super().__init__(act, lr)
        self.example_input_array = torch.Tensor(5, 4), torch.zeros(5, dtype=torch.long)

    def forward(self, x, shift):
        logits = super().forward(x) + shift[:, None]
        return {"logits": logits, "label": logits.argmax(1)}


class OneSize(Net):
    def __init__(self, act=None, lr=0.05):
        super().__init__(act, lr)
        self.example_input_array = torch.zeros(4)

    def forward(self, x):
        return super().forward(x.view(1, 4))


class Branching(Net):
    """Neither its example nor its data takes the branch."""

    def __init__(self, act=None, lr=0.05):
        super().__init__(act, lr)
        self.example_input_array = torch.zeros(2, 4)

    def forward(self, x):
        if x.max() > 100:
            x = x / 255
        return super().forward(x)


class Unfaithful(Branching):
    """Its trace lacks the ReLU, which changes nothing between 0 and 1. Its step calls layers."""

    def forward(self, x):
        return self.head(self.body(x if torch.jit.is_tracing() else x.relu()))

    def validation_step(self, batch):
        self.log("val/loss", self.body(batch[0]).sum())


class Widened(Unfaithful):
    """Only its step knows how a batch becomes the input."""

    def __init__(self, act=None, lr=0.05):
        super().__init__(act, lr)
        self.example_input_array = {"wide": torch.zeros(1, 8)}

    def forward(self, wide):
        return super().forward(wide[:, :4])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.forward(batch[0].repeat(1, 2)).sum())


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        torch.save(batch_indices, "indices.pt")


class Kind(enum.Enum):
    PLAIN = "plain"


class Wrapping(LightningModule):
    """Its hyper-parameters are pickled objects of many kinds."""

    def __init__(self, net, optimizer=None, **others):
        super().__init__()
        self.save_hyperparameters()
        self.net = net
