"""Classifying pictures: how the settings become a data module, a model and callbacks."""

import logging
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from lightning import Callback, LightningModule

from onward.config.build import build, keywords_of, locate
from onward.config.model_weights import model_node
from onward.config.settings import Settings
from onward.engine.budget import Budget
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.console import silenced
from onward.engine.diagnose.doctor import Checks
from onward.engine.errors import UserError
from onward.engine.recipe.ends import ValidateFirst
from onward.task import (
    Factory,
    Findings,
    Holdout,
    Recorder,
    Task,
    Unread,
    factories_not_taken,
    starting_weights,
)
from onward.tasks.images import checks, resolving, true_precision
from onward.tasks.images.config import ImageConfig, PictureConfig
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.history import RECORD
from onward.tasks.images.data.inheriting import inherit
from onward.tasks.images.data.preparing import DataStats, changes_since_training, prepare_data
from onward.tasks.images.holdout import PictureHoldout
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.carry_over import CarryOver
from onward.tasks.images.model.classifier import ImageClassifier
from onward.tasks.images.model.freezing import Freezing
from onward.tasks.images.model.head_fit import HeadRefit, HeadStart
from onward.tasks.images.model.reference_keeper import ReferenceKeeper
from onward.tasks.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from onward.tasks.images.report.evaluation import PictureRecorder
from onward.tasks.images.report.predictions import ValidationPredictions
from onward.tasks.images.report.reporter import Reporter
from onward.tasks.images.review.findings import review
from onward.tasks.images.search import choosing

log = logging.getLogger(__name__)
C = TypeVar("C", bound=PictureConfig)


class PictureTask(Task[C]):
    """Onward's pictures, for any LightningModule. A batch is (normalised floats, labels).

    What is slow to make is a cached property, as `resolve` has to look at it first.
    """

    Config: ClassVar[type[Settings]] = PictureConfig
    model_needs_data = False

    @classmethod
    def unread(cls, config: C) -> dict[str, Unread]:
        return factories_not_taken(config)

    @classmethod
    def check_new_run(cls, config: C, typed: Collection[str]) -> None:
        data, model = config.data, locate(config.model.target, "model._target_")
        loader = getattr(model, "train_dataloader", LightningModule.train_dataloader)
        is_chosen = data.root or data.labels or data.dataset or "data" in typed
        if loader is not LightningModule.train_dataloader and not is_chosen:
            raise UserError(
                f"{model.__name__} has its own loaders, but the built-in digits are the data.",
                "Add data=null to train on its own, or data=pictures to train on the digits.",
            )
        is_digits = not (data.root or data.labels or data.dataset)
        if is_digits and "data" in typed and Path("pictures").is_dir():
            log.warning("This trains on the built-in digits. For your folder: data.root=pictures.")

    @classmethod
    def inherit(cls, config: C, keys: Collection[str]) -> C:
        return inherit(config, keys)

    @cached_property
    def stats(self) -> DataStats:
        return DataStats.of(self.config.data, self.config.resolved)

    @cached_property
    def data(self) -> ImageData:
        data = prepare_data(self.config, self.context, self.stats, self.preprocessing())
        return true_precision.with_converted_batches(data, self.config)

    @cached_property
    def predictions(self) -> ValidationPredictions:
        return ValidationPredictions()

    @cached_property
    def reporter(self) -> Reporter:
        return Reporter(self.predictions, torch.device(self.config.trainer.accelerator))

    def preprocessing(self) -> Preprocessing:
        size = self.config.data.image_size
        return Preprocessing(size, size, "bilinear", IMAGENET_MEAN, IMAGENET_STD)

    def resolve(self) -> C:
        self.config = resolving.data(self.config, self.stats, self.context.device)
        size = min(max(self.stats.typical.short_side, 4), 224)
        self.config = self.config.resolve({"data.image_size": size})
        situation = resolving.situation(self.config, self.stats, self.context.device)
        self.config = resolving.residence(self.config, situation, self.stats, self.preprocessing())
        classes = len(self.data.classes)
        if self.config.to_tree().get("model.num_classes") == "auto":
            return self.config.resolve({"model.num_classes": classes})
        return self.config

    def build_data(self) -> ImageData:
        return self.data

    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule:
        offer = {"optimizer": optimizer, "scheduler": scheduler}  # to a model that takes them
        return build(model_node(self.config.model), "model", offer)

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        log.info("Data: %s.", data.summary())
        return starting_weights(self)

    def describe(self, data: ImageData, model: Any) -> dict[str, Any]:
        return data.description() | {RECORD: data.selection.history.packed()}

    def checks(self) -> Checks[ImageData]:
        return {"transform": checks.transformed_pictures, "audit": checks.audit}

    def report(self, data: ImageData, model: Any, step: int) -> dict[str, Any]:
        return self.reporter.sections(data, model, step)

    def recorder(self, data: ImageData) -> Recorder:
        if self.config.trainer.is_sharded:
            raise UserError("FSDP cannot give each picture's answer.", "Add trainer.strategy=auto.")
        return PictureRecorder(data, self.config.data.root or "The run's data")

    def holdout(self) -> Holdout:
        return PictureHoldout(self.config, self.context)

    def data_changes(self) -> str:
        if not (self.config.data.root or self.config.data.labels):
            return ""  # a named data set stays as it is
        return changes_since_training(self.config, self.context, self.stats, self.preprocessing())


