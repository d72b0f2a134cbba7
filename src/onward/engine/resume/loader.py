"""Wrappers that make an ordinary DataLoader seekable and share it out over ranks."""

import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice, pairwise, zip_longest
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from onward.engine import console
from onward.engine.errors import UserError, argument
from onward.engine.resume.batch_source import BatchSource, draws_at
from onward.engine.resume.generators import Seeds, generators_of, own_seeds, reseed_generators
from onward.engine.resume.lightning_internals import is_fetching, scoring_loaders, training_loaders
from onward.engine.resume.position import (
    Position,
    batch_shares,
    draw,
    in_batches,
    is_distributed,
    is_endless,
    loader_batch_size,
    order_seeds,
    share,
)
from onward.engine.resume.seeding import derive_seed, seed_all, seed_host, seed_set_by_user
from onward.engine.resume.several import Laps
from onward.engine.resume.signals import die_with_parent, ignore_stop_signals

HIDDEN = ("source", "load_state_dict")
"""Not offered by a wrapper. Lightning would take it for a loader whose state it must save."""


@dataclass(frozen=True)
class BatchIndices:
    """One micro-batch: everything that its content depends on."""

    epoch: int
    first_slot: int
    """Where in the epoch's order it starts. A sample's randomness follows from its slot."""
    indices: list[Any]
    stride: int = 1
    """From one sample's slot to the next. Those between belong to other ranks."""
    occasion: int | None = None
    """Tells one validation or test from another, where the epoch does not."""


class BatchDataset(Dataset):
    """Fetches a batch with its own seed, so the number of workers never changes it.

    A data set with `seed_each_sample = True` gets a seed for each sample, at about 20 microseconds
    each, and its `set_epoch` is called. Its augmentation is then also the same for any batch size
    and number of ranks.
    """

    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.is_batched = loader.batch_sampler is not None
        self.seed, self.stage = seed, stage
        self.own_seeds: Seeds = {}
        self._generators: tuple[int, dict[str, Any]] = -1, {}

    def __getitem__(self, batch: BatchIndices) -> Any:
        dataset, indices, slot = self.dataset, batch.indices, batch.first_slot
        seeds_each = getattr(dataset, "seed_each_sample", False)
        if (seeds_each or isinstance(dataset, BatchSource)) and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(batch.epoch)
        keys = self.seed, self.stage, batch.epoch if batch.occasion is None else batch.occasion
        if isinstance(dataset, BatchSource):
            draws = draws_at(slot, len(indices) * batch.stride, *keys)
            return dataset.batch(indices, draws[:: batch.stride])
        if self._generators[0] != batch.epoch:  # training may have replaced a transform
            self._generators = batch.epoch, generators_of(dataset, self.collate)
        reseed_generators(self._generators[1], self.own_seeds, "own", *keys, slot)
        seed_host(*keys, slot)
        if not self.is_batched:
            return self.collate(dataset[indices[0]])
        if seeds_each:
            samples = []
            for number, index in enumerate(indices):
                seed_host(*keys, slot + number * batch.stride)
                samples.append(dataset[index])
            return self.collate(samples)
        fetch = getattr(dataset, "__getitems__", None)
        return self.collate(fetch(indices) if fetch else [dataset[index] for index in indices])


class Fetcher:
    """A DataLoader like the user's, with the same workers, that is told what to fetch."""

    def __init__(self, loader: DataLoader, seed: int, stage: str) -> None:
        self.source, self._wanted = loader, list[BatchIndices]()
        self.loader = DataLoader(
            BatchDataset(loader, seed, stage),
            batch_size=None,
            sampler=self._wanted,
            collate_fn=_unchanged,
            **worker_options(loader),
        )

    def fetch(self, batches: list[BatchIndices]) -> Iterator[Any]:
        self.loader.dataset.collate = self.source.collate_fn  # type: ignore[attr-defined]
        fetched: Iterator[Any]
        if not (self.loader.num_workers or self.loader.pin_memory):
            fetched = map(self.loader.dataset.__getitem__, batches)  # a DataLoader only adds time
        else:
            self._wanted[:] = batches
            fetched = iter(self.loader)
        has_hook = hasattr(type(self.source.dataset), "read_ahead")
        return self._reading_ahead(batches, fetched) if has_hook else fetched

    def _reading_ahead(self, batches: list[BatchIndices], fetched: Iterator[Any]) -> Iterator[Any]:
        """A data set's `read_ahead(indices)` gives an iterator, to step before each sample."""
        dataset: Any = self.source.dataset
        steps = dataset.read_ahead(index for batch in batches for index in batch.indices)
        sizes = (len(batch.indices) for batch in batches)
        in_flight = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        deque(islice(steps, sum(islice(sizes, in_flight + 1))), 0)
        for batch in fetched:
            yield batch
            deque(islice(steps, next(sizes, 0)), 0)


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
    if get_worker_info():  # litdata's workers may be threads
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
        and not is_endless(loader)
        and can_be_fed(loader)
    )


