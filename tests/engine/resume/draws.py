"""A module that draws from every generator in every hook, and writes down what it got."""

import json
import os
import random
import signal
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

HOOKS = [
    *("on_fit_start", "on_train_start", "on_train_end", "on_before_backward", "on_after_backward"),
    *("on_validation_start", "on_validation_end", "on_before_zero_grad"),
    *(
        f"on_{stage}_{unit}_{edge}"
        for stage in ("train", "validation", "test")
        for unit in ("epoch", "batch")
        for edge in ("start", "end")
    ),
]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return float(generator.random())


def global_draws():
    generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    return {name: draw(generator) for name, generator in generators.items()}


def generator_of(kind, seed):
    if kind == "torch":
        return torch.Generator() if seed is None else torch.Generator().manual_seed(seed)
    kinds = {"python": random.Random, "new": np.random.default_rng, "old": np.random.RandomState}
    return kinds[kind](seed)


class Rows(Dataset):
    """Each kind of generator with two seeds, a twin of the first, and two with no seed."""

    def __init__(self, seed):
        seeds = {"first": seed, "twin": seed, "second": seed + 1, "any": None, "other": None}
        for kind in ("torch", "python", "new", "old"):
            vars(self).update({f"{kind} {n}": generator_of(kind, s) for n, s in seeds.items()})

    def __len__(self):
        return 16

    def __getitem__(self, index):
        own = {name: draw(generator) for name, generator in vars(self).items()}
        return {"index": index} | own | global_draws()


class Draws(L.LightningModule):
    def __init__(self, order_seed=1, data_seed=1, seeds_each_rank=False, fixes_noise=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.order_seed = time.time_ns() if order_seed == "clock" else order_seed
        self.data_seed, self.seeds_each_rank = data_seed, seeds_each_rank
        self.fixes_noise = fixes_noise

    def on_validation_epoch_start(self):
        self.record("on_validation_epoch_start", global_draws())
        if self.fixes_noise:
            torch.manual_seed(0)

    def setup(self, stage):
        if self.seeds_each_rank:
            L.seed_everything(7 + self.global_rank, verbose=False)

    def loader(self, offset):
        rows = Rows(self.data_seed + offset)
        order = RandomSampler(rows, generator=generator_of("torch", self.order_seed + offset))
        return DataLoader(rows, 4, sampler=order)

    def train_dataloader(self):
        return self.loader(0)

    def val_dataloader(self):
        return [self.loader(10), DataLoader(Rows(20), 4), DataLoader(Rows(30), 4)]

    def test_dataloader(self):
        return DataLoader(Rows(40), 4)

    def training_step(self, batch):
        self.step("training_step", batch)
        if os.environ.get("KILL_AT") == str(self.global_step):
            self.trainer.checkpoint_callback.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.weight * sum(batch.values()).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.step(f"validation_step {dataloader_idx}", batch)
        self.log("val/loss", sum(batch.values()).mean() + torch.rand(()), batch_size=4)

    def test_step(self, batch):
        self.step("test_step", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def step(self, place, batch):
        self.record(place, global_draws())
        self.record(f"{place} sample", {name: row[0].item() for name, row in batch.items()})

    def record(self, place, values):
        file = Path(self.trainer.default_root_dir, f"draws-{self.global_rank}.jsonl")
        with file.open("a") as lines:
            print(json.dumps([place, values]), file=lines)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.record(f"transfer {self.trainer.state.stage} {dataloader_idx}", global_draws())
        return batch


for _hook in set(HOOKS) - vars(Draws).keys():
    setattr(Draws, _hook, lambda self, *_, hook=_hook, **__: self.record(hook, global_draws()))


def train_under_stock(folder, devices):
    L.seed_everything(0)
    module = Draws(seeds_each_rank=devices > 1)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp_fork" if devices > 1 else "auto",
        default_root_dir=folder,
        max_epochs=3,
        val_check_interval=0.5,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(module)
    trainer.test(module)
