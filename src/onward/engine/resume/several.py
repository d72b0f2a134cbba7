"""Training from several loaders: a dict, a list or a CombinedLoader of any mode."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning import Trainer

from onward.engine.resume.lightning_internals import training_iterator, training_loaders
from onward.engine.resume.seeding import derive_seed

Lap = Callable[[int, int], Generator[Any, None, int]]
"""One pass over a loader, from a seed and a count of batches to skip. It returns its length."""


class SeveralLoaders:
    """Their common position. It counts a batch of each, even of one that has run out."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.parts = trainer, training_loaders(trainer)
        self.samples_per_batch = sum(part.samples_per_batch for part in self.parts)

    def batches_done_at_start(self) -> int:
        return self.parts[0].start.samples // self.samples_per_batch

    def samples_before(self, batch_idx: int) -> int:
        return batch_idx * self.samples_per_batch

    def describe_batch(self) -> list[str]:
        return []


class Laps:
    """Lightning starts a shorter loader again within an epoch. Each lap has its own order."""

    def __init__(self) -> None:
        self._begun_by: object = None
        self._number = self._skip = 0

    def following(self, loader: Any, lap: Lap) -> Iterator[Any]:
        """What `iter(loader)` gives next. Laps from before the position come out empty."""
        several, epoch = SeveralLoaders(loader.trainer), loader.trainer.current_epoch
        if (iterator := training_iterator(loader.trainer)) is not self._begun_by:
            done = several.batches_done_at_start() if epoch == loader.start.epoch else 0
            self._begun_by, self._number, self._skip = iterator, 0, done
        while True:
            seed = derive_seed(loader.seed, "lap", several.parts.index(loader), self._number)
            length = yield from lap(seed, skip := self._skip)
            self._number, self._skip = self._number + 1, max(0, skip - length)
            # Lightning notes the end of the first lap, and expects a batch from any later one.
            if self._number == 1 or not 0 < length <= skip:
                return
