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
from onward.engine.outputs import write_rows
from onward.engine.recipe.ends import ValidateFirst
from onward.engine.recipe.schedule import Schedule
from onward.engine.resume.seeding import seeded
from onward.engine.run import Run
from onward.inference.predictor import NETWORK_ONLY
from onward.task import (
    Conclusion,
    Factory,
    Findings,
    Holdout,
    Metrics,
    Recorder,
    Rival,
    Task,
    Unread,
    factories_not_taken,
    starting_weights,
)
from onward.tasks.images import checks, cross_validation, resolving
from onward.tasks.images.comparison import compare
from onward.tasks.images.config import ClassifierSettings, ImageConfig, ImageDataConfig
from onward.tasks.images.data.augment import NONE
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.groups import effective_count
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
from onward.tasks.images.data.selection import by_class
from onward.tasks.images.holdout import ImageHoldout
from onward.tasks.images.model import shortcuts
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.carry_over import CarryOver
from onward.tasks.images.model.distillation import Projection, Teacher, require_same_teacher
from onward.tasks.images.model.freezing import FreezeSchedule
from onward.tasks.images.model.head_fit import HeadRefit, HeadReset, HeadStart
from onward.tasks.images.model.keeping import DecisionKeeper
from onward.tasks.images.model.network import PROJECTION, Network
from onward.tasks.images.model.own_forward import build_classifier
from onward.tasks.images.model.reference_keeper import ReferenceKeeper
from onward.tasks.images.model.shortcuts import Obstacles
from onward.tasks.images.model.weights import load_other_layers
from onward.tasks.images.preprocessing import Preprocessing, mean_side, size_in_words
from onward.tasks.images.report.evaluation import Evaluation
from onward.tasks.images.report.scoring import ImageRecorder, Reporter, Scorer, objective_of
from onward.tasks.images.report.sections import TEMPLATE, augmented, standard_error
from onward.tasks.images.review.findings import review
from onward.tasks.images.search import choosing

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageDataConfig)
NO_TEACHER = {
    "data.unlabeled": Unread("there is no teacher to label them", "Add teacher=RUN.", "teacher")
}


