"""`cuda_graph`, around a stand-in for the capture. test_cuda.py has the real one."""

import logging
import random

import pytest
import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from onward.engine.hardware.cuda_graphs import GraphReplay
from tests.engine.hardware.recording import record

EPOCHS, BATCHES = 3, 4


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.head, self.unused = nn.Linear(8, 2), nn.Linear(1, 1)

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class KeepsZeros(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class Twice(Net):
    def training_step(self, batch):
        return (self(batch[0]) - self(batch[0] + 1)).square().mean()


class Unfreezes(Net):
    def on_train_epoch_start(self):
        self.body.requires_grad_(self.current_epoch > 0).train(self.current_epoch > 0)
        self.body[3].p = 0.1 * self.current_epoch


class Waits(Net):
    def forward(self, inputs):
        return super().forward(inputs / inputs.max().item())


class HostRandom(Net):
    def forward(self, inputs):
        return super().forward(inputs * (2 if random.random() < 0.01 else 1))


class Stashes(Net):
    def forward(self, inputs):
        self.hidden = self.body(inputs)
        return self.head(self.hidden)

    def training_step(self, batch):
        return super().training_step(batch) + self.hidden.mean()


class Anneals(Net):
    def on_train_batch_start(self, *_):
        self.body[3].p = 1 / (2 + self.global_step)


class Bypasses(Net):
    def training_step(self, batch):
        return self.head(self.body(batch[0])).mean()


class ThroughNumpy(Net):
    def forward(self, inputs):
        return super().forward(torch.from_numpy(inputs.numpy() * 2))


class Seeds(Callback):
    def on_train_start(self, *_):
        torch.manual_seed(1)
        random.seed(1)


def trained(kind, *callbacks, rows=26, **options):
    torch.manual_seed(0)
    model, data = kind(), TensorDataset(torch.randn(rows, 4), torch.arange(rows) % 2)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options |= quiet | {"max_epochs": EPOCHS, "accelerator": "cpu", "enable_model_summary": False}
    Trainer(callbacks=[Seeds(), *callbacks], **options).fit(model, DataLoader(data, 8))
    assert "forward" not in vars(model)
    return model.state_dict()


def assert_trains_as_eager(kind, replay, **options):
    eager, replayed = trained(kind, **options), trained(kind, replay, **options)
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("onward"), "propagate", True)
    return caplog


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Net, {}),
        (Net, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Net, {"precision": "bf16-mixed"}),
        (KeepsZeros, {}),
        (Twice, {}),
        (Unfreezes, {}),
    ],
)
def test_every_batch_is_replayed_and_no_bit_changes(kind, options):
    assert_trains_as_eager(kind, replay := GraphReplay(record), **options)
    assert replay.replays == EPOCHS * BATCHES


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Waits, "operation not permitted when stream is capturing"),
        (HostRandom, "forward draws random numbers on the host"),
        (Stashes, "forward sets the attribute hidden"),
        (Anneals, "body.3.p keeps changing"),
        (Bypasses, "training_step does not call self(inputs)"),
        (ThroughNumpy, "the output differs between a replay and an eager pass"),
    ],
)
def test_what_cannot_be_replayed_is_said_once_and_trains_eagerly(said, kind, reason):
    assert_trains_as_eager(kind, GraphReplay(record))
    assert said.text.count("cuda_graph is not used") == 1
    assert f"{reason}. Training goes on eagerly." in said.text


def test_a_capture_is_kept_from_epoch_to_epoch():
    shapes = []

    def counting(function, arguments):
        shapes.append(len(arguments[0]))
        return record(function, arguments)

    trained(Net, GraphReplay(counting))
    assert shapes == [8, 2]


def test_without_a_gpu_it_says_so(said):
    assert_trains_as_eager(Net, GraphReplay())
    assert "the device is cpu" in said.text