class SeekableLoader:
    """Stands in for the user's loader, whose attributes it still offers."""

    def __init__(self, source: DataLoader, trainer: Any, stage: str) -> None:
        self.source, self.trainer, self.world = source, trainer, trainer.world
        self.fetcher = Fetcher(source, trainer.seed, stage)
        self.micro_batch: int | None = None
        """None if `_sampler` gives whole batches, and not samples."""
        self._sampler: Any = source.batch_sampler
        self._drops_last = False
        if self._sampler is None:
            self._sampler, self.micro_batch = source.sampler, 1
        elif type(self._sampler) is BatchSampler or source.batch_size:
            batches: Any = self._sampler
            self._sampler, self._drops_last = batches.sampler, batches.drop_last
            self.micro_batch = loader_batch_size(trainer, batches.batch_size)
        plain = self._sampler if type(self._sampler) is DistributedSampler else None
        self._undoes_sharing = bool(
            plain and plain.num_replicas == self.world.size and not plain.drop_last
        )
        is_per_rank = is_distributed(self._sampler) or not trainer.use_distributed_sampler
        self.is_shared_out = self.world.size == 1 or self._undoes_sharing or not is_per_rank
        """Whether all ranks draw one order and take a share of it. Else each has its own."""
        is_subset = self.is_shared_out and type(source.dataset) is Subset
        self.subset = hash(frozenset(map(int, self.dataset.indices))) if is_subset else 0
        """A digest of which samples a split has given it."""
        seeds = [order_seeds(source), own_seeds(generators_of(source.dataset, source.collate_fn))]
        self.use_seeds(self.world.broadcast(seeds) if self.is_shared_out else seeds)
        if self.is_shared_out and self.world.size > 1:
            self._require_one_order()

    def use_seeds(self, seeds: list[Any]) -> None:
        """Those that the user gave: to the loader and its samplers, and to the data set."""
        self.user_seeds = of_order, of_dataset = seeds
        self.seed = derive_seed(self.trainer.seed, *of_order) if of_order else self.trainer.seed
        batches: Any = self.fetcher.loader.dataset
        batches.seed, batches.own_seeds = self.seed, of_dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in HIDDEN:
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook may exchange the loader's `collate_fn`."""
        object.__setattr__(self.source if name == "collate_fn" else self, name, value)

    def _order(self, seed: int, epoch: int) -> list[Any]:
        sampler = self._sampler
        if self._undoes_sharing:  # so that the order is the same on any number of ranks
            sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, seed)
        elif not self.is_shared_out and self.trainer.ranks_draw_apart and not self.user_seeds[0]:
            seed = derive_seed(seed, self.world.rank)
        return draw(sampler, seed, epoch)

    def _require_one_order(self) -> None:
        digest = derive_seed(repr(self._order(self.seed, 0)), self.subset)
        if len(set(self.world.all_gather(digest))) > 1:
            raise UserError(
                "A sampler or a data set differs from one process to the next. The Trainer shares "
                "the samples out too, so some would never be seen.",
                "Seed a random split alike in every process. If you share the samples out "
                f"yourself, set {argument('use_distributed_sampler', False)}.",
            )


