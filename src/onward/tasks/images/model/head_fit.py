"""Starting the head from ridge regression on the backbone's features."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from onward.engine.checkpoint.format import KEY
from onward.engine.console import track
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.model.feature_cache import CHUNK, FeatureCache, plain_batch
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.ridge import HeadFit, as_labels, as_values, fit_dense_head, fit_head

log = logging.getLogger(__name__)
MOST_IMAGES = 4096  # the limit when each image needs a forward pass
SCORES = {"multiclass": "accuracy", "multilabel": "mAP", "regression": "R²"}


class HeadStart(Callback):
    """Fits the head first, which saves epochs and spares the backbone large early gradients."""

    def __init__(
        self, splits: ImageSplits, class_weights: Tensor | None, known: HeadFit | None = None
    ) -> None:
        """`known` is the same fit, if a trial has made it already."""
        self.splits, self.class_weights, self.known = splits, class_weights, known

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """This hook comes before the model is wrapped, sharded or averaged."""
        if stage == "fit":
            self.fit(trainer, pl_module, FeatureCache.of(trainer))

    def fit(self, trainer: Trainer, pl_module: Any, cache: FeatureCache | None) -> None:
        network: Network = pl_module.network.to(trainer.strategy.root_device)
        if cache:
            cache.fill(trainer.global_rank)
        labels = torch.as_tensor(self.splits.image_sets["train"].labels)
        free = cache and cache.prefix and cache.prefix.block is None
        chosen = torch.arange(len(labels)) if free else _evenly(labels, MOST_IMAGES)
        if not cache:
            self.splits.image_sets["train"].decode(chosen.tolist())
        features, weights = self._features(network, cache, chosen), self.class_weights
        fit = self.known or fitted_head(
            self.splits, features, labels[chosen], network.widths, weights
        )
        network.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        score = f"leave-one-out {SCORES[self.splits.objective.problem]} {fit.accuracy:.3f}"
        log.info("Fitted the head to %d images: %s.", len(chosen), score)

    def _features(
        self, network: Network, cache: FeatureCache | None, chosen: Tensor
    ) -> Iterator[Tensor]:
        for indices in track(chosen.split(4 * CHUNK), "Fitting the head", unit="batches"):
            with network.evaluating():
                parts = (part.tolist() for part in indices.split(CHUNK))
                batches = (plain_batch(self.splits, cache, part, network) for part in parts)
                features = torch.cat(list(map(network.features, batches)))
            yield features


class HeadReset(Callback):
    """Live BatchNorm moves the features that a head was fitted to. A blank head learns faster."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, _: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == batch_idx == 0:  # by now the fitted head has been validated
            for parameter in pl_module.network.head.parameters():
                nn.init.zeros_(parameter)


class HeadRefit(HeadStart):
    """For a resume on changed data. What is left of the run would unlearn old labels too slowly."""

    setup = Callback.setup
    has_looked = False

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        has_looked, self.has_looked = self.has_looked, True  # a resume calls this hook twice
        now = self.splits.description()["fingerprint"]
        if has_looked or checkpoint[KEY]["task"]["fingerprint"] == now:
            return
        cache = FeatureCache.of(trainer)
        self.fit(trainer, pl_module, cache if cache and checkpoint["epoch"] < cache.until else None)
        head = pl_module.network.head.state_dict(prefix="network.head.")
        for name in {"state_dict", "current_model_state"} & checkpoint.keys():
            checkpoint[name].update(head)  # weight averaging has yet to load these


def fitted_head(
    data: ImageSplits,
    features: Iterable[Tensor],
    labels: Tensor,
    widths: list[int],
    class_weights: Tensor | None,
) -> HeadFit:
    if labels.ndim == 1:
        prior = _log_prior(data, class_weights)
        return fit_head(features, labels, prior, widths)
    if scale := data.objective.scale:
        return fit_dense_head(features, (labels - scale[0]) / scale[1], widths, as_values)
    calibrate = partial(as_labels, weights=class_weights)
    return fit_dense_head(features, labels, widths, calibrate)


def _log_prior(data: ImageSplits, class_weights: Tensor | None) -> Tensor:
    """How much of the training loss each class will have."""
    shares = torch.tensor(data.class_counts, dtype=torch.float32)
    if data.balanced:
        shares = shares.clamp(max=1)
    if class_weights is not None:
        shares = shares * class_weights.cpu()
    return (shares / shares.sum()).clamp(min=1e-8).log()


def _evenly(labels: Tensor, most: int) -> Tensor:
    """Indices of about `most` images, with as many of each class as it has or as its share."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    if labels.ndim == 2:  # no classes to share out
        return torch.linspace(0, len(labels) - 1, most).long()
    by_class = labels.argsort(stable=True).split(labels.bincount().tolist())
    each = max(most // len(by_class), 4)
    return torch.cat([indices[:: max(len(indices) // each, 1)][:each] for indices in by_class])
