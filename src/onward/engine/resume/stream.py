"""Training from an iterable, which cannot be told where to start."""

import logging
from collections.abc import Generator, Iterable, Iterator
from itertools import count
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from onward.engine.checkpoint.compare import digest_of
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.resume.generators import generators_of, own_seeds, reseed_generators
from onward.engine.resume.lightning_internals import training_loaders
from onward.engine.resume.loader import HIDDEN, worker_options
from onward.engine.resume.own_place import OwnPlace, keeper_of
from onward.engine.resume.position import Position, copy_with, loader_batch_size, order_seeds
from onward.engine.resume.seeding import derive_seed, seed_all
from onward.engine.resume.several import Laps

log = logging.getLogger(__name__)
END = object()


class StreamLoader:
    """Resumes from the stream's own `state_dict`, or else by reading the epoch again."""

    def __init__(self, source: Iterable, trainer: Any, start: Position, saved: Any = None) -> None:
        """`saved` is what `place_before` gave."""
        self.trainer, self.start, self._saved = trainer, start, saved
        own = order_seeds(source) if isinstance(source, DataLoader) else []
        self.seed = derive_seed(trainer.seed, *own) if own else trainer.seed
        self.source: Any = _with_our_workers(source, trainer)
        self.samples_per_batch = (getattr(self.source, "batch_size", 1) or 1) * trainer.world_size
        self._own_place = OwnPlace(self.source) if keeper_of(self.source) is not None else None
        self._laps, self._is_checked = Laps(), False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in HIDDEN:
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        return len(self.source)  # a TypeError tells Lightning that the length is unknown

    def __iter__(self) -> Iterator[Any]:
        if len(training_loaders(self.trainer)) > 1:
            self._own_place = None
            yield from self._laps.following(self, self._lap)
        elif self.trainer.current_epoch == self.start.epoch:
            yield from self._lap(self.seed, self.batches_done_at_start(), self._saved)
        else:
            yield from self._lap(self.seed, 0)

    def batches_done_at_start(self) -> int:
        return self.start.samples // self.samples_per_batch

    def samples_before(self, batch_idx: int) -> int:
        return batch_idx * self.samples_per_batch

    def place_before(self, batch_idx: int) -> dict[str, Any] | None:
        return self._own_place.before.get(batch_idx) if self._own_place else None

    def describe_batch(self) -> list[str]:
        return []

    def _lap(self, seed: int, skip: int, saved: Any = None) -> Generator[Any, None, int]:
        trainer, place, first = self.trainer, self._own_place, 0
        epoch, rank = trainer.current_epoch, trainer.global_rank
        workers_seed = derive_seed(seed, "stream workers", epoch, rank)
        if generator := getattr(self.source, "generator", None):
            generator.manual_seed(workers_seed)
        seed_all(seed, "stream", epoch)
        if place:
            is_cut = trainer.limit_train_batches != 1.0
            batches, first = place.open(epoch, workers_seed, is_cut, saved, skip)
        else:
            generators = generators_of(self.source)
            reseed_generators(generators, own_seeds(generators), seed, "stream", epoch)
            batches = iter(self.source)
        for number in count(first):
            seed_all(seed, "stream", epoch, number, rank)
            batch = next(batches, END)
            if place:
                place.move_on(batch is END, is_last=number + 1 == trainer.num_training_batches)
            if not self._is_checked:
                self._check(batch)
            if batch is END:
                break
            if number >= skip:
                yield batch
        return number

    def _check(self, batch: Any) -> None:
        self._is_checked = True
        if not (self._own_place and self._own_place.covers_data_set):
            log.warning(
                "The training batches come from an endless sampler, or from an iterable without "
                "state_dict() and load_state_dict() in this process. A resume reads the epoch "
                "again up to its position, and is exact only if the stream repeats itself."
            )
        ranks = self.trainer.world.all_gather([digest_of(t) for _, t in tensors_in(batch)])
        if ranks[0] and ranks[0] in ranks[1:]:
            log.warning(
                "Two processes read the same batch. Each process reads the iterable itself, so it "
                "must split its data by rank."
            )


def _with_our_workers(source: Any, trainer: Any) -> Iterable:
    """A copy, so that a data module which loads a state into its loader does not disturb this."""
    if not isinstance(source, DataLoader):
        return source
    options = worker_options(source)
    options["generator"] = source.generator or options["generator"]
    if type(source) is not DataLoader or not isinstance(source.dataset, IterableDataset):
        return copy_with(source, **{key: options[key] for key in ("worker_init_fn", "generator")})
    size = source.batch_size and loader_batch_size(trainer, source.batch_size)
    options["persistent_workers"] = False  # new seeds each epoch
    return DataLoader(
        source.dataset, size, collate_fn=source.collate_fn, drop_last=source.drop_last, **options
    )
