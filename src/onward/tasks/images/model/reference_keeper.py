"""Putting into each validated checkpoint what `predict reject=` needs."""

import base64
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from onward.engine.hardware.world import World
from onward.engine.resume.lightning_internals import scoring_loaders
from onward.engine.resume.position import batch_shares
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.model.feature_cache import FeatureCache, plain_batch
from onward.tasks.images.model.keeping import Keeper
from onward.tasks.images.standalone import References

MOST_CALIBRATED = 2000
FEWEST_ENCODED = 128
SHARE_ENCODED = 8  # one training image in this many costs about a twentieth of an epoch


class ReferenceKeeper(Keeper):
    """Listens to what the head reads during validation, and encodes some training images too."""

    def __init__(self, splits: ImageSplits, most: int, batch_size: int) -> None:
        super().__init__()
        self.splits, self.most, self.batch_size = splits, most, batch_size * splits.scoring_batches
        self.stride = -(-len(splits.image_sets["val"]) // MOST_CALIBRATED)
        self._heard: list[Tensor] = []
        self._validation: list[Tensor] = []
        self._training: tuple[Tensor, Tensor] | None = None
        self._listener: RemovableHandle | None = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """By the first batch, averaged weights have taken the place of the trained ones."""
        if trainer.sanity_checking or self._listener:
            return
        width = pl_module.network.widths[-1]

        def listen(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._heard.append(inputs[0][:, -width:].float())

        self._listener = pl_module.network.head.register_forward_pre_hook(listen)
        self._training = self._of_training(trainer, pl_module)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._heard and not any(loader.is_filler for loader in scoring_loaders(trainer)):
            self._validation.append(self._heard[0][:: self.stride])
        self._heard.clear()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._listener:
            return
        self._listener.remove()
        own = [part.cpu() for part in self._validation]
        parts = [part for share in _world(trainer).all_gather(own) for part in share]
        if parts and self._training:
            validation = torch.cat(parts)
            validation = validation[:: -(-len(validation) // MOST_CALIBRATED)]
            references = references_of(*self._training, validation)
            self.kept = {trainer.global_step: {"references": references}}
        self._listener, self._training, self._validation = None, None, []

    def _of_training(self, trainer: Trainer, module: Any) -> tuple[Tensor, Tensor] | None:
        """Features and classes. None if the user's `forward` does not use the head."""
        labels, cache = torch.as_tensor(self.splits.image_sets["train"].labels), None
        groups = labels if labels.ndim == 1 else torch.zeros(len(labels), dtype=torch.long)
        if (found := FeatureCache.of(trainer)) and trainer.current_epoch < found.until:
            cache = found
        if cache and cache.prefix and cache.prefix.block is None:  # the rows are the features
            chosen, rows = _in_turns(groups)[: self.most], cache.sets["train"].views[0]
            features = torch.stack([rows[index] for index in chosen.tolist()])
            return features[:, -module.network.widths[-1] :], groups[chosen]
        count = max(FEWEST_ENCODED, 4 * len(self.splits.classes), len(labels) // SHARE_ENCODED)
        chosen = _in_turns(groups)[: min(count, self.most)]
        parts = self._encoded(trainer, module, chosen, cache)
        return (torch.cat(parts)[: len(chosen)], groups[chosen]) if parts else None

    def _encoded(
        self, trainer: Trainer, module: Any, chosen: Tensor, cache: FeatureCache | None
    ) -> list[Tensor]:
        """The ranks take batches in turn, of the size that each takes in validation."""
        world, own = _world(trainer), list[Tensor]()
        batches = chosen.split(max(1, self.batch_size // batch_shares(trainer)))
        # FSDP gathers weights in the wrapper's `forward`. That of DDP would wait for other ranks.
        wrapper = trainer.strategy.model
        model: Any = module if isinstance(wrapper, nn.parallel.DistributedDataParallel) else wrapper
        for first in range(0, len(batches), world.size):
            # A rank that has run out repeats a batch, as FSDP needs every rank in every pass.
            batch = batches[min(first + world.rank, len(batches) - 1)].tolist()
            with trainer.precision_plugin.val_step_context():
                model(plain_batch(self.splits, cache, batch, module.network))
            own += [part.cpu() for part in self._heard[:1]]
            self._heard.clear()
        return [part for parts in zip(*world.all_gather(own), strict=True) for part in parts]


def references_of(features: Tensor, classes: Tensor, validation: Tensor) -> dict[str, Any]:
    """The arguments of References. Only a row's direction counts, so 8 bits are enough."""
    rows = features.float().nan_to_num()[classes.argsort(stable=True)]
    rows = (127 * rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-12)).round()
    packed = base64.b64encode(rows.to(torch.int8).numpy().tobytes()).decode()
    counts = classes.unique(return_counts=True)[1].tolist()
    return References(packed, counts, []).calibrated(validation.float().numpy())


def _world(trainer: Trainer) -> World:
    return getattr(trainer, "world", World())


def _in_turns(groups: Tensor) -> Tensor:
    """A fixed shuffle in which the classes take turns, so that any start of it is balanced."""
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))
    order = order[groups[order].argsort(stable=True)]
    turns = torch.cat([torch.arange(count) for count in groups.bincount().tolist()])
    return order[turns.argsort(stable=True)]
