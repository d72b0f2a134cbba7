"""Training from an iterable, which cannot be told where to start."""

import copy
import logging
from collections.abc import Generator, Iterable, Iterator
from itertools import count
from typing import Any

from lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset

from onward.engine.resume.lightning_internals import training_loaders
from onward.engine.resume.loader import worker_options
from onward.engine.resume.position import Position, loader_batch_size, order_seeds
from onward.engine.resume.seeding import derive_seed, seed_all
from onward.engine.resume.several import Laps

log = logging.getLogger(__name__)
END = object()


class StreamLoader:
    """Resumes from the stream's own `state_dict`, or else by reading the epoch again."""

    def __init__(self, source: Iterable, trainer: Trainer, seed: int, start: Position) -> None:
        self.trainer, self.start = trainer, start
        own = order_seeds(source) if isinstance(source, DataLoader) else []
        self.seed = derive_seed(seed, *own) if own else seed
        self.source: Any = _with_micro_batches(source, trainer)
        batch_size = getattr(self.source, "batch_size", None) or 1
        self.samples_per_batch = batch_size * trainer.world_size
        self._laps = Laps()
        self.keeper = _stateful_part(self.source)
        """The loader or data set that has a `state_dict`, if either does."""
        self.start_state: Any = None
        self.states: dict[int, Any] = {}
        """The stream's state before each of the latest batches: Lightning reads one ahead."""
        if self.keeper is None:
            log.warning(
                "The training batches come from an iterable without state_dict() and "
                "load_state_dict() in this process. A resume reads the epoch again up to its "
                "position, and is exact only if the stream repeats itself."
            )
        if trainer.world_size > 1:
            log.warning("Each process reads the iterable itself: it must split its data by rank.")

    def __len__(self) -> int:
        return len(self.source)  # a TypeError tells Lightning that the length is unknown

    def __iter__(self) -> Iterator[Any]:
        if len(training_loaders(self.trainer)) > 1:
            yield from self._laps.following(self, self._lap)
            return
        is_first = self.trainer.current_epoch == self.start.epoch
        done = self.batches_done_at_start() if is_first else 0
        # Also between epochs: a stream may go on where the epoch before left it.
        seeks = is_first and self.keeper is not None and self.start_state is not None
        if seeks:
            self.keeper.load_state_dict(copy.deepcopy(self.start_state))
        yield from self._lap(self.seed, done, first=done if seeks else 0)

    def batches_done_at_start(self) -> int:
        return self.start.samples // self.samples_per_batch

    def samples_before(self, batch_idx: int) -> int:
        return batch_idx * self.samples_per_batch

    def describe_batch(self) -> list[str]:
        return []

    def _lap(self, seed: int, skip: int, first: int = 0) -> Generator[Any, None, int]:
        """`first` is the number of the batch that the source gives next."""
        epoch, rank = self.trainer.current_epoch, self.trainer.global_rank
        if generator := getattr(self.source, "generator", None):
            generator.manual_seed(derive_seed(seed, "stream workers", epoch, rank))
        seed_all(seed, "stream", epoch)
        batches = iter(self.source)
        self._keep_state(before=first)
        for number in count(first):
            seed_all(seed, "stream", epoch, number, rank)
            if (batch := next(batches, END)) is END:
                break
            self._keep_state(before=number + 1)
            if number >= skip:
                yield batch
        self._keep_state(before=number)  # it may have rewound itself for the next epoch
        return number

    def _keep_state(self, before: int) -> None:
        if self.keeper is not None:
            self.states[before] = copy.deepcopy(self.keeper.state_dict())
            self.states.pop(before - 3, None)


def _with_micro_batches(source: Any, trainer: Trainer) -> Iterable:
    """With our workers and `split_batches` obeyed, if it is a loader that we can make again."""
    if type(source) is not DataLoader or not isinstance(source.dataset, IterableDataset):
        return source
    size = source.batch_size and loader_batch_size(trainer, source.batch_size)
    options = worker_options(source)
    options["persistent_workers"] = False  # new seeds each epoch
    return DataLoader(
        source.dataset, size, collate_fn=source.collate_fn, drop_last=source.drop_last, **options
    )


def _stateful_part(source: Any) -> Any:
    """The loader or its data set, whichever has a state that this process can see."""
    dataset = None if getattr(source, "num_workers", 0) else getattr(source, "dataset", None)
    return next(
        (holder for holder in (source, dataset) if hasattr(holder, "load_state_dict")), None
    )
