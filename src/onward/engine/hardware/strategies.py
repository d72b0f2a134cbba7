"""Lightning's strategies, with every DataLoader passed through the engine's wrappers."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from onward.engine.hardware.team import Team
from onward.engine.resume.lightning_internals import stop_workers
from onward.engine.resume.loader import ScoringLoader, SeekableLoader, TrainingLoader, is_seekable
from onward.engine.resume.position import Position
from onward.engine.resume.stream import StreamLoader


class WrapsLoaders(Strategy):
    """The seam between a task's ordinary DataLoaders and exact resume."""

    def __init__(
        self,
        seed: int,
        start: Position = Position(),  # noqa: B008
        stream_state: Callable[[], Any] = lambda: None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.seed, self.start, self.stream_state = seed, start, stream_state
        self._wrapped: list[SeekableLoader] = []

    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module is not None
        trainer: Trainer = self.lightning_module.trainer
        if is_seekable(dataloader):
            self._wrapped.append(
                TrainingLoader(dataloader, trainer, self.seed, self.start)
                if trainer.training
                else ScoringLoader(dataloader, trainer, self.seed)
            )
            return self._wrapped[-1]
        if not trainer.training:
            return dataloader
        stream = StreamLoader(dataloader, trainer, self.seed, self.start)
        stream.start_state = self.stream_state()
        return stream

    def teardown(self) -> None:
        while self._wrapped:
            stop_workers(self._wrapped.pop().fetcher.loader)
        super().teardown()


class OneDevice(WrapsLoaders, SingleDeviceStrategy):
    pass


class DataParallel(WrapsLoaders, DDPStrategy):
    def __init__(self, team: Team, **options: Any) -> None:
        # Looking for unused parameters lets layers unfreeze later. It also stops DDP from
        # regrouping its buckets after a launch's first step, which reorders sums of 3 or more.
        super().__init__(
            cluster_environment=TeamEnvironment(team), find_unused_parameters=True, **options
        )

    def on_validation_start(self) -> None:
        """Score the first rank's BatchNorm statistics everywhere: those are what gets saved."""
        assert self.lightning_module is not None
        for buffer in self.lightning_module.buffers():
            torch.distributed.broadcast(buffer, src=0)


class TeamEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks are there already."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self.team = team

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.team.local_rank

    def node_rank(self) -> int:
        return self.team.rank // self.team.local_size
