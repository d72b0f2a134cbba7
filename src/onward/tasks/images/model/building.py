"""From the `model` and `finetune` settings to a Network, its freeze schedule and its cache."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.config.schema import AUTO
from onward.config.stored import cannot_continue
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.renaming import role
from onward.engine.errors import UserError
from onward.engine.text import some
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.model.backbones import (
    BUILT_IN,
    TRANSFORMERS,
    BackboneSpec,
    HubLibrary,
    library,
    library_name,
)
from onward.tasks.images.model.encoding import Encoder
from onward.tasks.images.model.feature_cache import bytes_needed
from onward.tasks.images.model.freezing import Caching, FreezeSchedule, Freezing, first_epochs
from onward.tasks.images.model.layers import (
    checkpoint_blocks,
    compile_blocks,
    compile_obstacle,
    divide,
)
from onward.tasks.images.model.network import FrozenPrefix, Network, cut_before
from onward.tasks.images.model.ridge import HeadFit
from onward.tasks.images.model.weights import load_weights, read_weights
from onward.tasks.images.preprocessing import Preprocessing, Size, mean_side

log = logging.getLogger(__name__)


def preprocessing_of(name: str, image_size: Size | None = None) -> Preprocessing:
    """What the backbone `name` was trained with, for `ImageData(preprocessing=...)`."""
    own = library(library_name(name)).look_up(name).preprocessing
    return own.at(image_size or own.size, mean_side(own.size) / mean_side(own.resize))


def network_for(data: Any, name: str, pretrained: bool | None = None) -> Network:
    """The backbone `name`, as `model.name` takes it, with a new head for an ImageData's classes."""
    spec, splits = library(library_name(name)).look_up(name), data.splits
    pretrained = name not in BUILT_IN if pretrained is None else pretrained
    wanted, given = ([*one.mean, *one.std] for one in (spec.preprocessing, splits.preprocessing))
    if pretrained and not torch.tensor(wanted).allclose(torch.tensor(given), atol=1e-3):
        raise UserError(
            f"{name} was trained on images with another normalisation than the data has.",
            f"Build the data as ImageData(..., preprocessing=preprocessing_of({name!r})).",
        )
    architecture = {"library": library_name(name), "name": name, "config": spec.config}
    architecture |= {"image_size": splits.preprocessing.to_dict()["size"], "bgr": spec.bgr}  # type: ignore[dict-item]
    architecture["scale"] = list(splits.objective.scale or ())
    return Network(architecture, len(splits.classes), pretrained)


