"""The LightningModule: a network, its loss, its scores and its optimizer.

It has no code for saving, resuming or several devices. A layer that you add is trained with the
head, and is saved with the rest. `predict`, `export` and `serve` run your `forward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from onward.engine.recipe.schedule import Cosine
from onward.tasks.images.data.augment import mix
from onward.tasks.images.model.feature_cache import FeatureCache
from onward.tasks.images.model.freezing import FreezeSchedule, Freezing
from onward.tasks.images.model.network import Network
from onward.tasks.images.objectives import Multiclass, Objective

Batch = tuple[Tensor, Tensor]
MOST_LOGGED_CLASSES = 20  # with more, logging each class is slow, and drowns metrics.csv


class ImageClassifier(LightningModule):
    class_weights: Tensor | None

    def __init__(
        self,
        network: Network,
        classes: list[str],
        plan: FreezeSchedule | None = None,
        optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        scheduler: Callable[[Optimizer, Trainer], LRScheduler] = Cosine,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        class_weights: Tensor | None = None,
        top_k: int | None = 5,
        objective: Objective | None = None,
    ) -> None:
        """An argument that you add can be set under `model` in the configs."""
        super().__init__()
        # It is `network.logits(network.features(images))`, with `network.num_features` in between.
        self.network = network
        self.classes = classes
        self.objective = objective or Multiclass(classes)  # the loss and the scores
        self.plan = plan or FreezeSchedule.of(network, "full")  # which layers train, and when
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.label_smoothing, self.mixup, self.cutmix = label_smoothing, mixup, cutmix
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.train_scores = self.objective.metric(training=True)
        self.val_scores = self.objective.metric(top_k)
        self.test_scores = self.objective.metric(top_k)

    def forward(self, images: Tensor) -> Tensor:
        """The logits. If you return several tensors, keep the logits first."""
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        kept = 1.0
        if self.mixup or self.cutmix:
            images, kept = mix(images, self.mixup, self.cutmix)
        logits = self(images)
        losses = self.training_losses(logits, labels)
        if kept < 1:
            losses = kept * losses + (1 - kept) * self.training_losses(logits, labels.roll(1, 0))
        self.train_scores.update(logits, labels, losses)
        loss = losses.mean()
        self.log("train/loss", loss)  # with prog_bar=True, every step would wait for the GPU
        return loss

    def training_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One loss an image, so that their mean is the same however a batch is split."""
        return self.objective.losses(logits, labels, self.class_weights, self.label_smoothing)

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self._score(batch, self.val_scores)

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self._score(batch, self.test_scores)

    def on_train_epoch_end(self) -> None:
        scores = self.train_scores.compute()
        if "acc" in scores:
            self.log("train/acc", scores["acc"])
        self.log("train/epoch_loss", scores["loss"])
        self.train_scores.reset()

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.objective.tune(self.val_scores)  # calibration and thresholds
        self._log_scores("val", self.val_scores)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test", self.test_scores)

    def configure_callbacks(self) -> list[Callback]:
        return [FeatureCache(self.plan), Freezing(self.plan)]

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.plan.parameter_groups(self))
        self.plan.scale_rates(optimizer)
        scheduler = self.make_scheduler(optimizer, self.trainer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _score(self, batch: Batch, scores: Metric) -> Tensor:
        images, labels = batch
        logits = self(images)
        scores.update(logits, labels, self.objective.losses(logits, labels))
        return logits

    def _log_scores(self, split: str, scores: Metric) -> None:
        unlogged = self.trainer.callback_metrics  # checkpoints and early stopping see these too
        for name, value in scores.compute().items():
            if "/" in name and len(self.classes) > MOST_LOGGED_CLASSES:
                unlogged[f"{split}/{name}"] = value
            else:
                self.log(
                    f"{split}/{name}", value, prog_bar=name in (self.objective.monitor, "loss")
                )
        scores.reset()
