"""Builds the picture task: survey the data, settle the `auto`s, then network, data and module."""

import logging
from typing import Any

import torch
from lightning import Callback

from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.validation import auto, check, null, number, whole
from onward.commands.wiring import fine_tuning, image_data, image_network
from onward.commands.wiring.components import build
from onward.commands.wiring.image_data import Survey
from onward.commands.wiring.optimization import optimization
from onward.commands.wiring.parts import Context, Parts
from onward.engine.errors import UserError
from onward.tasks.images import defaults
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.classifier import ImageClassifier, balancing_weights
from onward.tasks.images.model.freezing import Freezing
from onward.tasks.images.model.head_fit import HeadStart
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.report.predictions import ValidationPredictions

log = logging.getLogger(__name__)

CLASSIFIER = f"{ImageClassifier.__module__}.{ImageClassifier.__name__}"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RULES = {
    "model.label_smoothing": number(0, 0.99),
    "model.mixup": number(0, 100),
    "model.cutmix": number(0, 100),
    "model.top_k": whole(1) | null,
}


def build_parts(settings: Settings, context: Context) -> Parts:
    check(settings, {"data.image_size": whole(4) | auto})
    if settings["model._target_"] != CLASSIFIER:
        return _own_module(settings, context, image_data.survey(settings, context))
    check(settings, RULES | image_network.RULES | fine_tuning.RULES)
    survey = image_data.survey(settings, context)
    situation = defaults.Situation(survey.count, survey.typical_side, context.device)
    architecture, preprocessing = image_network.choose(settings, context, situation, survey)
    data = image_data.build_data(settings, context, survey, preprocessing)
    network, new_head = image_network.build_network(settings, context, architecture, data.classes)

    plan = fine_tuning.make_plan(settings, situation, network, new_head)
    model = ImageClassifier(
        network,
        data.classes,
        plan,
        **optimization(settings),
        label_smoothing=settings["model.label_smoothing"],
        mixup=settings["model.mixup"],
        cutmix=settings["model.cutmix"],
        class_weights=_class_weights(settings["model.class_weights"], data),
        top_k=settings["model.top_k"],
    )
    settings.resolve("checkpoint.monitor", "val/acc")
    callbacks = []
    if context.training:
        _announce(settings, data)
        callbacks = _training_callbacks(settings, context, situation, data, model)
        image_network.tune_execution(settings, situation, network)
    description = data.description() | {"architecture": network.architecture}
    return Parts(data, model, callbacks, description)


def _announce(settings: Settings, data: ImageData) -> None:
    counts = data.description()["counts"]
    log.info(
        "Data: %d classes; %s.\nModel: %s at %d px, finetune=%s.",
        len(data.classes),
        ", ".join(f"{count} {split}" for split, count in counts.items() if count),
        settings["model.name"],
        data.preprocessing.size,
        settings["finetune.strategy"],
    )


def _training_callbacks(
    settings: Settings,
    context: Context,
    situation: defaults.Situation,
    data: ImageData,
    model: ImageClassifier,
) -> list[Callback]:
    if data.variation.grow_epochs:
        first_size = data.variation.size_at(0, data.preprocessing.size)
        model.network.widths_at(first_size, "Set data.grow_epochs=0: this model takes one size.")
    fine_tuning.warn_of_waste(settings, model.plan)
    cache = fine_tuning.make_cache(settings, situation, data, model.network, model.plan)
    callbacks: list[Callback] = [Freezing(), ValidationPredictions(), *([cache] if cache else [])]
    if context.remembered:
        return callbacks
    if settings["finetune.fit_head"]:
        callbacks.append(HeadStart(data, cache))
    if settings["model.carry_over"]:
        from onward.tasks.images.model.carry_over import CarryOver

        callbacks.append(CarryOver(settings["model.weights"]))
    return callbacks


def _class_weights(chosen: Any, data: ImageData) -> torch.Tensor | None:
    if chosen is None:
        return None
    if chosen == "balanced":
        return balancing_weights(data.class_counts)
    numbers = isinstance(chosen, list) and all(type(w) in (int, float) for w in chosen)
    if numbers and len(chosen) == len(data.classes) and all(0 < w < 1e6 for w in chosen):
        return torch.tensor(chosen, dtype=torch.float32)
    raise UserError(
        f"model.class_weights={chosen} is not valid.",
        f"Give `balanced`, or a list of {len(data.classes)} positive numbers, one for each of "
        f"{', '.join(data.classes[:10])}{', ...' if len(data.classes) > 10 else ''}.",
    )


def _own_module(settings: Settings, context: Context, survey: Survey) -> Parts:
    """A user's LightningModule on our pictures, which get ImageNet's normalisation."""
    size = settings.resolve("data.image_size", min(survey.typical_side, 224))
    preprocessing = Preprocessing(size, size, "bilinear", IMAGENET_MEAN, IMAGENET_STD)
    data = image_data.build_data(settings, context, survey, preprocessing)
    if settings.get("model.num_classes") == AUTO:
        settings.resolve("model.num_classes", len(data.classes))
    model = build(settings["model"], "model", offer=optimization(settings))
    return Parts(data, model, description=data.description())
