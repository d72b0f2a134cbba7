"""Starting the head from ridge regression on the backbone's features."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from onward.engine.checkpoint.format import KEY
from onward.engine.console import track
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.calibration import as_labels, as_values
from onward.tasks.images.model.feature_cache import CHUNK, FeatureCache, as_input
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.ridge import HeadFit, fit_dense_head, fit_head

log = logging.getLogger(__name__)
MOST_PICTURES = 4096  # the limit when each picture needs a forward pass


class HeadStart(Callback):
    """Fits the head first, which saves epochs and spares the backbone large early gradients."""

    def __init__(self, data: ImageData, cache: FeatureCache | None) -> None:
        self.data, self.cache = data, cache

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """This hook comes before the model is wrapped, sharded or averaged."""
        if stage == "fit":
            self.fit(trainer, pl_module)

    def fit(self, trainer: Trainer, pl_module: Any) -> None:
        network: Network = pl_module.network.to(trainer.strategy.root_device)
        if self.cache:
            self.cache.fill(network, trainer.global_rank)
        labels = torch.as_tensor(self.data.picture_sets["train"].labels)
        free = self.cache is not None and self.cache.prefix.block is None
        chosen = torch.arange(len(labels)) if free else _evenly(labels, MOST_PICTURES)
        features, weights = self._features(network, chosen), pl_module.class_weights
        name, fit = fitted_head(self.data, features, labels[chosen], network.widths, weights)
        network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        score = f"leave-one-out {name} {fit.accuracy:.3f}"
        log.info("Fitted the head to %d pictures: %s.", len(chosen), score)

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


class HeadRefit(HeadStart):
    """For a resume on changed data. What is left of the run would unlearn old labels too slowly."""

    setup = Callback.setup

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if checkpoint[KEY]["task"]["fingerprint"] == self.data.description()["fingerprint"]:
            return
        if self.cache and self.cache.expired:
            self.cache = None
        self.fit(trainer, pl_module)
        head = pl_module.network.head.state_dict(prefix="network.head.")
        for name in {"state_dict", "current_model_state"} & checkpoint.keys():
            checkpoint[name].update(head)  # weight averaging has yet to load these


def fitted_head(
    data: ImageData,
    features: Iterable[Tensor],
    labels: Tensor,
    widths: list[int],
    class_weights: Tensor | None,
) -> tuple[str, HeadFit]:
    """With the name of its leave-one-out score."""
    if labels.ndim == 1:
        prior = _log_prior(data, class_weights)
        return "accuracy", fit_head(features, labels, prior, widths)
    if scale := data.objective.scale:
        return "R²", fit_dense_head(features, (labels - scale[0]) / scale[1], widths, as_values)
    calibrate = partial(as_labels, weights=class_weights)
    return "mAP", fit_dense_head(features, labels, widths, calibrate)


def _log_prior(data: ImageData, class_weights: Tensor | None) -> Tensor:
    """How much of the training loss each class will have."""
    shares = torch.tensor(data.class_counts, dtype=torch.float32)
    if data.balanced:
        shares = shares.clamp(max=1)
    if class_weights is not None:
        shares = shares * class_weights.cpu()
    return (shares / shares.sum()).clamp(min=1e-8).log()


def _evenly(labels: Tensor, most: int) -> Tensor:
    """Indices of about `most` pictures, with as many of each class as it has or as its share."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    if labels.ndim == 2:  # no classes to share out
        return torch.linspace(0, len(labels) - 1, most).long()
    by_class = labels.argsort(stable=True).split(labels.bincount().tolist())
    each = max(most // len(by_class), 4)
    return torch.cat([indices[:: max(len(indices) // each, 1)][:each] for indices in by_class])