class TrainingLoader(SeekableLoader):
    """Yields this rank's micro-batches of the current epoch, from the run's position on."""

    def __init__(self, source: DataLoader, trainer: Any, start: Position) -> None:
        super().__init__(source, trainer, "train")
        self.start = start
        self._length = len(self._plan(self.seed, epoch=0, done=0)[0])
        if not self._length:
            raise UserError(
                "The training data set is empty"
                + ", or smaller than the batch that drop_last asks for." * self._drops_last
                + "." * (not self._drops_last),
                "Check its path and any filter applied to it.",
            )
        self.samples_per_batch = (self.micro_batch or 1) * self.world.size
        self.latest: BatchIndices | None = None
        """The micro-batch that was yielded last."""
        self._starts: list[int] = []
        self._drawn: tuple[list[BatchIndices], int] = [], 0
        """This epoch's micro-batches, and how many of them to skip."""
        self._laps = Laps()

    def __len__(self) -> int:
        return self._length  # of the whole epoch, wherever we start in it

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning may call iter() early and twice, and only the used one runs.
        if not is_fetching(self.trainer):
            yield from self._pass_for_user()
        elif len(training_loaders(self.trainer)) > 1:
            yield from self._laps.following(self, self._lap)
        else:
            yield from self._read(*self._drawn)

    def draw_epoch(self) -> None:
        done = self.start.samples_done_in(self.trainer.current_epoch)
        if done and has_own_iter(self.source):
            self._drawn = self._begin(self.seed, 0), self.batches_done_at_start()
        else:
            self._drawn = self._begin(self.seed, done), 0

    def recount(self) -> bool:
        """Whether the current epoch has another length than the last, as a batch sampler's may."""
        before = self._length
        if self.micro_batch is None or not isinstance(self._sampler, Sized):
            self._length = len(self._plan(self.seed, self.trainer.current_epoch, done=0)[0])
        return self._length != before

    def batches_done_at_start(self) -> int:
        return self._length - len(self._plan(self.seed, self.start.epoch, self.start.samples)[0])

    def samples_before(self, batch_idx: int) -> int:
        starts = self._starts or self._plan(self.seed, self.trainer.current_epoch, 0)[1]
        return starts[min(batch_idx, len(starts) - 1)]

    def describe_batch(self) -> list[str]:
        """Names for the samples that were yielded last, from the data set's `describe` if any."""
        describe = getattr(self.source.dataset, "describe", "sample {}".format)
        return [str(describe(index)) for index in self.latest.indices] if self.latest else []

    def _plan(self, seed: int, epoch: int, done: int) -> tuple[list[list[Any]], list[int]]:
        """This rank's batches from `done` samples on, and the position before and after each."""
        order, rank, ranks = self._order(seed, epoch), self.world.rank, self.world.size
        if self.micro_batch is None:
            return self._plan_whole_batches(order, done)
        if self.trainer.overfit_batches:  # it turns shuffling off, and sorted data has one class
            random.Random(seed).shuffle(order)
        if done:  # the data may have shrunk, or the batch grown, since the position was saved
            length = len(order) * (1 if self.is_shared_out else ranks)
            least = self.samples_per_batch if self._drops_last else 1
            done = max(0, min(done, length - least))
        own = share(order, rank, ranks, done) if self.is_shared_out else order[done // ranks :]
        batches = in_batches(own, self.micro_batch, self._drops_last)
        return batches, list(accumulate((len(b) * ranks for b in batches), initial=done))

    def _plan_whole_batches(self, order: list[Any], done: int) -> tuple[list[Any], list[int]]:
        if self.trainer.split_batches:
            count = batch_shares(self.trainer) // (1 if self.is_shared_out else self.world.size)
            order = [part for batch in order for part in _split(list(batch), count)]
        if self.is_shared_out:
            shares = [share(order, rank, self.world.size) for rank in range(self.world.size)]
        else:
            shares = self.world.all_gather(order)
        sizes = (sum(map(len, turn)) for turn in zip_longest(*shares, fillvalue=()))
        starts, own = list(accumulate(sizes, initial=0)), shares[self.world.rank]
        skip = max(0, min(bisect_left(starts, done), len(own) - 1))
        return list(map(list, own[skip:])), starts[skip:]

    def _begin(self, seed: int, done: int) -> list[BatchIndices]:
        batches, starts = self._plan(seed, self.trainer.current_epoch, done)
        self._starts = [0] * (self._length - len(batches)) + starts
        return self._with_slots(batches, starts)

    def _with_slots(self, batches: list[list[Any]], starts: list[int]) -> list[BatchIndices]:
        epoch, world = self.trainer.current_epoch, self.world
        return [
            BatchIndices(epoch, start + world.rank, indices, world.size)
            for indices, start in zip(batches, starts, strict=False)
        ]

    def _pass_for_user(self) -> Iterator[Any]:
        """A whole epoch, for a hook that reads the loader itself. Training's place is untouched."""
        epoch, step = self.trainer.current_epoch, self.trainer.global_step
        seed = derive_seed(self.seed, "user", step)
        batches = self._with_slots(*self._plan(seed, epoch, 0))
        fetch = partial(Fetcher(self.source, seed, "train").fetch, batches)
        return through_own_iter(self.source, fetch)

    def _lap(self, seed: int, skip: int) -> Generator[Any, None, int]:
        # A sample's randomness follows from its slot, so each lap gets slots of its own.
        batches = [replace(b, first_slot=b.first_slot + seed) for b in self._begin(seed, 0)]
        yield from self._read(batches, skip)
        return len(batches)

    def _read(self, batches: list[BatchIndices], skip: int) -> Iterator[Any]:
        if not has_own_iter(self.source):
            return self._fetch(batches[skip:])
        # What it does to a batch may depend on those before, so it sees them all again.
        seed_all(self.seed, "own iter", batches[0].epoch, batches[0].first_slot)
        return islice(through_own_iter(self.source, partial(self._fetch, batches)), skip, None)

    def _fetch(self, batches: list[BatchIndices]) -> Iterator[Any]:
        for indices, batch in zip(batches, self.fetcher.fetch(batches), strict=True):
            self.latest = indices
            seed_all(
                self.seed, "transfer", indices.epoch, indices.first_slot
            )  # for the batch hooks
            yield batch


class ScoringLoader(SeekableLoader):
    """Gives whole batches to the ranks in turn, so that each sample is scored exactly once.

    Ranks must run equally many batches. One that has run out repeats a batch, with `is_filler`
    set, and `CountOnce` takes that batch out of the metrics again.
    """

    def __init__(self, source: DataLoader, trainer: Any, evens_out: bool = True) -> None:
        """`evens_out` shares the last samples equally, for code that averages each rank's."""
        super().__init__(source, trainer, "score")
        self._evens_out = evens_out and bool(self.micro_batch) and not self._drops_last
        self._ranks: int = self.world.size if self.is_shared_out else 1
        self._rank: int = self.world.rank % self._ranks
        self.is_filler = False
        self.fixed_seed: int | None = None
        self.batches = self._draw(derive_seed(self.seed, "score"))

    def __len__(self) -> int:
        return -(-len(self.batches) // self._ranks)

    def __iter__(self) -> Iterator[Any]:
        trainer, epoch = self.trainer, self.trainer.current_epoch
        loaders = [one for one in scoring_loaders(trainer) if isinstance(one, ScoringLoader)]
        place, stage = loaders.index(self) if self in loaders else 0, str(trainer.state.stage)
        # Every pass draws anew. `eval` has the checkpoint's epoch and step, so it repeats a score.
        again = (
            [trainer.scorings_done] if trainer.scorings_done and trainer.state.fn != "fit" else []
        )
        occasion = derive_seed(self.seed, stage, place, epoch, trainer.global_step, *again)
        if len(batches := self._draw(occasion)) == len(self.batches):  # Lightning has counted them
            self.batches = batches
        # A hook may have set a seed, so that every validation has the same noise.
        self.fixed_seed = loaders[0].fixed_seed if place else seed_set_by_user()
        if self.fixed_seed is not None:
            occasion = derive_seed(self.fixed_seed, stage, place)
        if self._ranks < self.world.size:
            occasion = derive_seed(occasion, self.world.rank)
        slots = accumulate(map(len, self.batches), initial=0)
        everyone = list(map(partial(BatchIndices, epoch, occasion=occasion), slots, self.batches))
        own = everyone[self._rank :: self._ranks]
        fillers = everyone[: len(self) - len(own)]
        own += [replace(f, indices=f.indices[:1]) if self._evens_out else f for f in fillers]
        fetched = through_own_iter(self.source, partial(self.fetcher.fetch, own))
        for number, (indices, batch) in enumerate(zip(own, fetched, strict=False)):
            self.is_filler = number >= len(own) - len(fillers)
            seed_all(occasion, indices.first_slot, self.is_filler * self._rank)
            yield batch

    def _draw(self, seed: int) -> list[list[Any]]:
        if self.micro_batch is None:
            return self._order(seed, epoch=0)
        batches = in_batches(self._order(seed, epoch=0), self.micro_batch, self._drops_last)
        if self._evens_out:
            last_round = len(batches) % self._ranks or self._ranks
            rest = [index for batch in batches[-last_round:] for index in batch]
            cuts = pairwise(-(-len(rest) * rank // self._ranks) for rank in range(self._ranks + 1))
            batches[-last_round:] = [rest[a:b] for a, b in cuts if a < b]
        return batches


def _split(batch: list[Any], count: int) -> list[list[Any]]:
    """Cut a batch into micro-batches. One that is too short repeats its samples."""
    return [
        share(batch, part, count) if len(batch) < count else batch[part::count]
        for part in range(count)
    ]


def has_own_iter(loader: object) -> bool:
    """One that has a state, as torchdata's does, only overrides it to keep its place."""
    is_overridden = isinstance(loader, DataLoader) and type(loader).__iter__ != DataLoader.__iter__
    return is_overridden and not hasattr(loader, "load_state_dict")


def through_own_iter(loader: DataLoader, batches: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The loader's own `__iter__`, in which `super().__iter__()` gives `batches()`."""
    if not has_own_iter(loader):
        return batches()
    source = type("Fed", (DataLoader,), {"__iter__": lambda _: batches()})
    twin: Any = object.__new__(type(type(loader).__name__, (type(loader), source), {}))
    twin.__dict__ = vars(loader)
    return iter(twin)


def can_be_fed(loader: DataLoader) -> bool:
    """Whether it makes one pass over what `super().__iter__()` gives."""

    def stop() -> Iterator[Any]:
        raise _Asked

    if has_own_iter(loader) and type(loader).__len__ != DataLoader.__len__:
        return False
    with suppress(_Asked):
        next(through_own_iter(loader, stop), None)
        return False
    return True


class _Asked(BaseException):
    pass
