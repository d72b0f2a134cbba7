"""From the `model` settings to a Network and the preprocessing that it expects."""

import importlib.util
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.commands.config.changes import cannot_continue
from onward.commands.config.settings import Settings
from onward.commands.config.validation import auto, check, flag, null, number, text, whole
from onward.commands.wiring.image_data import Survey
from onward.commands.wiring.parts import Context
from onward.engine.errors import UserError
from onward.tasks.images import defaults
from onward.tasks.images.model.backbones import BUILT_IN, library, library_name
from onward.tasks.images.model.execution import checkpoint_blocks, compile_blocks
from onward.tasks.images.model.network import Network
from onward.tasks.images.preprocessing import Preprocessing

log = logging.getLogger(__name__)

Architecture = dict[str, Any]

LARGEST_SIZE = 4096
RULES = {
    "model.name": text,
    "model.pretrained": flag | auto,
    "model.weights": text | null,
    "model.carry_over": flag,
    "model.taps": whole(0) | auto,
    "model.crop": number(0.25, 1) | auto,
    "model.dropout": number(0, 0.99),
    "model.activation_checkpointing": flag,
    "model.compile": flag | auto,
}


def choose(
    settings: Settings, context: Context, situation: defaults.Situation, survey: Survey
) -> tuple[Architecture, Preprocessing]:
    if context.remembered:
        return _remembered(settings, context.remembered)
    stored = _stored_architecture(settings)
    name = settings.resolve(
        "model.name", stored.get("name") or defaults.model_name(not survey.built_in)
    )
    stored = stored if stored.get("name") == name else {}
    hub = settings.resolve(
        "model.pretrained", name not in BUILT_IN and not settings["model.weights"]
    )
    settings.resolve("finetune.strategy", defaults.strategy(situation, hub))
    taps = settings.resolve("model.taps", stored.get("taps", defaults.taps(hub)))

    source = library_name(name)
    card = library(source).look_up(name)
    usual_size = defaults.image_size(situation, name, card, starts_trained(settings))
    size = settings.resolve("data.image_size", stored.get("image_size", usual_size))
    settings.resolve("model.crop", defaults.crop(situation, card, size))
    architecture = {"library": source, "name": name, "config": card.config}
    preprocessing = _sized(settings, card.preprocessing)
    return architecture | {"image_size": size, "taps": taps, "lora": None}, preprocessing


def build_network(
    settings: Settings, context: Context, architecture: Architecture, classes: list[str]
) -> tuple[Network, bool]:
    """The network, and whether its head is new. A checkpoint's weights are loaded later."""
    fresh = not context.remembered
    download = fresh and settings["model.pretrained"]
    network = Network(architecture, len(classes), download, settings["model.dropout"])
    new_head = True
    if fresh and settings["model.weights"]:
        from onward.tasks.images.model.weights import load_weights

        new_head = not load_weights(network, settings["model.weights"], classes)
    if fresh and (lora := _lora(settings)):
        network.add_lora(**lora)
    return network, new_head


def starts_trained(settings: Settings) -> bool:
    return bool(settings["model.pretrained"] or settings["model.weights"])


def tune_execution(settings: Settings, situation: defaults.Situation, network: Network) -> None:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    strategy, epochs = settings["finetune.strategy"], settings["trainer.max_epochs"] or 0
    pays = defaults.worth_compiling(situation, strategy, epochs)
    if settings.resolve("model.compile", bool(pays and compiler and _has("triton"))):
        if not compiler:
            raise UserError(
                "model.compile=true needs a C++ compiler, and none was found.",
                "Install one (or name it in CXX), or set model.compile=false.",
            )
        log.info("Compiling the blocks: the first steps will be slow.")
        compile_blocks(network.blocks().values())
    if settings["model.activation_checkpointing"]:
        checkpoint_blocks(network.blocks().values())


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _lora(settings: Settings) -> dict[str, Any] | None:
    if settings["finetune.strategy"] != "lora":
        return None
    return {"rank": settings["finetune.lora_rank"], "alpha": settings["finetune.lora_alpha"]}


def _stored_architecture(settings: Settings) -> Architecture:
    """What `model.weights` says of itself, if Onward wrote it."""
    if settings["model.weights"]:
        from onward.tasks.images.model.weights_file import read_weights

        return read_weights(Path(settings["model.weights"])).architecture or {}
    if settings["model.carry_over"]:
        raise UserError("model.carry_over=true has no file to read.", "Add model.weights=FILE.")
    return {}


def _remembered(settings: Settings, task: dict[str, Any]) -> tuple[Architecture, Preprocessing]:
    """The checkpoint's own, with what settings typed on top of it can change."""
    architecture = task["architecture"]
    now = {"name": settings["model.name"], "taps": settings["model.taps"], "lora": _lora(settings)}
    if changed := [key for key, value in now.items() if value != architecture[key]]:
        raise cannot_continue("; ".join(f"{k}: {architecture[k]} -> {now[k]}" for k in changed))
    preprocessing = _sized(settings, Preprocessing.from_dict(task["preprocessing"]))
    return architecture | {"image_size": preprocessing.size}, preprocessing


def _sized(settings: Settings, preprocessing: Preprocessing) -> Preprocessing:
    check(settings, {"data.image_size": number(4, LARGEST_SIZE)})
    size = settings["data.image_size"]
    return replace(preprocessing, size=size, resize=round(size / settings["model.crop"]))
