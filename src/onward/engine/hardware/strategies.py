"""What Lightning's strategies need in order to resume exactly, on one device, DDP or FSDP."""

import copy
import gc
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from onward.engine.checkpoint.archive import save_shards
from onward.engine.checkpoint.format import KEY, unpruned
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.errors import UserError, argument, write_failure
from onward.engine.hardware import sharding
from onward.engine.hardware.precision import WEIGHT_TYPES
from onward.engine.hardware.world import World
from onward.engine.resume.lightning_internals import ddp_options
from onward.engine.resume.optimizer_state import parameters_in

log = logging.getLogger(__name__)


def make_resumable(strategy: Strategy, is_fsdp: bool, sharded_checkpoints: bool) -> None:
    """In place: Lightning has resolved its devices, launcher and options, and those all stay."""
    own, package = type(strategy), Strategy.__module__.rpartition(".")[0]
    stock = next(kind for kind in own.__mro__ if kind.__module__.startswith(package))
    if stock not in (SingleDeviceStrategy, DDPStrategy):
        raise UserError(
            f"A run under {own.__name__} could not resume exactly.",
            f"Use {argument('strategy', 'ddp')} or {argument('strategy', 'fsdp')}.",
        )
    ours: type[Resumable] = ResumableDDP if stock is DDPStrategy else ResumableSingleDevice
    if is_fsdp and getattr(strategy, "world_size", 1) > 1:
        ours, vars(strategy)["sharded_checkpoints"] = ResumableFSDP, sharded_checkpoints
    if not isinstance(strategy, Resumable):
        strategy.__class__ = ours if own is stock else type(own.__name__, (ours, own), {})


class Resumable(Strategy):
    lightning_module: LightningModule  # never None by the time that a hook runs
    when_built: Callable[[], None] | None = None
    """Called after `setup` and `configure_model`, and before any loader is asked for."""

    @property
    def has_own_buffers(self) -> bool:
        """Whether each rank keeps its buffers from step to step, and is not given the first's."""
        return False

    @property
    def world(self) -> World:
        return World(local_rank=getattr(self, "local_rank", 0))

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        self._convert_weights()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.when_built:
            self.when_built()

    def _convert_weights(self) -> None:
        """Lightning does so after it has loaded them, which would round float64 ones."""
        if self.precision_plugin.precision in WEIGHT_TYPES:
            self.precision_plugin.convert_module(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._convert_weights()  # `setup` may have added layers
        weights = unpruned(checkpoint["state_dict"], self.lightning_module.state_dict())
        try:
            super().load_model_state_dict({"state_dict": weights}, strict)
        except RuntimeError as error:  # layers that `setup` makes cannot be compared any earlier
            reason = " ".join(str(error).split())[:400]
            raise UserError(
                f"The checkpoint's weights do not fit the model: {reason}",
                "Use the settings and the code that wrote it, or start a new run from its weights.",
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


class ResumableSingleDevice(Resumable, SingleDeviceStrategy):
    pass


class ResumableDDP(Resumable, DDPStrategy):
    @property
    def world(self) -> World:
        ranks = self.global_rank, self.world_size, self.local_rank
        return World(*ranks, self.num_processes, self.node_rank)

    @property
    def root_device(self) -> torch.device:
        """srun may show a rank only its own GPU."""
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def has_own_buffers(self) -> bool:
        is_copied = ddp_options(self).get("broadcast_buffers", True)
        return not (is_copied and self.lightning_module.automatic_optimization)

    def configure_ddp(self) -> None:
        # Looking for unused parameters lets layers unfreeze later. It also stops DDP from
        # regrouping its buckets after a launch's first step, which reorders sums of 3 or more.
        if not ddp_options(self).get("static_graph"):
            ddp_options(self)["find_unused_parameters"] = True
        elif self.world_size > 2:
            log.warning("With static_graph=True, a resume may differ in the last bits.")
        self._unwatched = [p for p in self.lightning_module.parameters() if not p.requires_grad]
        super().configure_ddp()
        if self.has_own_buffers:  # DDP would still copy them at a launch's first step
            self.model.require_forward_param_sync = False  # type: ignore[union-attr]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP averages only what trained when it was set up. The ranks would drift apart."""
        if any(parameter.requires_grad for parameter in self._unwatched):
            self.model = self.lightning_module
            gc.collect()  # which takes the old wrapper's hooks off the parameters
            self.configure_ddp()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """A stock sampler repeats samples until the ranks have equally many. So does this."""
        if tensor.ndim and not self.lightning_module.trainer.training:
            (rows,) = self.world.all_max(len(tensor))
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

    sharded_checkpoints: bool
    _root: sharding.Root | None = None

    def setup(self, trainer: Trainer) -> None:
        """Sharding cannot be undone, so a test after a fit goes through the fit's wrapper."""
        if not any(isinstance(p, DTensor) for p in self.lightning_module.parameters()):
            super().setup(trainer)
            return
        if self._root is None or self._root.module is not self.lightning_module:
            raise UserError(
                "The model is sharded already, by another Trainer or by its own code.",
                "Use the Trainer that fitted it, or build the model again.",
            )
        self.model = self._root
        self.model_to_device()
        if trainer.training:
            self.setup_optimizers(trainer)

    def configure_ddp(self) -> None:
        self.model = self._root = sharding.shard(self.lightning_module, self.world_size)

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
        if not (self.sharded_checkpoints and isinstance(self.checkpoint_io, DurableWriter)):
            checkpoint = sharding.gathered(checkpoint, keep=self.world.is_rank_zero)
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        self.checkpoint_io.wait()
        try:
            rest, shards = save_shards(checkpoint, Path(filepath), self.world)
        except OSError as error:
            raise write_failure(Path(filepath), error) from error
        super().save_checkpoint(rest, filepath, (storage_options or {}) | {"shards": shards})


class WorldEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks are there already. It would assume even blocks of them."""

    creates_processes_externally = True

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def world_size(self) -> int:
        return self.world.size

    def global_rank(self) -> int:
        return self.world.rank

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""

    def teardown(self) -> None:
        """Lightning would unset WORLD_SIZE, which the closing test still needs."""

    def local_rank(self) -> int:
        return self.world.local_rank

    def node_rank(self) -> int:
        known = self.world.node_rank
        return self.world.rank // self.world.local_size if known is None else known
