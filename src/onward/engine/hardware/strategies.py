"""Lightning's strategies, with every DataLoader passed through the engine's wrappers."""

import copy
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.utils.data import DataLoader

from onward.engine.checkpoint.archive import save_shards
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.errors import UserError, write_failure
from onward.engine.hardware import sharding
from onward.engine.hardware.world import World
from onward.engine.resume.differences import is_onwards
from onward.engine.resume.lightning_internals import stop_workers
from onward.engine.resume.loader import ScoringLoader, SeekableLoader, TrainingLoader, is_seekable
from onward.engine.resume.optimizer_state import parameters_in
from onward.engine.resume.position import Position, copy_with
from onward.engine.resume.seeding import derive_seed
from onward.engine.resume.stream import StreamLoader


class WrapsLoaders(Strategy):
    """Wraps a task's ordinary DataLoaders, so that they can resume exactly."""

    lightning_module: LightningModule  # never None by the time that a hook runs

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
        self.batch_size: int | None = None
        """`data.batch_size`, if the settings have it."""
        self._divided: list[tuple[Any, DataLoader]] = []
        self._has_whole_batch = False
        self.as_first_released = False
        """A run begun on several ranks by the first release keeps its batches and its scores."""
        self.when_built: Callable[[], None] = lambda: None
        """Called after `setup` and `configure_model`, and before any loader is asked for."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.when_built()

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        ranks = trainer.world_size
        # A CombinedLoader that is used again holds the wrappers of the last time.
        if isinstance(dataloader, SeekableLoader | StreamLoader):
            dataloader = dataloader.source
        declared = self._declared_batch(trainer) if isinstance(dataloader, DataLoader) else 0
        if trainer.training and declared and dataloader.batch_size == declared:
            # The code does not divide it, so another loader's smaller batch is meant as such.
            self._has_whole_batch = True
            while self._divided:
                wrapper, source = self._divided.pop()
                vars(wrapper).update(vars(self._wrap(source, trainer)))
        if self._has_whole_batch or not declared or dataloader.batch_size != declared // ranks:
            return self._wrap(dataloader, trainer)
        # The wrappers read `batch_size`, and not the batch sampler.
        whole = copy_with(dataloader, batch_size=dataloader.batch_size * ranks)
        wrapper = self._wrap(whole, trainer)
        self._divided += [(wrapper, dataloader)] if trainer.training else []
        return wrapper

    @property
    def found_batch_divided(self) -> bool:
        """Whether the user's code has already divided its `batch_size` among the ranks."""
        return bool(self._divided)

    def _wrap(self, dataloader: Any, trainer: Trainer) -> Any:
        if is_seekable(dataloader):
            self._wrapped.append(
                TrainingLoader(dataloader, trainer, self.seed, self.start)
                if trainer.training
                else self._for_scoring(dataloader, trainer)
            )
            return self._wrapped[-1]
        if not trainer.training:
            return dataloader
        stream = StreamLoader(dataloader, trainer, self.seed, self.start)
        stream.start_state = self.stream_state()
        return stream

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        try:
            super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:  # layers that `setup` makes cannot be compared any earlier
            reason = " ".join(str(error).split())[:400]
            raise UserError(
                f"The checkpoint's weights do not fit the model: {reason}",
                "Use the settings and the code that wrote it, or start a new run from it with "
                "model.weights=CHECKPOINT.",
            ) from None

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """ExactResume loads it again, once it has made the groups that training added."""
        if not self.awaits_groups(checkpoint):
            super().load_optimizer_state_dict(checkpoint)

    def awaits_groups(self, checkpoint: Mapping[str, Any]) -> bool:
        if "groups" not in checkpoint.get(KEY, {}).get("training", {}):
            return False
        saved = (state["param_groups"] for state in checkpoint["optimizer_states"])
        now = (optimizer.param_groups for optimizer in self.optimizers)
        sizes = ([[len(g["params"]) for g in groups] for groups in side] for side in (saved, now))
        return next(sizes) != next(sizes)

    def teardown(self) -> None:
        while self._wrapped:
            stop_workers(self._wrapped.pop().fetcher.loader)
        super().teardown()

    def _for_scoring(self, source: DataLoader, trainer: Trainer) -> ScoringLoader:
        loader = ScoringLoader(source, trainer, self.seed)
        is_users = not is_onwards(type(self.lightning_module))
        if is_users and not (trainer.predicting or self.as_first_released):
            loader.even_out()
        return loader

    def _declared_batch(self, trainer: Any) -> int:
        """0 if there is none, or nothing to divide it among."""
        if trainer.world_size == 1 or self.as_first_released:
            return 0
        sizes = [self.batch_size]
        for holder in (trainer.datamodule, self.lightning_module):
            sizes += [getattr(holder, "hparams", {}).get("batch_size")]
            sizes += [getattr(holder, "batch_size", None)]
        return next((size for size in sizes if isinstance(size, int)), 0)


