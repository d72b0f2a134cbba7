"""What torchmetrics have accumulated. Each rank has its own, and no `state_dict` holds it."""

import copy
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from torchmetrics import Metric

from onward.engine.resume import lightning_internals
from onward.engine.resume.loader import ScoringLoader
from onward.engine.torch_internals import UPDATE_COUNT

States = dict[str, dict[str, Any]]


def metrics_of(module: torch.nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def capture(metrics: dict[str, Metric]) -> States:
    return {
        name: copy.deepcopy(metric.metric_state) | {UPDATE_COUNT: metric.update_count}
        for name, metric in metrics.items()
        if metric.update_called
    }


def restore(metrics: dict[str, Metric], states: States) -> None:
    for name, metric in metrics.items():
        Metric.reset(metric)  # not a wrapper's own reset: its children are in `metrics` too
        for key, value in states.get(name, {}).items():
            setattr(metric, key, move_data_to_device(value, metric.device))


class CountOnce(Callback):
    """Takes filler batches out of the metrics, and averages logged tensors over all ranks."""

    def __init__(self) -> None:
        self._before_filler: States | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            average = partial(lightning_internals.average_over_ranks, trainer)
            lightning_internals.at_epoch_ends(trainer, average)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loader = lightning_internals.scoring_loaders(trainer)[dataloader_idx]
        if isinstance(loader, ScoringLoader) and loader.is_filler:
            self._before_filler = capture(_accumulators(trainer, pl_module))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        before, self._before_filler = self._before_filler, None
        if before is not None:
            # One that the filler left alone keeps its cached result, as it does on the other ranks.
            updated = {
                name: metric
                for name, metric in _accumulators(trainer, pl_module).items()
                if metric.update_count != before.get(name, {}).get(UPDATE_COUNT, 0)
            }
            # On a rank with no sample of its own, torchmetrics must not warn of a missing update.
            restore(updated, {name: before.get(name, {UPDATE_COUNT: 1}) for name in updated})

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end


def _accumulators(trainer: Trainer, module: LightningModule) -> dict[str, Metric]:
    averages = lightning_internals.logged_averages(trainer)
    return metrics_of(module) | {f"log {id(average)}": average for _, average in averages}
