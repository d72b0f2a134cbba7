"""Fetching a DataLoader's samples by ticket, so that it does not matter which worker does it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from onward.engine.resume.seeding import reseed_generators, seed_host
from onward.engine.resume.signals import die_with_parent, ignore_stop_signals


@dataclass(frozen=True)
class Ticket:
    """One micro-batch: everything that its content depends on."""

    epoch: int
    first_slot: int
    """Where in the epoch's order it starts. A sample's randomness follows from its slot."""
    indices: list[Any]


class TicketDataset(Dataset):
    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.seed, self.stage = seed, stage

    def __getitem__(self, ticket: Ticket) -> Any:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(ticket.epoch)
        draw = ticket.epoch if self.stage == "train" else 0  # scores must be repeatable
        reseed_generators(self.dataset, self.seed, "own", self.stage, draw, ticket.first_slot)
        samples = []
        for slot, index in enumerate(ticket.indices, ticket.first_slot):
            seed_host(self.seed, self.stage, draw, slot)
            samples.append(self.dataset[index])
        return self.collate(samples)


class Fetcher:
    """A DataLoader like the user's, with the same workers, that is told what to fetch."""

    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self._tickets: list[Ticket] = []
        self.loader = DataLoader(
            TicketDataset(loader, seed, stage),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            **worker_options(loader),
        )

    def fetch(self, tickets: list[Ticket]) -> Iterator[Any]:
        self._tickets[:] = tickets
        return iter(self.loader)


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """The options that say how `loader` fetches, as opposed to what."""
    names = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers")
    return {name: getattr(loader, name) for name in names} | {
        "multiprocessing_context": loader.multiprocessing_context,
        "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
        "generator": torch.Generator(),  # or starting an epoch would draw from the global one
    }


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    ignore_stop_signals()  # the trainer needs its workers until it reaches a safe point
    die_with_parent()
    if own_start:
        own_start(worker)


def _unchanged(batch: Any) -> Any:
    return batch
