"""Wrappers that make an ordinary DataLoader seekable and share it out over ranks."""

from collections.abc import Callable, Generator, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from onward.engine import console
from onward.engine.errors import UserError
from onward.engine.resume.batch_source import BatchSource, draws_at
from onward.engine.resume.generators import Seeds, own_seeds, reseed_generators
from onward.engine.resume.lightning_internals import scoring_loaders, training_loaders
from onward.engine.resume.own_iter import can_be_fed, has_own_iter, through_own_iter
from onward.engine.resume.position import (
    Position,
    draw,
    global_batches,
    micro_batch_size,
    order_seeds,
)
from onward.engine.resume.seeding import derive_seed, seed_all, seed_host, seed_set_by_user
from onward.engine.resume.several import Laps
from onward.engine.resume.signals import die_with_parent, ignore_stop_signals


@dataclass(frozen=True)
class BatchIndices:
    """One micro-batch: everything that its content depends on."""

    epoch: int
    first_slot: int
    """Where in the epoch's order it starts. A sample's randomness follows from its slot."""
    indices: list[Any]
    occasion: int | None = None
    """Tells one validation or test from another, where the epoch does not."""


class BatchDataset(Dataset):
    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.seed, self.stage = seed, stage
        self.own_seeds: Seeds = {}

    def __getitem__(self, batch: BatchIndices) -> Any:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(batch.epoch)
        draw = batch.epoch if batch.occasion is None else batch.occasion
        if isinstance(self.dataset, BatchSource):
            draws = draws_at(batch.first_slot, len(batch.indices), self.seed, self.stage, draw)
            return self.dataset.batch(batch.indices, draws)
        keys = self.seed, "own", self.stage, draw, batch.first_slot
        reseed_generators(self.dataset, self.own_seeds, *keys)
        if _fetches_batches(self.dataset):
            seed_host(self.seed, self.stage, draw, batch.first_slot)
            return self.collate(self.dataset.__getitems__(batch.indices))  # type: ignore[attr-defined]
        samples = []
        for slot, index in enumerate(batch.indices, batch.first_slot):
            seed_host(self.seed, self.stage, draw, slot)
            samples.append(self.dataset[index])
        return self.collate(samples)


def _fetches_batches(dataset: Any) -> bool:
    """Hugging Face's give the same samples one by one, and then each can be seeded."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return hasattr(dataset, "__getitems__") and not type(dataset).__module__.startswith("datasets.")


class Fetcher:
    """A DataLoader like the user's, with the same workers, that is told what to fetch."""

    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self._wanted: list[BatchIndices] = []
        self.loader = DataLoader(
            BatchDataset(loader, seed, stage),
            batch_size=None,
            sampler=self._wanted,
            collate_fn=_unchanged,
            **worker_options(loader),
        )

    def fetch(self, tickets: list[BatchIndices]) -> Iterator[Any]:
        batches: Any = self.loader.dataset
        if isinstance(batches.dataset, BatchSource) and not self.loader.num_workers:
            return map(batches.__getitem__, tickets)  # a DataLoader would only add its own time
        self._wanted[:] = tickets
        return iter(self.loader)


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """The options that say how `loader` fetches, as opposed to what."""
    names = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers")
    return {name: getattr(loader, name) for name in names} | {
        "multiprocessing_context": loader.multiprocessing_context,
        "worker_init_fn": partial(_start_worker, loader.worker_init_fn, console.owns_process),
        "generator": torch.Generator(),  # so that a new epoch does not draw from the global one
    }


def _start_worker(own_start: Callable[[int], None] | None, in_command: bool, worker: int) -> None:
    if in_command and not console.owns_process:  # a spawned worker inherits no settings
        console.start_console()
    ignore_stop_signals()  # the trainer needs its workers until it reaches a safe point
    die_with_parent()
    if own_start:
        own_start(worker)


def _unchanged(batch: Any) -> Any:
    return batch


def is_seekable(loader: object) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and can_be_fed(loader)
    )


