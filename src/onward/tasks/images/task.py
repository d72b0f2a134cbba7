"""Classifying images: how the settings become a data module, a model and callbacks."""

import logging
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from lightning import Callback, LightningModule
from torch import Tensor

from onward.config.build import build, keywords_of, locate, model_node, source_digest
from onward.config.settings import Settings
from onward.engine.budget import Budget
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.console import silenced
from onward.engine.diagnose.doctor import Checks
from onward.engine.errors import UserError
from onward.engine.hardware.memory import workers_that_fit
from onward.engine.recipe.ends import ValidateFirst
from onward.engine.recipe.schedule import Schedule
from onward.engine.resume.seeding import seeded
from onward.inference.predictor import NETWORK_ONLY
from onward.task import (
    Factory,
    Findings,
    Holdout,
    Metrics,
    Recorder,
    Task,
    Unread,
    factories_not_taken,
    starting_weights,
)
from onward.tasks.images import checks, resolving
from onward.tasks.images.config import ClassifierSettings, ImageConfig, ImageDataConfig
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.history import RECORD
from onward.tasks.images.data.inheriting import inherit
from onward.tasks.images.data.overview import overview
from onward.tasks.images.data.preparing import (
    DataStats,
    changes_since_training,
    imagenet_preprocessing,
    prepare_splits,
    resolve_data,
)
from onward.tasks.images.holdout import ImageHoldout
from onward.tasks.images.model import shortcuts
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.carry_over import CarryOver
from onward.tasks.images.model.freezing import FreezeSchedule
from onward.tasks.images.model.head_fit import HeadRefit, HeadStart
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.own_forward import build_classifier
from onward.tasks.images.model.reference_keeper import ReferenceKeeper
from onward.tasks.images.model.shortcuts import Obstacles
from onward.tasks.images.model.weights import load_other_layers
from onward.tasks.images.preprocessing import Preprocessing, mean_side, size_in_words
from onward.tasks.images.report.scoring import ImageRecorder, Reporter
from onward.tasks.images.review.findings import review
from onward.tasks.images.search import choosing

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageDataConfig)