class ImageTask(PictureTask[ImageConfig]):
    """With ImageClassifier, or a subclass of it, on a backbone that is fine-tuned."""

    Config = ImageConfig
    monitor = "val/acc"
    model_needs_data = True

    @classmethod
    def for_model(cls, target: str) -> type[Task[Any]]:
        model = locate(target, "model._target_")
        is_classifier = isinstance(model, type) and issubclass(model, ImageClassifier)
        if is_classifier and "network" in keywords_of(model):
            return cls
        if cls is not ImageTask:
            raise UserError(
                f"{cls.__name__} needs an ImageClassifier, and {target} is none.",
                "For a LightningModule of your own, subclass PictureTask.",
            )
        return PictureTask

    @classmethod
    def unread(cls, config: ImageConfig) -> dict[str, Unread]:
        if config.finetune.strategy == "lora":
            return {}
        why = Unread(
            "there are no adapters", "Add finetune=lora, or leave it out.", "finetune.strategy"
        )
        return {"finetune.lora_rank": why, "finetune.lora_alpha": why}

    @cached_property
    def builder(self) -> NetworkBuilder:
        return NetworkBuilder(self)

    def preprocessing(self) -> Preprocessing:
        return self.builder.preprocessing()

    def resolve(self) -> ImageConfig:
        """Each step reads what the steps before it have resolved. defaults.py has the values."""
        stats, device, asked = self.stats, self.context.device, self.config
        self.config = resolving.data(self.config, stats, device)
        situation = resolving.situation(self.config, stats, device)
        self.config = resolving.backbone(self.config, situation, self.builder, stats.built_in)
        self.config = resolving.size(self.config, situation, self.builder)
        self.config = resolving.augmentation(self.config, situation, asked)
        self.config = resolving.residence(self.config, situation, stats, self.preprocessing())
        if not self.context.remembered:
            self.config = resolving.batch(self.config, situation)
        self.config = true_precision.without_shortcuts(self.config, self.context)
        self.config = resolving.recipe(self.config, situation, self.builder)
        if self.context.training:
            self.config = resolving.shortcuts(self.config, situation, self.builder)
        self.monitor = f"val/{self.data.objective.monitor}"
        return self.config

    def choose(self, asked: ImageConfig, budget: Budget) -> dict[str, Any]:
        def builder_with(settings: dict[str, Any]) -> NetworkBuilder:
            other = type(self)(asked.resolve(settings), self.context)
            other.stats, other.data = self.stats, self.data  # for the split, not for the pixels
            with silenced():
                other.resolve()
            return other.builder

        return choosing.choose(self.builder, builder_with, asked, self.stats, budget)

    def build_model(
        self, data: ImageData, optimizer: Factory, scheduler: Factory
    ) -> ImageClassifier:
        model, objective = self.config.model, data.objective
        # Left to the default where it can be, so that a subclass need not know of it.
        other: dict[str, Any] = (
            {} if objective.problem == "multiclass" else {"objective": objective}
        )
        return build(
            model.own_node(),  # the `_target_`, with any arguments that a subclass adds
            "model",
            network=self.builder.network,
            classes=data.classes,
            plan=self.builder.schedule,
            optimizer=optimizer,
            scheduler=scheduler,
            label_smoothing=model.label_smoothing,
            mixup=model.mixup,
            cutmix=model.cutmix,
            class_weights=class_weights(model.class_weights, data),
            top_k=model.top_k,
            **other,
        )

    def callbacks(self, data: ImageData, model: ImageClassifier) -> list[Callback]:
        config = self.config
        log.info(
            "Data: %s.\nModel: %s at %d px, finetune=%s.",
            data.summary(),
            config.model.name,
            config.data.image_size,
            config.finetune.strategy,
        )
        if type(model).forward is not ImageClassifier.forward:
            log.warning("predict and export run `network` alone, without your `forward`.")
        cache = self.builder.prepare_for_training()
        callbacks: list[Callback] = [Freezing(), self.predictions, *([cache] if cache else [])]
        if config.model.references:
            callbacks.append(ReferenceKeeper(data, cache, config.model.references))
        is_fresh = not self.context.remembered
        fits_head = config.finetune.fit_head and not self.context.rehearsal
        if fits_head and (is_fresh or not config.trainer.is_sharded):
            callbacks.append((HeadStart if is_fresh else HeadRefit)(data, cache))
        if is_fresh and config.model.carry_over:
            callbacks.append(CarryOver(str(config.model.weights)))
        if is_fresh and config.finetune.validate_first and not self.context.rehearsal:
            callbacks.append(ValidateFirst())
        return callbacks

    def describe(self, data: ImageData, model: ImageClassifier) -> dict[str, Any]:
        return super().describe(data, model) | {"architecture": model.network.architecture}

    def report(self, data: ImageData, model: Any, step: int) -> dict[str, Any]:
        views = self.builder.caches(self.config) and self.config.finetune.views
        is_flat = self.config.finetune.strategy == "probe" and self.config.finetune.fit_head
        return super().report(data, model, step) | {"cached_views": views, "flat_curves": is_flat}

    def standard_errors(self, data: ImageData, model: Any, step: int) -> dict[str, float]:
        return self.reporter.standard_errors(data, model, step)

    def advice(self, metrics: dict[str, float]) -> str:
        return choosing.advice(self.builder, self.stats, metrics)

    def review(self, checkpoint: Checkpoint) -> Findings:
        return review(self.config, self.context, self.stats, checkpoint)
