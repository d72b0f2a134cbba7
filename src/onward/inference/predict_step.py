"""Running a module's `predict_step` over its data: each sample once, in order, on any ranks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from onward.building import ModelAndData, overriding, scoring_parts
from onward.config.hardware import claim_device
from onward.config.settings import Settings
from onward.config.trainer import chosen_callbacks
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import UserError
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.world import World
from onward.engine.resume.exact import HookSeeds
from onward.engine.resume.loader import ScoringLoader, is_seekable
from onward.inference.prediction_files import Predictions, has_part_of, join, plain

log = logging.getLogger(__name__)


class BatchOutput(NamedTuple):
    loader: int
    number: int
    """Its place among the loader's batches, over all ranks."""
    size: int
    output: Any


class CannotShare(Exception):
    """Ranks could not give each sample once and in order. Every rank raises it alike."""


class Collector(Callback):
    """Keeps this rank's outputs, but for those of filler batches."""

    def __init__(self) -> None:
        self.batches: list[BatchOutput] = []
        self.loaders: list[Any] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loaders = CombinedLoader(trainer.predict_dataloaders, "sequential").flattened
        if trainer.world_size == 1:
            return
        if _has_writer(trainer):
            raise CannotShare("a prediction writer would be given some batches twice")
        if not all(isinstance(loader, ScoringLoader) for loader in self.loaders):
            raise CannotShare("predict_dataloader gives a stream, which cannot be dealt out")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loader = self.loaders[dataloader_idx]
        if isinstance(loader, ScoringLoader) and loader.is_filler:
            return
        number, output = batch_idx * trainer.world_size + trainer.global_rank, plain(outputs)
        if isinstance(loader, ScoringLoader):
            size = len(loader.batches[number])
        else:
            size, output = _streamed(loader, batch, output)
        self.batches.append(BatchOutput(dataloader_idx, number, size, output))


def predict(config: Settings, checkpoint: Path) -> list[Predictions] | None:
    """For each loader, unless `predict_step` returns None. Only the first rank gets them."""
    # What the user's code prints must not get among the rows, which may go to another program.
    with redirect_stdout(sys.stderr):
        result = run_together(_predict, (config, checkpoint), config.trainer.local_size)
        if isinstance(result, CannotShare):
            log.warning("One process predicts, because %s.", result)
            result = _predict(World(), (config.on_one_device(), checkpoint))
    assert not isinstance(result, CannotShare)
    return result


def _predict(world: World, job: tuple[Settings, Path]) -> list[Predictions] | CannotShare | None:
    config, path = job
    checkpoint, collector = open_checkpoint(str(path)), Collector()
    claim_device(config, world)
    with explaining(), redirect_stdout(sys.stderr):
        parts = scoring_parts(config, checkpoint)
        _require_predict_hooks(parts)
        own = overriding(chosen_callbacks(config), "on_predict_")
        callbacks = [HookSeeds(config.seed, world), collector, *own]
        trainer = parts.trainer_at(world, checkpoint, callbacks)
        if not _has_writer(trainer):  # which needs the indices that Lightning's own sampler keeps
            _use_whole_batches(parts, trainer)
        try:
            trainer.predict(parts.model, datamodule=parts.data, return_predictions=False)
        except CannotShare as reason:
            return reason if world.is_rank_zero else None
    batches = [batch for own in world.all_gather(collector.batches) for batch in own]
    return list(_in_order(batches, len(collector.loaders))) if world.is_rank_zero else None


def _require_predict_hooks(parts: ModelAndData) -> None:
    if not is_overridden("predict_dataloader", parts.data):
        raise UserError(
            "There is nothing to predict: the run's data has no predict_dataloader.",
            "Add that method beside train_dataloader, and return a DataLoader of the samples.",
        )
    if not any(is_overridden(hook, parts.model) for hook in ("predict_step", "forward")):
        raise UserError(
            f"{type(parts.model).__name__} has neither a predict_step nor a forward.",
            "Add predict_step(self, batch, batch_idx), and return the batch's predictions.",
        )


def _has_writer(trainer: Any) -> bool:
    return any(isinstance(callback, BasePredictionWriter) for callback in trainer.callbacks)


def _use_whole_batches(parts: ModelAndData, trainer: Trainer) -> None:
    """Have `predict_dataloader` give loaders whose batches are the same on any number of ranks."""
    own_hook = parts.data.predict_dataloader
    vars(trainer)["split_batches"] = False

    def wrapped(loader: Any) -> Any:
        if not is_seekable(loader) or loader.batch_sampler is None:
            return loader
        if getattr(loader.batch_sampler, "drop_last", False):
            loader.batch_sampler.drop_last = False
        return ScoringLoader(loader, trainer, evens_out=False)

    def predict_dataloader() -> CombinedLoader:
        loaders = own_hook()
        if not isinstance(loaders, CombinedLoader):
            loaders = CombinedLoader(loaders, "sequential")
        loaders.flattened = list(map(wrapped, loaders.flattened))
        return loaders

    vars(parts.data)["predict_dataloader"] = predict_dataloader


def _streamed(loader: Any, batch: Any, output: Any) -> tuple[int, Any]:
    """A stream does not say how many samples it gave, so the first tensor or list does."""
    lengths = (len(tensor) for _, tensor in tensors_in((batch, output)) if tensor.ndim)
    size = next(lengths, len(output) if isinstance(output, list | tuple) else 1)
    is_unbatched = getattr(loader, "batch_size", None) is None and output is not None
    if is_unbatched and not has_part_of(output, size):
        return 1, [output]  # the loader makes no batches, so this was one sample
    return size, output


def _in_order(batches: list[BatchOutput], loaders: int) -> Iterator[Predictions]:
    if not batches:
        raise UserError(
            "There is nothing to predict: predict_dataloader gave no samples.",
            "Check the data.* settings that it reads, and trainer.limit_predict_batches.",
        )
    if all(batch.output is None for batch in batches):
        return
    for loader in range(loaders):
        own = sorted((b for b in batches if b.loader == loader), key=lambda batch: batch.number)
        outputs, sizes = [batch.output for batch in own], [batch.size for batch in own]
        yield Predictions(join(outputs, sizes) if own else [], sum(sizes))