class NetworkBuilder:
    """Builds each part when it is first asked for, from the task's settings as they are then."""

    def __init__(self, task: Any) -> None:
        """`task` is an ImageTask."""
        self.task, self.checkpoint_metadata = task, task.context.checkpoint_metadata
        self.has_new_head = not (self.checkpoint_metadata and task.config.model.weights)
        self.head_fit: HeadFit | None = None
        """Set by a trial of this network on all the data."""

    @property
    def data(self) -> ImageSplits:
        return self.task.splits

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The checkpoint's description, or what `model.weights` says of itself."""
        if self.checkpoint_metadata or not (weights := self.task.config.model.weights):
            return self.checkpoint_metadata or {}
        file = read_weights(Path(weights))
        about = {"architecture": file.architecture, "preprocessing": file.preprocessing}
        return about | {"settings": file.entries.get(KEY, {}).get("settings", {})}

    @property
    def stored_architecture(self) -> dict[str, Any]:
        return self.stored.get("architecture") or {}

    @property
    def is_known(self) -> bool:
        """Whether what is stored says all that the hub would, so that no download is needed."""
        model, stored = self.task.config.model, self.stored_architecture
        return bool(self.checkpoint_metadata) or (
            (stored.get("library"), stored.get("name")) == (TRANSFORMERS, model.name)
            and model.revision in (AUTO, None, stored.get("revision"))
            and not model.pretrained
        )

    @cached_property
    def commit(self) -> str | None:
        """That of the hub repository which the backbone comes from."""
        model = self.task.config.model
        if self.is_known:
            return self.stored_architecture.get("revision")
        if model.revision is None:
            return None
        source, asked = library(library_name(model.name, model.backbone)), model.revision != AUTO
        if isinstance(source, HubLibrary) and (
            commit := source.commit(model.name, model.revision if asked else None, model.pretrained)
        ):
            return commit
        if asked:
            raise UserError(
                f"model.revision={model.revision} pins nothing: this run takes no part of "
                f"{model.name} from the Hugging Face hub.",
                "Leave model.revision out.",
            )
        return None

    @cached_property
    def spec(self) -> BackboneSpec:
        model, stored = self.task.config.model, self.stored_architecture
        if self.is_known:
            preprocessing = Preprocessing.from_dict(self.stored["preprocessing"])
            return BackboneSpec(stored["config"], preprocessing, 1, bgr=stored.get("bgr", False))
        source = library(library_name(model.name, model.backbone))
        if isinstance(source, HubLibrary):
            return source.look_up(model.name, self.commit)
        return source.look_up(model.name)

    def preprocessing(self) -> Preprocessing:
        config = self.task.config
        return self.spec.preprocessing.at(config.data.image_size, config.model.crop)

    @cached_property
    def network(self) -> Network:
        """With its starting weights. A checkpoint's are loaded later."""
        config, classes = self.task.config, self.data.classes
        model, finetune = config.model, config.finetune
        lora: Any = {"rank": finetune.lora_rank, "alpha": finetune.lora_alpha}
        architecture = {
            "library": library_name(model.name, model.backbone),
            "name": model.name,
            "config": model.backbone or self.spec.config,
            "image_size": config.data.image_size,
            "taps": model.taps,
            "lora": lora if finetune.strategy == "lora" else None,
        }
        scale = list(self.data.objective.scale or ())
        extras = {"revision": self.commit, "bgr": self.spec.bgr, "scale": scale}
        extras |= {"tap_spread": model.tap_spread, "flip_average": model.flip_average}
        architecture |= {key: value for key, value in extras.items() if value}
        if self.checkpoint_metadata:
            was = self.stored_architecture
            keys = ("name", "taps", "tap_spread", "flip_average", "lora")
            if changed := [k for k in keys if architecture.get(k) != was.get(k)]:
                raise cannot_continue(
                    "; ".join(f"{k}: {was.get(k)} -> {architecture.get(k)}" for k in changed)
                )
            return Network(architecture, len(classes), dropout=model.dropout)
        network = Network(
            architecture | {"lora": None}, len(classes), model.pretrained, model.dropout
        )
        if model.weights:
            problem = config.data.problem
            self.has_new_head = not load_weights(network, model.weights, classes, problem)
        if architecture["lora"]:
            network.add_lora(**lora)
        return network

    def first_epochs(self, config: ImageConfig) -> dict[str, int]:
        finetune, layers = config.finetune, [layer.name for layer in divide(self.network.backbone)]
        blocks = [finetune.blocks] if isinstance(finetune.blocks, str) else finetune.blocks
        blocks = blocks if isinstance(blocks, int) else [str(name) for name in blocks]
        if isinstance(blocks, list) and self.stored_architecture.get("library") == TRANSFORMERS:
            blocks = [now for name in blocks for now in _as_named_now(name, layers)]
        return first_epochs(
            finetune.strategy, layers, blocks, finetune.probe_epochs, finetune.unfreeze_every
        )

    @cached_property
    def schedule(self) -> FreezeSchedule:
        finetune = self.task.config.finetune
        rates = finetune.backbone_lr, finetune.layer_decay
        starts = self.first_epochs(self.task.config)
        return FreezeSchedule(starts, *rates, finetune.freeze_batchnorm).begin(self.network)

    @cached_property
    def prefix(self) -> FrozenPrefix | None:
        """The layers that are frozen at the start, if the network can be cut after them."""
        return cut_before(self.network, self._first_training) if self.has_frozen_start() else None

    def has_frozen_start(self) -> bool:
        return self._first_training in (None, *list(self.network.blocks())[1:])

    def has_live_batchnorm(self) -> bool:
        """In a layer that trains from the first step."""
        training = self.schedule.layers_training(0)
        layers = (layer for layer in divide(self.network.backbone) if layer.name in training)
        has_any = any(isinstance(m, nn.BatchNorm2d) for layer in layers for m in layer.modules)
        return has_any and not self.task.config.finetune.freeze_batchnorm

    def caches(self, config: ImageConfig) -> bool:
        return config.finetune.cache is True and self.cache_obstacle(config) is None

    def cache_obstacle(self, config: ImageConfig) -> str | None:
        if not self.has_frozen_start():
            return "no block is frozen ahead of those that train"
        if config.model.mixup or config.model.cutmix:
            return "mixup and cutmix make new images at every step"
        if config.data.grow_epochs:
            return "data.grow_epochs changes the image size"
        if config.trainer.strategy == "fsdp":
            return "FSDP shards the frozen layers"
        if config.model.flip_average and self._first_training:
            return "model.flip_average needs a second pass through the layers that train"
        if self.prefix is None:
            return f"this backbone cannot be cut in two before {self._first_training}"
        needed = bytes_needed(self.data, self.prefix, config.finetune.views)
        if needed > int(config.finetune.cache_gb * 10**9):
            return f"they would take {needed / 1e9:.2g} GB, more than finetune.cache_gb"
        return None

    def prepare_for_training(self, model: Any) -> None:
        """Turn the cache on, and compile or checkpoint the network's blocks, if asked to."""
        config, data, network = self.task.config, self.data, self.network
        if config.data.grow_epochs:
            first_size = data.train_transform.size_at(0, config.data.image_size)
            network.widths_at(first_size, "Set data.grow_epochs=0: this model takes one size.")
        self._warn_of_waste(config)
        callbacks = given if isinstance(given := model.configure_callbacks(), Sequence) else [given]
        if self.schedule.changes() and not any(isinstance(c, Freezing) for c in callbacks):
            raise UserError(
                f"finetune={config.finetune.strategy} unfreezes layers, and your module's "
                "configure_callbacks does not return Freezing.",
                "Return `[*super().configure_callbacks(), ...]` from it.",
            )
        if config.model.compile:
            if lack := compile_obstacle(self.task.context.device):
                raise UserError(
                    f"model.compile=true needs {lack[0]}, which was not found.",
                    f"{lack[1]} Or set model.compile=false.",
                )
            log.info("Compiling the blocks: the first steps will be slow.")
            compile_blocks(network.blocks().values())
        if config.model.activation_checkpointing:
            checkpoint_blocks(network.blocks().values())
        if (finetune := config.finetune).cache:
            self.schedule.caching = Caching(*(getattr(finetune, f.name) for f in fields(Caching)))

    @cached_property
    def encoder(self) -> Encoder:
        """For a network that has a frozen prefix."""
        assert self.prefix is not None
        data, finetune = self.task.config.data, self.task.config.finetune
        fit = self.preprocessing().with_options(
            data.fit, self.data.preprocessing.levels, data.bands
        )
        return Encoder(
            self.network, self.prefix, fit, finetune.cache_batch_size, finetune.cache_precision
        )

    @cached_property
    def _first_training(self) -> str | None:
        return self.schedule.first_training(self.network)

    def _warn_of_waste(self, config: ImageConfig) -> None:
        strategy, epochs = config.finetune.strategy, config.trainer.max_epochs or -1
        if strategy != "full" and not config.starts_trained:
            log.warning("finetune=%s freezes layers whose weights are random.", strategy)
        if 0 <= epochs <= (last := max(self.schedule.changes(), default=-1)):
            log.warning(
                "Some layers never train: the last unfreeze comes after %d epochs, and "
                "trainer.max_epochs is %d.",
                last,
                epochs,
            )


