"""Where a run is, and which samples come next."""

import copy
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, islice, zip_longest
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from onward.engine.errors import UserError
from onward.engine.resume.generators import generators_of, own_seeds, seed_generator
from onward.engine.resume.seeding import seeded


@dataclass(frozen=True)
class Position:
    """Counted in samples over all ranks, so it means the same on any number of devices."""

    epoch: int = 0
    samples: int = 0

    def samples_done_in(self, epoch: int) -> int:
        return self.samples if epoch == self.epoch else 0


def global_batches(
    loader: DataLoader, seed: int, epoch: int, done: int = 0, mix: bool = False
) -> list[list[Any]]:
    """The indices of each optimizer step of an epoch, from `done` samples on.

    The tail rule: a short last batch is filled up from the start of the epoch's order, unless the
    loader says `drop_last`. So every step has the same size, and every sample is seen.
    """
    if loader.batch_size is None:
        return _skip(draw(loader.batch_sampler, seed, epoch), done)
    order, size = draw(loader.sampler, seed, epoch), loader.batch_size
    if mix:  # overfit_batches turns shuffling off, and sorted data would give one class
        random.Random(seed).shuffle(order)
    batches = [order[start : start + size] for start in range(done, len(order), size)]
    if batches and len(batches[-1]) < size and loader.drop_last and len(order) > size:
        batches.pop()
    elif batches:
        batches[-1] += islice(cycle(order), size - len(batches[-1]))
    return batches


def draw(sampler: Any, seed: int, epoch: int) -> list[Any]:
    """What any sampler yields, made a function of (seed, epoch)."""
    # Sharing out over ranks is our job, so a sampler that does so is made to give everything.
    if type(sampler) is DistributedSampler:
        sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, seed)
    elif isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        shares = [
            _drawn(copy_with(sampler, rank=r), seed, epoch) for r in range(sampler.num_replicas)
        ]
        return [item for turn in zip_longest(*shares) for item in turn if item is not None]
    inner = getattr(sampler, "sampler", None)
    if isinstance(inner, DistributedSampler) and inner.num_replicas > 1:
        sampler = copy_with(sampler, sampler=draw(inner, seed, epoch))
    return _drawn(sampler, seed, epoch)


def order_seeds(loader: DataLoader) -> list[int | str]:
    """The seeds that the user gave the loader and its samplers."""
    seeds: list[int | str] = []
    for part in (loader, loader.sampler, *_layers(loader.batch_sampler)):
        seeds += own_seeds(part).values()
        if type(part) is DistributedSampler and part.seed:
            seeds.append(part.seed)
    return seeds


def copy_with(original: Any, /, **attributes: Any) -> Any:
    """Of a sampler or a DataLoader, which would refuse to have them set."""
    twin = copy.copy(original)
    vars(twin).update(attributes)
    return twin


def _layers(sampler: Any) -> list[Any]:
    return [sampler, sampler.sampler] if hasattr(sampler, "sampler") else [sampler]


def _drawn(sampler: Any, seed: int, epoch: int) -> list[Any]:
    for layer in _layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
    own = {id(one): one for layer in _layers(sampler) for one in generators_of(layer).values()}
    # Each of its own generators gets a stream, and the global ones the next.
    keys = [(seed, "order", epoch), *((seed, "order", epoch, n) for n in range(len(own)))]
    for generator, key in zip(own.values(), keys, strict=False):
        seed_generator(generator, *key)
    with seeded(*keys[-1]):
        return list(sampler)


def _skip(batches: Iterable[list[Any]], samples: int) -> list[list[Any]]:
    remaining = []
    for batch in batches:
        if samples <= 0:
            remaining.append(list(batch))
        samples -= len(batch)
    return remaining


def micro_batch_size(batch_size: int, ranks: int, accumulation: int) -> int:
    shares = ranks * accumulation
    if batch_size % shares:
        below = batch_size // shares * shares
        nearest = " or ".join(f"data.batch_size={size}" for size in (below, below + shares) if size)
        raise UserError(
            f"A batch of {batch_size} cannot be shared equally by {ranks} process(es) x "
            f"{accumulation} accumulation step(s).",
            f"Use {nearest}. It is the batch of one optimizer step, over all devices.",
        )
    return batch_size // shares
