"""Additions to the noisy task. Both the release and today's code run them."""

import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import torch
from lightning import Callback
from torch.utils.data import DataLoader, IterableDataset

from tests.noisy_task import NoisyData, Rows, noise


class ScoredWithoutNoise(NoisyData):
    """The release drew the same numbers in every validation, and today's code does not."""

    def val_dataloader(self):
        return DataLoader([(x, x.sum().sin()) for x in Rows(13).x], **self.options)

    test_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return super().on_after_batch_transfer(batch, 0) if self.trainer.training else batch


class WithOwnOrder(ScoredWithoutNoise):
    def train_dataloader(self):
        order = torch.Generator().manual_seed(42)
        return DataLoader(Rows(44), shuffle=True, generator=order, **self.options)


class Stream(IterableDataset):
    def __iter__(self):
        rows = Rows(48)
        return (rows[index] for index in random.sample(range(48), 48))


class StreamedData(ScoredWithoutNoise):
    def train_dataloader(self):
        return DataLoader(Stream(), **self.options)


class EarlyDraws(Callback):
    """Makes the weights depend on the two hooks in which the noisy task draws nothing."""

    def setup(self, trainer, pl_module, stage):
        self.amount = noise()

    def on_train_start(self, trainer, pl_module):
        self.amount += noise()

    def on_train_batch_start(self, trainer, pl_module, *_):
        next(pl_module.parameters()).data[0] += self.amount


class Witness(Callback):
    def on_train_start(self, trainer, pl_module):
        print(f"Imported {Path(sys.modules['onward'].__file__).resolve()}", flush=True)


class PowerCut(Callback):
    """On POWER_CUT="job step", kills that job and its sweep. SelfKill would spare the sweep."""

    def on_train_batch_end(self, trainer, *_):
        here = f"{Path(trainer.default_root_dir).name} {trainer.global_step}"
        if os.environ.get("POWER_CUT") == here:
            os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
