"""The one line that says where a user's own code means something else than under stock."""

import logging
from collections.abc import Iterator, Sized
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DistributedSampler

from onward.engine.resume import lightning_internals
from onward.engine.resume.loader import TrainingLoader

log = logging.getLogger(__name__)


def is_onwards(model_class: Any) -> bool:
    """Or a subclass: such a module is written for this engine, and logs the usual names."""
    kinds = getattr(model_class, "__mro__", ())
    return any(kind.__module__.startswith("onward.") for kind in kinds)


class StockDifferences(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if found := list(dict.fromkeys(_differences(trainer))):
            log.info("Unlike under a stock Trainer: %s.", "; ".join(found))
        if getattr(trainer.strategy, "as_first_released", False):
            log.info("As when this run began, tensors logged without sync_dist are rank 0's alone.")


def _differences(trainer: Any) -> Iterator[str]:
    ranks, parts, strategy = trainer.world_size, trainer.accumulate_grad_batches, trainer.strategy
    sharers = [f"{ranks} processes"] if ranks > 1 and not strategy.found_batch_divided else []
    sharers += [f"{parts} micro-batches"] if parts > 1 else []
    for loader in lightning_internals.training_loaders(trainer):
        size = getattr(loader.source, "batch_size", None)
        if sharers and isinstance(loader, TrainingLoader):
            batch = f"a batch of {size}" if size else "each batch"
            yield f"{batch} is shared by {' x '.join(sharers)}, and not multiplied by them"
        elif sharers and size:
            yield f"each of {' x '.join(sharers)} takes its share of the batch, {size}"
        if size and isinstance(loader, TrainingLoader) and (short := _tail(loader, size)):
            yield f"an epoch's last {short} samples are filled up to a batch of {size}"
    if any(getattr(one, "drop_last", False) for one in lightning_internals.val_loaders(trainer)):
        yield "validation scores every sample, whatever drop_last says"
    if ranks > 1 and not strategy.as_first_released:
        yield "logged epoch averages cover all processes, with or without sync_dist"


def _tail(loader: Any, size: int) -> int:
    sampler = loader.source.sampler
    samples = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler
    count = len(samples) if isinstance(samples, Sized) else 0
    return 0 if loader.source.drop_last and count > size else count % size