class PictureTask(Task[C]):
    """Onward's images, for any LightningModule. A batch is (normalised floats, labels).

    What is slow to make is a cached property, as `resolve` has to look at it first.
    """

    Config: ClassVar[type[Settings]] = ImageDataConfig
    model_needs_data = False

    @classmethod
    def unread(cls, config: C) -> dict[str, Unread]:
        return factories_not_taken(config) | NO_TEACHER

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

    @classmethod
    def folds(cls, config: C) -> list[dict[str, Any]]:
        return cross_validation.fold_settings(config)

    @cached_property
    def stats(self) -> DataStats:
        return DataStats.of_run(self.config, self.context)

    @cached_property
    def splits(self) -> ImageSplits:
        return prepare_splits(self.config, self.context, self.stats, self.preprocessing())

    @cached_property
    def reporter(self) -> Reporter:
        return Reporter(torch.device(self.config.trainer.accelerator))

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.splits, self.config, self.context.origin)

    def preprocessing(self) -> Preprocessing:
        return imagenet_preprocessing(self.config.data.image_size)

    def resolve(self) -> C:
        self.config = resolve_data(self.config, self.stats, self.context.device)
        self.config = self.config.resolve({"data.image_size": self.stats.usual_size})
        situation = resolving.situation(self.config, self.stats, self.context.device)
        self.config = resolving.residence(self.config, situation, self.stats, self.preprocessing())
        self.config = resolving.mirroring(self.config, self.splits)
        self.config = resolving.all_folds(self.config, self.context, self.splits)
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
        return data.splits.description() | {RECORD: data.splits.selection.packed_history}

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
        scorer, evaluation = Scorer(data, model, self.reporter.device), self.evaluation
        answers = evaluation.out_of_fold or self.reporter.outputs(scorer, step)
        values = evaluation.sections("val", answers, scorer.objective, scorer.heat, step)
        metrics = Run(self.context.origin).metrics if self.context.origin else {}
        values["verdict"] = evaluation.conclusion(scorer.objective, metrics).facts["verdict"]
        if self.is_augmented(step):
            values["augmented"] = augmented(self.splits.image_sets["train"])
        else:
            values["unused"] = ["data.augment"]
        return values | {"template": TEMPLATE}

    def is_augmented(self, step: int) -> bool:
        """Whether the model of `step` has been trained on augmented images."""
        transform = self.splits.train_transform
        return step > 0 and (transform.augmentation != NONE or bool(transform.transform))

    def conclude(self, data: Any, model: Any, metrics: Metrics) -> Conclusion:
        return self.evaluation.conclusion(objective_of(model, self.splits), metrics)

    def summarize(self, data: Any, model: Any, step: int, metrics: Metrics) -> dict[str, Any]:
        """A fold leaves its outputs for the pooling, and the final model their table."""
        scorer, folder = Scorer(data, model, self.reporter.device), self.context.folder
        if folder and (pooled := self.evaluation.out_of_fold):
            rows = self.evaluation.predictions({"val": pooled}, scorer.objective)
            write_rows(folder / cross_validation.TABLE_FILE, rows)
        elif folder and cross_validation.is_fold(folder, self.config):
            outputs = self.reporter.outputs(scorer, step, most=None)
            cross_validation.save_outputs(folder, self.splits, outputs)
        return {}

    def recorder(self, data: Any) -> Recorder:
        if self.config.trainer.is_sharded:
            raise UserError("FSDP cannot give each image's answer.", "Add trainer.strategy=auto.")
        return ImageRecorder(data, self.evaluation)

    def holdout(self) -> Holdout:
        return ImageHoldout(self.config, self.context)

    def compare(self, first: Rival, second: Rival) -> Findings:
        return compare(self.config, self.context, first, second)

    def data_changes(self) -> str:
        if not (self.config.data.root or self.config.data.labels):
            return ""  # a named data set stays as it is
        return changes_since_training(self.config, self.context, self.stats, self.preprocessing())


