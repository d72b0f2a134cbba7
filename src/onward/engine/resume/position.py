"""Where a run is, and which samples come next."""

import copy
from dataclasses import dataclass
from itertools import cycle, islice
from operator import length_hint
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from onward.engine.errors import UserError
from onward.engine.resume.generators import is_generator, own_seeds, seed_generator
from onward.engine.resume.seeding import seeded


@dataclass(frozen=True)
class Position:
    """Counted in samples over all ranks, so it means the same on any number of devices."""

    epoch: int = 0
    samples: int = 0

    def samples_done_in(self, epoch: int) -> int:
        return self.samples if epoch == self.epoch else 0


def draw(sampler: Any, seed: int, epoch: int) -> list[Any]:
    """What any sampler yields, made a function of (seed, epoch)."""
    for layer in _layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
    own = _order_generators(*_layers(sampler))
    # Each of its own generators gets a stream, and the global ones the next.
    keys = [(seed, "order", epoch), *((seed, "order", epoch, n) for n in range(len(own)))]
    for generator, key in zip(own.values(), keys, strict=False):
        seed_generator(generator, *key)
    with seeded(*keys[-1]):
        return list(sampler)


def is_endless(loader: DataLoader) -> bool:
    """Whether its sampler has no length, and goes on far past the data set's."""
    sampler = (
        loader.sampler
        if loader.batch_size or loader.batch_sampler is None
        else loader.batch_sampler
    )
    if length_hint(sampler, 2**40) < 2**40:
        return False
    far = 10 * length_hint(loader.dataset) + 10_000
    with seeded("endless"):
        return next(islice(sampler, far, None), None) is not None


def is_distributed(sampler: Any) -> bool:
    return any(isinstance(layer, DistributedSampler) for layer in _layers(sampler))


def share(items: list[Any], rank: int, ranks: int, done: int = 0) -> list[Any]:
    """As a DistributedSampler deals: in turn, with the first items repeated to even ranks out."""
    return [*items[done:], *islice(cycle(items), (done - len(items)) % ranks)][rank::ranks]


def in_batches(order: list[Any], size: int, drop_last: bool) -> list[list[Any]]:
    end = len(order) - len(order) % size * drop_last
    return [order[start : start + size] for start in range(0, end, size)]


def order_seeds(loader: DataLoader) -> list[int | str]:
    """The seeds that the user gave the loader and its samplers."""
    seeds: list[int | str] = []
    for part in (loader, loader.sampler, *_layers(loader.batch_sampler)):
        seeds += own_seeds(_order_generators(part)).values()
        if type(part) is DistributedSampler and part.seed:
            seeds.append(part.seed)
    return seeds


def copy_with(original: Any, /, **attributes: Any) -> Any:
    """Of a sampler or a DataLoader, which would refuse to have them set."""
    twin = copy.copy(original)
    vars(twin).update(attributes)
    return twin


def _order_generators(*holders: Any) -> dict[str, Any]:
    """Their own attributes, and not those of the data set that a sampler refers to."""
    held = (pair for holder in holders for pair in getattr(holder, "__dict__", {}).items())
    found = {id(one): (name, one) for name, one in held if is_generator(one)}
    return {name + "'" * place: one for place, (name, one) in enumerate(found.values())}


def _layers(sampler: Any) -> list[Any]:
    return [sampler, sampler.sampler] if hasattr(sampler, "sampler") else [sampler]


def batch_shares(trainer: Any) -> int:
    """The number of micro-batches in one optimizer step, over all ranks."""
    return trainer.world_size * trainer.accumulate_grad_batches if trainer else 1


def micro_batch_size(batch_size: int, shares: int) -> int:
    if batch_size % shares:
        below = batch_size // shares * shares
        nearest = " or ".join(f"data.batch_size={size}" for size in (below, below + shares) if size)
        raise UserError(
            f"A batch of {batch_size} cannot be shared equally by {shares} micro-batches "
            "(processes x accumulate_grad_batches).",
            f"Use {nearest}. It is the batch of one optimizer step, over all devices.",
        )
    return batch_size // shares


def loader_batch_size(trainer: Any, size: int) -> int:
    """The micro-batch of a loader whose `batch_size` is `size`."""
    if not trainer.split_batches:
        return size
    shares, holders = batch_shares(trainer), (trainer.datamodule, trainer.lightning_module)
    for holder in holders if trainer.split_batches == "unless_divided" else ():
        whole = getattr(holder, "hparams", {}).get("batch_size", getattr(holder, "batch_size", 0))
        if isinstance(whole, int) and size in (whole // trainer.world_size, whole // shares):
            size = whole
            break
    return micro_batch_size(size, shares) if trainer.training else max(1, size // shares)