class ResumableSingleDevice(WrapsLoaders, SingleDeviceStrategy):
    def __init__(self, local_rank: int, **options: Any) -> None:
        super().__init__(**options)
        self.local_rank = local_rank  # only local rank 0 calls prepare_data


class ResumableDDP(WrapsLoaders, DDPStrategy):
    def __init__(self, team: World, **options: Any) -> None:
        self.team, self.device = team, options.pop("device", None)
        # Looking for unused parameters lets layers unfreeze later. It also stops DDP from
        # regrouping its buckets after a launch's first step, which reorders sums of 3 or more.
        options["find_unused_parameters"] = True
        super().__init__(cluster_environment=WorldEnvironment(team), **options)

    @property
    def root_device(self) -> torch.device:
        """Lightning would look it up by local rank, but srun may show a rank only its own GPU."""
        return self.device or super().root_device

    def process_dataloader(self, dataloader: Any) -> Any:
        loader = super().process_dataloader(dataloader)
        if isinstance(loader, TrainingLoader | ScoringLoader):
            digest = derive_seed(repr(loader.first_order()))
            if len(set(self.team.all_gather(digest))) > 1:
                raise UserError(
                    "A sampler or a data set differs from one process to the next. Onward shares "
                    "the samples out itself, so some would never be seen.",
                    "Give every process the whole data, or subclass DistributedSampler.",
                )
        return loader

    def configure_ddp(self) -> None:
        self._unwatched = [p for p in self.lightning_module.parameters() if not p.requires_grad]
        super().configure_ddp()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP averages only what trained when it was set up. The ranks would drift apart."""
        if any(parameter.requires_grad for parameter in self._unwatched):
            self.model = self.lightning_module
            gc.collect()  # which takes the old wrapper's hooks off the parameters
            self.configure_ddp()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """A stock sampler repeats samples until the ranks have equally many. So does this."""
        if tensor.ndim and not self.lightning_module.trainer.training:
            (rows,) = self.team.all_max(len(tensor))
            if 0 < len(tensor) < rows:
                tensor = tensor[torch.arange(rows) % len(tensor)]
        return super().all_gather(tensor, group, sync_grads)

    def on_validation_start(self) -> None:
        """Score the first rank's BatchNorm statistics everywhere: those are what gets saved."""
        self.share_buffers()

    def share_buffers(self) -> None:
        buffers = [buffer.detach() for buffer in self.lightning_module.buffers()]
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
            alike = [buffer for buffer in buffers if buffer.dtype == dtype]
            flat = torch.cat([buffer.flatten() for buffer in alike])  # one message, not hundreds
            torch.distributed.broadcast(flat, src=0)
            for buffer, part in zip(alike, flat.split([b.numel() for b in alike]), strict=True):
                buffer.copy_(part.view(buffer.shape))


class ResumableFSDP(ResumableDDP):
    """FSDP2 for any LightningModule. Checkpoints are read whole, for any world size."""

    def __init__(self, team: World, sharded_checkpoints: bool, **options: Any) -> None:
        super().__init__(team, **options)
        self.sharded_checkpoints = sharded_checkpoints

    def configure_ddp(self) -> None:
        self.model = sharding.shard(self.lightning_module, self.team.size)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.share_buffers()  # as DDP does: only the first rank's are saved

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own = self.lightning_module.state_dict()
        weights = copy.copy(checkpoint["state_dict"])  # a copy keeps the layers' versions
        weights.update({k: sharding.placed_like(own.get(k), v) for k, v in weights.items()})
        super().load_model_state_dict({"state_dict": weights}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = [] if self.awaits_groups(checkpoint) else checkpoint["optimizer_states"]
        for optimizer, saved in zip(self.optimizers, states, strict=False):
            parameters = parameters_in(optimizer)
            state = {
                number: {k: sharding.placed_like(parameters[number], v) for k, v in moments.items()}
                for number, moments in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self.sharded_checkpoints:
            checkpoint = sharding.gathered(checkpoint, keep=self.team.is_rank_zero)
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        assert isinstance(self.checkpoint_io, DurableWriter)
        self.checkpoint_io.wait()
        try:
            rest, shards = save_shards(checkpoint, Path(filepath), self.team)
        except OSError as error:
            raise write_failure(Path(filepath), error) from error
        super().save_checkpoint(rest, filepath, (storage_options or {}) | {"shards": shards})


class WorldEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks are there already. It would assume even blocks of them."""

    creates_processes_externally = True

    def __init__(self, team: World) -> None:
        super().__init__()
        self.team = team

    def world_size(self) -> int:
        return self.team.size

    def global_rank(self) -> int:
        return self.team.rank

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""

    def teardown(self) -> None:
        """Lightning would unset WORLD_SIZE, which the closing test still needs."""

    def local_rank(self) -> int:
        return self.team.local_rank

    def node_rank(self) -> int:
        known = self.team.node_rank
        return self.team.rank // self.team.local_size if known is None else known
