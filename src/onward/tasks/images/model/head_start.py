"""Fits the new head before the first step of a fresh run."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from onward.engine.console import track
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.feature_cache import CHUNK, FeatureCache, as_input
from onward.tasks.images.model.head_fit import fit_head
from onward.tasks.images.model.network import Network

log = logging.getLogger(__name__)

MOST_PICTURES = 4096  # where each needs a forward pass; a backbone that trains does the rest


class HeadStart(Callback):
    """Besides saving epochs, a good head spares the backbone the wild gradients of a random one."""

    def __init__(self, data: ImageData, cache: FeatureCache | None) -> None:
        self.data, self.cache = data, cache

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """This hook comes before the model is wrapped, sharded or averaged."""
        if stage != "fit":
            return
        network: Network = pl_module.network.to(trainer.strategy.root_device)
        if self.cache:
            self.cache.fill(network, trainer.global_rank)
        labels = torch.tensor(self.data.picture_sets["train"].labels)
        free = self.cache is not None and self.cache.prefix.block is None
        chosen = torch.arange(len(labels)) if free else _evenly(labels, MOST_PICTURES)
        prior = self._log_prior(pl_module.class_weights)
        fit = fit_head(self._features(network, chosen), labels[chosen], prior, network.widths)
        network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        log.info(
            "Fitted the head to %d pictures: leave-one-out accuracy %.3f.",
            len(chosen),
            fit.accuracy,
        )

    def _features(self, network: Network, chosen: Tensor) -> Iterator[Tensor]:
        for indices in track(chosen.split(4 * CHUNK), "Fitting the head"):
            if self.cache:
                rows = self.cache.rows["train"][0]
                inputs = torch.stack([rows[i] for i in indices.tolist()])
            else:
                pictures = self.data.picture_sets["train"]
                inputs = as_input(self.data, [pictures.plain(i) for i in indices.tolist()], network)
            with network.evaluating():
                parts = inputs.to(network.head.weight.device).split(CHUNK)
                features = torch.cat([network.features(part) for part in parts])
            yield features

    def _log_prior(self, class_weights: Tensor | None) -> Tensor:
        """How much of the training loss each class will have."""
        shares = torch.tensor(self.data.class_counts, dtype=torch.float32)
        if self.data.balanced:
            shares = shares.clamp(max=1)
        if class_weights is not None:
            shares = shares * class_weights.cpu()
        return (shares / shares.sum()).clamp(min=1e-8).log()


def _evenly(labels: Tensor, most: int) -> Tensor:
    """Indices of about `most` pictures, with as many of each class as it has or as its share."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    by_class = labels.argsort(stable=True).split(labels.bincount().tolist())
    each = max(most // len(by_class), 4)
    return torch.cat([indices[:: max(len(indices) // each, 1)][:each] for indices in by_class])