class ImageTask(PictureTask[ImageConfig]):
    """For a module that takes a `network`, `classes` and a `plan`, as ImageClassifier does."""

    Config = ImageConfig
    monitor = "val/acc"
    model_needs_data = takes_recall = takes_teacher = True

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
        if not config.teacher:
            unread |= NO_TEACHER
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

    @cached_property
    def teacher(self) -> Teacher | None:
        """Only training needs it."""
        if not (self.config.teacher and self.context.training):
            return None
        return Teacher(self.config, self.splits, self.stats.listing)

    @property
    def teaching(self) -> dict[str, Any] | None:
        """What checkpoints say of the teacher."""
        stored = (self.context.checkpoint_metadata or {}).get("teacher")
        return self.teacher.description if self.teacher else stored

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
        self.config = resolving.all_folds(self.config, self.context, self.splits)
        resolving.require_recall(self.config, self.context, self.splits)
        if self.context.training:
            require_same_teacher(self.config, self.context.checkpoint_metadata, self.teacher)
        self.config = resolving.recipe(self.config, situation, self.builder, lambda: self.obstacles)
        if self.context.training:
            self.config = resolving.shortcuts(
                self.config, situation, self.builder, lambda: self.obstacles
            )
        counts, has_recall = self.splits.class_counts, bool(self.config.recall)
        self.monitor = f"val/{self.splits.objective.monitor_for(counts, has_recall)}"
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
        if self.teaching:
            model.add_module(PROJECTION, Projection(network.num_features, self.teaching["width"]))
        if self.teacher:
            self.teacher.teach(model, is_new=not self.context.checkpoint_metadata)
        objective = objective_of(model, self.splits)
        objective.aim_at(self.config.recall)
        members = by_class(self.evaluation.images("val"), objective.problem)
        objective.independent = {name: effective_count(own) for name, own in members.items()}
        return model

    def restore(self, model: Any, learnt: dict[str, Any]) -> None:
        objective_of(model, self.splits).decide(learnt.get("decision"))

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
        keeper = DecisionKeeper(objective := objective_of(model, splits))
        if (pooled := self.evaluation.out_of_fold) and (run := self.context.origin):
            is_frozen = config.finetune.strategy == "probe"
            keeper.at_end = cross_validation.learnt_from_folds(run, pooled, objective, is_frozen)
        callbacks: list[Callback] = [self.reporter, keeper]
        if config.model.references and not config.data.is_on_all_folds:
            batch_size = config.data.batch_size
            callbacks.append(ReferenceKeeper(splits, config.model.references, batch_size))
        is_fresh = not self.context.checkpoint_metadata
        fits_head = config.finetune.fit_head and not self.context.is_memory_probe
        if fits_head and (is_fresh or not config.trainer.is_sharded):
            weights = class_weights(config.model.class_weights, splits)
            kind = HeadStart if is_fresh else HeadRefit
            callbacks.append(kind(splits, weights, self.builder.head_fit))
        if config.finetune.fit_head and self.builder.has_live_batchnorm():
            callbacks.append(HeadReset())
        if is_fresh and config.model.carry_over:
            callbacks.append(CarryOver(str(config.model.weights)))
        if is_fresh and config.finetune.validate_first and not self.context.is_memory_probe:
            callbacks.append(ValidateFirst())
        return callbacks

    def describe(self, data: Any, model: Any) -> dict[str, Any]:
        weights = class_weights(self.config.model.class_weights, data.splits)
        return super().describe(data, model) | {
            **({} if weights is None else {"class_weights": weights.tolist()}),
            **({"recall": self.config.recall} if self.config.recall else {}),
            **(self.teacher.record() if self.teacher else {}),
            "architecture": model.network.architecture,
            NETWORK_ONLY: source_digest(self.config.model.target) if self.is_only_network else None,
        }

    def report(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        views = self.builder.caches(self.config) and self.config.finetune.views
        is_flat = self.config.finetune.strategy == "probe" and self.config.finetune.fit_head
        values = super().report(data, model, step)
        unused = [*values.get("unused", ()), *self.unread(self.config)]
        return values | {"cached_views": views, "flat_curves": is_flat, "unused": unused}

    def is_augmented(self, step: int) -> bool:
        is_cached = self.builder.caches(self.config) and not self.builder.schedule.changes()
        return super().is_augmented(step) and not (is_cached and self.config.finetune.views == 1)

    def summarize(self, data: Any, model: Any, step: int, metrics: Metrics) -> dict[str, Any]:
        super().summarize(data, model, step, metrics)
        errors = self._standard_errors(data, model, step) if self.monitor in metrics else {}
        is_chosen = not self.config.data.is_on_all_folds  # or a budget could not follow the advice
        advice = choosing.advice(self.builder, self.stats, metrics) if is_chosen else ""
        return {"standard_errors": errors, "advice": advice}

    def review(self, checkpoint: Checkpoint) -> Findings:
        return review(self.config, self.context, self.stats, checkpoint)

    def _standard_errors(self, data: Any, model: Any, step: int) -> dict[str, float]:
        """That of an accuracy follows from the number of images, and needs no pass."""
        if self.monitor == "val/acc":
            return {}
        scorer, name = Scorer(data, model, self.reporter.device), self.monitor.removeprefix("val/")
        count = effective_count(self.evaluation.images("val"))
        try:
            answers = self.evaluation.out_of_fold or self.reporter.outputs(scorer, step)
            error = standard_error(answers, scorer.objective, name, count)
        except Exception:  # the user's loader gives something else. The report says so
            return {}
        return {self.monitor: error} if error else {}  # a perfect score never varies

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
