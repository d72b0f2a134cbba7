"""A plain Lightning script, with 4 steps an epoch."""

import signal

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import onward

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, at_step=None):
        """`at_step` holds what to call once a step is done."""
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
        self.on_train_batch_end = lambda *_: (at_step or {}).get(self.global_step, int)()

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.net(batch[0]).sub(1).square().mean())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch[0]).add(9).square().mean())  # it rises

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def loaders():
    data = TensorDataset(torch.linspace(0, 0.1, 48).reshape(16, 3))
    return DataLoader(data, 4, shuffle=True), DataLoader(data, 16)


def fit(folder, ckpt_path="last", at_step=None, weights_only=None, **arguments):
    usual = {"max_epochs": 3, "seed": 1, "log_every_n_steps": 1, "logger": False}
    trainer = onward.Trainer(default_root_dir=folder, **QUIET | usual | arguments)
    trainer.fit(Model(at_step), *loaders(), ckpt_path=ckpt_path, weights_only=weights_only)
    return trainer


def stop():
    signal.raise_signal(signal.SIGTERM)


def stock_fit(folder, *callbacks, **arguments):
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=list(callbacks),
        **QUIET | {"max_epochs": 2, "logger": False} | arguments,
    )
    trainer.fit(Model(), *loaders())
    return trainer