def _as_named_now(block: str, layers: list[str]) -> list[str]:
    """The layers that a stored `finetune.blocks` meant, if transformers has renamed them since."""
    if any(f"{layer}.".startswith(f"{block}.") for layer in layers) or not (words := role(block)):
        return [block]
    return [layer for layer in layers if role(layer)[: len(words)] == words] or [block]


def balancing_weights(class_counts: list[int]) -> torch.Tensor:
    """Weights under which every class counts alike, and the mean image's is 1."""
    counts = torch.tensor(class_counts, dtype=torch.float32)
    return counts.sum() / ((counts > 0).sum() * counts.clamp(min=1))


def class_weights(chosen: str | list[Any] | None, data: ImageSplits) -> torch.Tensor | None:
    if chosen == "balanced" and data.objective.problem == "multilabel":
        positives = torch.tensor(data.class_counts, dtype=torch.float32)
        return (data.train_count - positives).clamp(min=1) / positives
    if not isinstance(chosen, list):
        return balancing_weights(data.class_counts) if chosen else None
    if len(chosen) == len(data.classes) and all(
        type(w) in (int, float) and 0 < w < 1e6 for w in chosen
    ):
        return torch.tensor(chosen, dtype=torch.float32)
    raise UserError(
        f"model.class_weights={chosen} is not valid.",
        f"Give `balanced`, or a list of {len(data.classes)} positive numbers, one for each of "
        f"{some(data.classes, 10)}.",
    )
