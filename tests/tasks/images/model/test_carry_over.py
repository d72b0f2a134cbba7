import logging
import math

import pytest
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import SGD, AdamW
from torch.utils.data import DataLoader, TensorDataset

from onward.engine.recipe.schedule import Cosine
from onward.tasks.images.model.carry_over import CarryOver
from onward.tasks.images.model.weights import load_weights
from tests.tasks.images.model.libraries import CLASSES, batch, our_network, their_model

LABELS = torch.tensor([0, 1])


class Task(LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.network, self.make_optimizer = our_network(), optimizer

    def training_step(self, pair, batch_idx):
        return torch.nn.functional.cross_entropy(self.network(pair[0]), pair[1])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(list(self.parameters())[::-1])  # not the old loop's order
        return [optimizer], [{"scheduler": Cosine(optimizer, self.trainer), "interval": "step"}]


class Pairs(LightningDataModule):
    classes = CLASSES

    def train_dataloader(self):
        return DataLoader(TensorDataset(batch(), LABELS), batch_size=2)


class FirstStep(Callback):
    def on_train_batch_start(self, trainer, task, *_):
        self.epoch, self.rate = trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]
        trainer.should_stop = True


def step(model, optimizer):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch()), LABELS).backward()
    optimizer.step()


@pytest.fixture
def carry(tmp_path, caplog):
    """Saves an old loop's dictionary, and takes one step of a fit that carries it over."""
    caplog.set_level(logging.INFO, "onward")

    def fit(saved, optimizer, **options):
        torch.save(saved, path := tmp_path / "old.pth")
        task, first = Task(optimizer), FirstStep()
        load_weights(task.network, path, CLASSES)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [CarryOver(path), first]
        trainer = Trainer(accelerator="cpu", max_epochs=10, callbacks=callbacks, **quiet, **options)
        trainer.fit(task, Pairs())
        return trainer, first

    return fit


def by_decay(model):
    parameters = list(model.parameters())
    return [{"params": [p for p in parameters if (p.ndim > 1) == decays]} for decays in (0, 1)]


@pytest.mark.parametrize(
    "groups", [torch.nn.Module.parameters, torch.nn.Module.named_parameters, by_decay]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters, **more: AdamW(parameters, lr=1e-3, **more),
        lambda parameters, **more: SGD(parameters, lr=1e-3, momentum=0.9, **more),
    ],
    ids=["adamw", "sgd"],
)
def test_the_next_step_is_the_one_that_the_old_loop_would_take(carry, make, groups):
    torch.manual_seed(0)  # AdamW magnifies the rounding of a gradient that happens to be near 0
    theirs = their_model()
    optimizer = make(groups(theirs))
    for _ in range(3):
        step(theirs, optimizer)
    saved = {"model_state_dict": theirs.state_dict(), "opt": optimizer.state_dict()}
    trainer, _ = carry(saved, lambda parameters: make(parameters, fused=True))
    step(theirs, optimizer)
    ours = trainer.lightning_module.parameters()
    for found, expected in zip(ours, theirs.parameters(), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_the_epoch_moves_the_schedule_and_the_scaler_keeps_our_settings(carry):
    theirs = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=5)
    saved = {"state_dict": their_model().state_dict(), "epoch": 3, "amp": theirs.state_dict()}
    scaler = torch.amp.GradScaler("cpu", growth_interval=77)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    _, first = carry(saved, lambda parameters: SGD(parameters, lr=1.0), plugins=[precision])
    assert (first.epoch, first.rate) == (4, pytest.approx((1 + math.cos(math.pi * 0.4)) / 2))
    assert scaler.get_scale() in (512, 256)  # halved if the step overflowed
    assert scaler.get_growth_interval() == 77


def test_what_does_not_fit_is_named(carry, caplog):
    theirs = their_model()
    step(theirs, optimizer := SGD(theirs.parameters(), lr=0.1, momentum=0.9))
    saved = {"model": theirs.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 9}
    _, first = carry(saved | {"scaler": torch.amp.GradScaler("cpu").state_dict()}, AdamW)
    assert first.epoch == 0
    assert "holds momentum_buffer, which does not fit AdamW" in caplog.text
    assert "precision 32-true uses none" in caplog.text
    assert "leaves nothing of trainer.max_epochs=10" in caplog.text


def test_a_replaced_head_starts_without_moments(carry, caplog):
    theirs = their_model(class_count=5)
    step(theirs, optimizer := AdamW(theirs.parameters()))
    trainer, _ = carry({"model": theirs.state_dict(), "optimizer": optimizer.state_dict()}, AdamW)
    network, state = trainer.lightning_module.network, trainer.optimizers[0].state
    assert state[network.head.weight]["step"] == 1
    assert state[network.backbone.bn1.weight]["step"] == 2
    assert "none fit head.bias, head.weight" in caplog.text