class SeekableLoader:
    """Stands in for the user's loader, whose attributes it still offers."""

    def __init__(self, source: DataLoader, trainer: Trainer, seed: int, stage: str) -> None:
        self.source, self.trainer, self.run_seed = source, trainer, seed
        self.fetcher = Fetcher(source, seed, stage)
        # The first rank's, as all ranks share one order.
        self.use_seeds(trainer.strategy.broadcast([order_seeds(source), own_seeds(source.dataset)]))

    def use_seeds(self, seeds: list[Any]) -> None:
        """Those that the user gave: to the loader and its samplers, and to the data set."""
        self.user_seeds = of_order, of_dataset = seeds
        self.seed = derive_seed(self.run_seed, *of_order) if of_order else self.run_seed
        batches: Any = self.fetcher.loader.dataset
        batches.seed, batches.own_seeds = self.seed, of_dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)


class TrainingLoader(SeekableLoader):
    """Yields this rank's micro-batches of the current epoch, from the run's position on."""

    def __init__(self, source: DataLoader, trainer: Trainer, seed: int, start: Position) -> None:
        super().__init__(source, trainer, seed, "train")
        self.start = start
        self.accumulation = trainer.accumulate_grad_batches
        if source.batch_size:
            micro_batch_size(source.batch_size, trainer.world_size, self.accumulation)
        self.steps = len(self._batches(epoch=0, done=0))
        if not self.steps:
            raise UserError(
                "The training data set is empty.", "Check its path and any filter applied to it."
            )
        self.ticket: BatchIndices | None = None
        """The micro-batch that was yielded last."""
        self.samples_per_step = source.batch_size or 1
        self._step_starts: list[int] = []
        self._laps = Laps()

    def __len__(self) -> int:
        return self.steps * self.accumulation  # the whole epoch, wherever we start in it

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning may call iter() early and twice, and only the used one runs.
        done = self.start.samples_done_in(self.trainer.current_epoch)
        if len(training_loaders(self.trainer)) > 1:
            yield from self._laps.following(self, self._lap)
        elif has_own_iter(self.source):
            yield from self._read(self._tickets(0), self.batches_done_at_start() if done else 0)
        else:
            yield from self._fetch(self._tickets(done))

    def recount(self) -> bool:
        """Whether the current epoch has another length than the last, as a batch sampler's may."""
        before = self.steps
        if self.source.batch_size is None or not isinstance(self.source.sampler, Sized):
            self.steps = len(self._batches(self.trainer.current_epoch, done=0))
        return self.steps != before

    def first_order(self) -> list[list[Any]]:
        return self._batches(epoch=0, done=0)

    def batches_done_at_start(self) -> int:
        remaining = self._batches(self.start.epoch, self.start.samples)
        return (self.steps - len(remaining)) * self.accumulation

    def samples_before(self, batch_idx: int) -> int:
        return self._step_starts[batch_idx // self.accumulation]

    def describe_batch(self) -> list[str]:
        """Names for the samples that were yielded last, from the data set's `describe` if any."""
        describe = getattr(self.source.dataset, "describe", "sample {}".format)
        return [str(describe(index)) for index in self.ticket.indices] if self.ticket else []

    def _batches(self, epoch: int, done: int, seed: int | None = None) -> list[list[Any]]:
        seed = self.seed if seed is None else seed
        mix = bool(self.trainer.overfit_batches)  # type: ignore[attr-defined]
        remaining = global_batches(self.source, seed, epoch, done, mix)
        # The data may have shrunk, or the batch grown, since the position was saved.
        return remaining or global_batches(self.source, seed, epoch)[-1:]

    def _tickets(self, done: int, seed: int | None = None) -> list[BatchIndices]:
        """This rank's micro-batches of the current epoch, from `done` samples on."""
        epoch = self.trainer.current_epoch
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        batches = self._batches(epoch, done, seed)
        starts = list(accumulate(map(len, batches), initial=done))
        self._step_starts = [0] * (self.steps - len(batches)) + starts
        own = []
        for indices, slot in zip(batches, starts, strict=False):
            parts = _split(BatchIndices(epoch, slot, indices), ranks * self.accumulation)
            own += parts[rank::ranks]
        return own

    def _lap(self, seed: int, skip: int) -> Generator[Any, None, int]:
        # A sample's randomness follows from its slot, so each lap gets slots of its own.
        tickets = [replace(t, first_slot=t.first_slot + seed) for t in self._tickets(0, seed)]
        yield from self._read(tickets, skip)
        return len(tickets)

    def _read(self, tickets: list[BatchIndices], skip: int) -> Iterator[Any]:
        if not has_own_iter(self.source):
            return self._fetch(tickets[skip:])
        # What it does to a batch may depend on those before, so it sees them all again.
        seed_all(self.seed, "own iter", tickets[0].epoch, tickets[0].first_slot)
        return islice(through_own_iter(self.source, partial(self._fetch, tickets)), skip, None)

    def _fetch(self, tickets: list[BatchIndices]) -> Iterator[Any]:
        for ticket, batch in zip(tickets, self.fetcher.fetch(tickets), strict=True):
            self.ticket = ticket
            seed_all(self.seed, "transfer", ticket.epoch, ticket.first_slot)  # for the batch hooks
            yield batch


class ScoringLoader(SeekableLoader):
    """Gives whole batches to the ranks in turn, so that each sample is scored exactly once.

    Ranks must run equally many batches. One that has run out repeats a batch, with `is_filler`
    set, and `CountOnce` takes that batch out of the metrics again.
    """

    def __init__(self, source: DataLoader, trainer: Trainer, seed: int) -> None:
        super().__init__(source, trainer, seed, "score")
        self.is_filler = self._is_even = False
        self.fixed_seed: int | None = None
        self.batches = self._draw(derive_seed(self.seed, "score"))

    def first_order(self) -> list[list[Any]]:
        return self.batches

    def even_out(self) -> None:
        """Share the last round's samples equally, for code that averages each rank's by hand."""
        self._is_even = bool(self.source.batch_size)
        self.batches = self._draw(derive_seed(self.seed, "score"))

    def __len__(self) -> int:
        return -(-len(self.batches) // self.trainer.world_size)

    def __iter__(self) -> Iterator[Any]:
        trainer, epoch = self.trainer, self.trainer.current_epoch
        loaders = [one for one in scoring_loaders(trainer) if isinstance(one, ScoringLoader)]
        place, stage = loaders.index(self) if self in loaders else 0, str(trainer.state.stage)
        # Every pass draws anew. `eval` has the checkpoint's epoch and step, so it repeats a score.
        occasion = derive_seed(self.seed, stage, place, epoch, trainer.global_step)
        if len(batches := self._draw(occasion)) == len(self.batches):  # Lightning has counted them
            self.batches = batches
        # A hook may have set a seed, so that every validation has the same noise.
        self.fixed_seed = loaders[0].fixed_seed if place else seed_set_by_user()
        if self.fixed_seed is not None:
            occasion = derive_seed(self.fixed_seed, stage, place)
        slots = accumulate(map(len, self.batches), initial=0)
        everyone = list(map(partial(BatchIndices, epoch, occasion=occasion), slots, self.batches))
        own = everyone[trainer.global_rank :: trainer.world_size]
        fillers = everyone[: len(self) - len(own)]
        padded = own + [replace(f, indices=f.indices[:1]) if self._is_even else f for f in fillers]
        fetched = through_own_iter(self.source, partial(self.fetcher.fetch, padded))
        for number, (ticket, batch) in enumerate(zip(padded, fetched, strict=False)):
            self.is_filler = number >= len(own)
            seed_all(occasion, ticket.first_slot, self.is_filler * trainer.global_rank)
            yield batch

    def _draw(self, seed: int) -> list[list[Any]]:
        if self.source.batch_size is None:
            return draw(self.source.batch_sampler, seed, epoch=0)
        order, ranks = draw(self.source.sampler, seed, epoch=0), self.trainer.world_size
        size = max(1, self.source.batch_size // (ranks * self.trainer.accumulate_grad_batches))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        if self._is_even:
            last_round = len(batches) % ranks or ranks
            rest = [index for batch in batches[-last_round:] for index in batch]
            cuts = pairwise(-(-len(rest) * rank // ranks) for rank in range(ranks + 1))
            batches[-last_round:] = [rest[a:b] for a, b in cuts if a < b]
        return batches


def _split(batch: BatchIndices, shares: int) -> list[BatchIndices]:
    """Cut a global batch into micro-batches. One that is too short repeats its samples."""
    indices = batch.indices * (1 if len(batch.indices) >= shares else shares)
    size = max(len(batch.indices), shares)
    cuts = pairwise(size * share // shares for share in range(shares + 1))
    return [BatchIndices(batch.epoch, batch.first_slot + a, indices[a:b]) for a, b in cuts]