class PictureTask(Task[C]):
    """Onward's images, for any LightningModule. A batch is (normalised floats, labels).

    What is slow to make is a cached property, as `resolve` has to look at it first.
    """

    Config: ClassVar[type[Settings]] = ImageDataConfig
    model_needs_data = False

    @classmethod
    def unread(cls, config: C) -> dict[str, Unread]:
        return factories_not_taken(config)

    @classmethod
    def for_new_run(cls, config: C, typed: Collection[str], unset: Collection[str]) -> C:
        data, model = config.data, locate(config.model.target, "model._target_")
        loader = getattr(model, "train_dataloader", LightningModule.train_dataloader)
        is_digits = not (data.root or data.labels or data.dataset)
        if is_digits and "data" not in typed and loader is not LightningModule.train_dataloader:
            raise UserError(
                f"{model.__name__} has its own loaders, but the built-in digits are the data.",
                "Add data=null to train on its own, or data=pictures to train on the digits.",
            )
        if is_digits and "data" in typed and Path("pictures").is_dir():
            log.warning("This trains on the built-in digits. For your folder: data.root=pictures.")
        return inherit(config, unset) if unset else config

    @cached_property
    def stats(self) -> DataStats:
        return DataStats.of_run(self.config, self.context)

    @cached_property
    def splits(self) -> ImageSplits:
        return prepare_splits(self.config, self.context, self.stats, self.preprocessing())

    @cached_property
    def reporter(self) -> Reporter:
        return Reporter(torch.device(self.config.trainer.accelerator))

    def preprocessing(self) -> Preprocessing:
        return imagenet_preprocessing(self.config.data.image_size)

    def resolve(self) -> C:
        self.config = resolve_data(self.config, self.stats, self.context.device)
        self.config = self.config.resolve({"data.image_size": self.stats.usual_size})
        situation = resolving.situation(self.config, self.stats, self.context.device)
        self.config = resolving.residence(self.config, situation, self.stats, self.preprocessing())
        self.config = resolving.mirroring(self.config, self.splits)
        classes = len(self.splits.classes)
        if self.config.to_tree().get("model.num_classes") == "auto":
            return self.config.resolve({"model.num_classes": classes})
        return self.config

    def build_data(self) -> Any:
        data = self.config.data
        batch_bytes = data.batch_size * 3 * mean_side(self.splits.preprocessing.resize) ** 2
        workers = workers_that_fit(data.num_workers, batch_bytes)
        return build(data.constructor_node(), "data", splits=self.splits, num_workers=workers)

    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule:
        offer = {"optimizer": optimizer, "scheduler": scheduler}  # to a model that takes them
        return build(model_node(self.config.model), "model", offer)

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        log.info("Data: %s.\n%s", data.splits.summary(), self.image_line())
        shortcuts.warn_of_own_preprocessing(data)
        return starting_weights(self)

    def describe(self, data: Any, model: Any) -> dict[str, Any]:
        return data.splits.description() | {RECORD: data.splits.selection.history.packed()}

    def image_line(self, is_augmented: bool = True) -> str:
        """How much of an image the model sees, and how training varies it."""
        data, typical = self.config.data, self.stats.typical
        share = self.splits.preprocessing.share_seen(1000, round(1000 * typical.aspect))
        seen = "whole" if share > 0.99 else f"cropped to the middle {share:.0%} of a typical one"
        preset = data.augment if isinstance(data.augment, str) else "your own"
        if not is_augmented:
            preset = "none while features are cached"
        elif self.splits.is_mirror_refused:
            preset = f"{preset}, as the labels do not survive mirroring"
        return f"Images: {seen} (data.fit={data.fit}). Augmentation: {preset}."

    def data_table(self, output: str | None) -> Findings:
        return overview(self.config, output)

    def checks(self) -> Checks[Any]:
        return {
            "transform": lambda data: checks.transformed_images(data.splits),
            "audit": lambda data: checks.audit(data.splits),
        }

    def report(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        return self.reporter.sections(data, model, step)

    def recorder(self, data: Any) -> Recorder:
        if self.config.trainer.is_sharded:
            raise UserError("FSDP cannot give each image's answer.", "Add trainer.strategy=auto.")
        return ImageRecorder(data, self.config.data.root or "The run's data")

    def holdout(self) -> Holdout:
        return ImageHoldout(self.config, self.context)

    def data_changes(self) -> str:
        if not (self.config.data.root or self.config.data.labels):
            return ""  # a named data set stays as it is
        return changes_since_training(self.config, self.context, self.stats, self.preprocessing())


class ImageTask(PictureTask[ImageConfig]):
    """For a module that takes a `network`, `classes` and a `plan`, as ImageClassifier does."""

    Config = ImageConfig
    monitor = "val/acc"
    model_needs_data = True

    @classmethod
    def for_model(cls, target: str) -> type[Task[Any]]:
        model = locate(target, "model._target_")
        if isinstance(model, type) and keywords_of(model) >= {"network", "classes", "plan"}:
            return cls
        if cls is not ImageTask:
            raise UserError(
                f"{cls.__name__} needs an ImageClassifier, and {target} is none.",
                "For a LightningModule of your own, subclass PictureTask.",
            )
        return PictureTask

    @classmethod
    def unread(cls, config: ImageConfig) -> dict[str, Unread]:
        taken, unread = config.model.extra_arguments(), {}
        for key in {"label_smoothing", "mixup", "cutmix", "class_weights", "top_k"} - set(taken):
            reason = f"{config.model.target} has no such argument"
            unread[f"model.{key}"] = Unread(reason, "Leave it out.", "model._target_")
        if config.finetune.strategy != "lora":
            fix = "Add finetune=lora, or leave it out."
            why = Unread("there are no adapters", fix, "finetune.strategy")
            unread |= {"finetune.lora_rank": why, "finetune.lora_alpha": why}
        return unread

    @cached_property
    def obstacles(self) -> Obstacles:
        """What in the user's module or data module rules a shortcut out."""
        with seeded("shortcuts"):  # a resume makes no trial, and must draw the same numbers
            data = self.build_data()
        if obstacle := shortcuts.data_obstacle(data):
            return Obstacles(obstacle, obstacle)
        model, splits = self.config.model, self.splits
        weights = class_weights(model.class_weights, splits)

        def usual_loss(logits: Tensor, labels: Tensor) -> Tensor:
            return splits.objective.losses(logits, labels, weights, model.label_smoothing).mean()

        def unmixed(network: Network) -> Any:
            settings = self.config.updated({"model.mixup": 0.0, "model.cutmix": 0.0}).model
            return self._classifier(
                settings, network, FreezeSchedule({}), torch.optim.SGD, Schedule
            )

        return shortcuts.model_obstacles(unmixed, self.builder.network, splits, usual_loss)

    @cached_property
    def builder(self) -> NetworkBuilder:
        return NetworkBuilder(self)

    def preprocessing(self) -> Preprocessing:
        return self.builder.preprocessing()

    def resolve(self) -> ImageConfig:
        """Each step reads what the steps before it have resolved. defaults.py has the values."""
        stats, device, asked = self.stats, self.context.device, self.config
        self.config = resolve_data(self.config, stats, device)
        situation = resolving.situation(self.config, stats, device)
        self.config = resolving.backbone(self.config, situation, self.builder, stats.built_in)
        self.config = resolving.size(self.config, situation, self.builder)
        self.config = resolving.augmentation(self.config, situation, asked)
        self.config = resolving.residence(self.config, situation, stats, self.preprocessing())
        if not self.context.checkpoint_metadata:
            self.config = resolving.batch(self.config, situation)
        self.config = resolving.true_precision(self.config, self.context)
        self.config = resolving.mirroring(self.config, self.splits)
        self.config = resolving.recipe(self.config, situation, self.builder, lambda: self.obstacles)
        if self.context.training:
            self.config = resolving.shortcuts(
                self.config, situation, self.builder, lambda: self.obstacles
            )
        self.monitor = f"val/{self.splits.objective.monitor}"
        return self.config

    def choose(self, asked: ImageConfig, budget: Budget) -> dict[str, Any]:
        def builder_with(settings: dict[str, Any]) -> NetworkBuilder:
            other = type(self)(asked.resolve(settings), self.context)
            other.stats, other.splits = self.stats, self.splits  # for the split, not for the pixels
            other.obstacles = self.obstacles
            with silenced():
                other.resolve()
            return other.builder

        return choosing.choose(self.builder, builder_with, asked, self.stats, budget)

    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule:
        network, settings = self.builder.network, self.config.model
        layout = shortcuts.layout_of(network)
        model = self._classifier(settings, network, self.builder.schedule, optimizer, scheduler)
        self.is_only_network = shortcuts.is_only_network(model, network, layout)
        if settings.weights and not self.context.checkpoint_metadata:
            load_other_layers(model, settings.weights)
        return model

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        config, splits = self.config, data.splits
        log.info(
            "Data: %s.\nModel: %s at %s, finetune=%s.\n%s",
            splits.summary(),
            config.model.name,
            size_in_words(config.data.image_size),
            config.finetune.strategy,
            self.image_line(is_augmented=not config.finetune.cache or config.finetune.views > 1),
        )
        shortcuts.warn_of_own_preprocessing(data)
        self.builder.prepare_for_training(model)
        callbacks: list[Callback] = [self.reporter]
        if config.model.references:
            batch_size = config.data.batch_size
            callbacks.append(ReferenceKeeper(splits, config.model.references, batch_size))
        is_fresh = not self.context.checkpoint_metadata
        fits_head = config.finetune.fit_head and not self.context.is_memory_probe
        if fits_head and (is_fresh or not config.trainer.is_sharded):
            weights = class_weights(config.model.class_weights, splits)
            callbacks.append((HeadStart if is_fresh else HeadRefit)(splits, weights))
        if is_fresh and config.model.carry_over:
            callbacks.append(CarryOver(str(config.model.weights)))
        if is_fresh and config.finetune.validate_first and not self.context.is_memory_probe:
            callbacks.append(ValidateFirst())
        return callbacks

    def describe(self, data: Any, model: Any) -> dict[str, Any]:
        weights = class_weights(self.config.model.class_weights, data.splits)
        return super().describe(data, model) | {
            **({} if weights is None else {"class_weights": weights.tolist()}),
            "architecture": model.network.architecture,
            NETWORK_ONLY: source_digest(self.config.model.target) if self.is_only_network else None,
        }

    def report(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        views = self.builder.caches(self.config) and self.config.finetune.views
        is_flat = self.config.finetune.strategy == "probe" and self.config.finetune.fit_head
        return super().report(data, model, step) | {"cached_views": views, "flat_curves": is_flat}

    def summarize(self, data: Any, model: Any, step: int, metrics: Metrics) -> dict[str, Any]:
        errors = self.reporter.standard_errors(data, model, step) if metrics else {}
        advice = choosing.advice(self.builder, self.stats, metrics)
        return {"standard_errors": errors, "advice": advice}

    def review(self, checkpoint: Checkpoint) -> Findings:
        return review(self.config, self.context, self.stats, checkpoint)

    def _classifier(
        self,
        settings: ClassifierSettings,
        network: Network,
        plan: FreezeSchedule,
        optimizer: Factory,
        scheduler: Factory,
    ) -> Any:
        parts: dict[str, Any] = {"optimizer": optimizer, "scheduler": scheduler}
        if "class_weights" in (node := settings.constructor_node()):
            parts["class_weights"] = class_weights(settings.class_weights, self.splits)
        return build_classifier(node, self.splits.objective, network=network, plan=plan, **parts)
