"""From the `model` and `finetune` settings to a Network, its freeze schedule and its cache."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch

from onward.config.schema import AUTO
from onward.config.stored import cannot_continue
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.renaming import role
from onward.engine.errors import UserError
from onward.engine.text import some
from onward.task import Task
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.backbones import (
    TRANSFORMERS,
    BackboneSpec,
    HubLibrary,
    library,
    library_name,
)
from onward.tasks.images.model.classifier import balancing_weights
from onward.tasks.images.model.compiling import compile_obstacle
from onward.tasks.images.model.encoding import Encoder
from onward.tasks.images.model.feature_cache import FeatureCache, bytes_needed
from onward.tasks.images.model.freezing import FreezeSchedule, first_epochs
from onward.tasks.images.model.layers import checkpoint_blocks, compile_blocks, divide
from onward.tasks.images.model.network import FrozenPrefix, Network, cut_before
from onward.tasks.images.model.weights import load_weights
from onward.tasks.images.model.weights_file import read_weights
from onward.tasks.images.preprocessing import Preprocessing

log = logging.getLogger(__name__)


class NetworkBuilder:
    """Builds each part when it is first asked for, from the task's settings as they are then."""

    def __init__(self, task: Task[ImageConfig]) -> None:
        self.task, self.remembered = task, task.context.remembered
        self.has_new_head = not (self.remembered and task.config.model.weights)

    @property
    def data(self) -> ImageData:
        return cast(ImageData, self.task.build_data())

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The checkpoint's description, or what `model.weights` says of itself."""
        if self.remembered or not (weights := self.task.config.model.weights):
            return self.remembered or {}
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
        return bool(self.remembered) or (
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
        size, crop = self.task.config.data.image_size, self.task.config.model.crop
        return replace(self.spec.preprocessing, size=size, resize=round(size / crop))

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
        if self.remembered:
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
        finetune, backbone = self.task.config.finetune, self.network.backbone
        schedule = FreezeSchedule(
            self.first_epochs(self.task.config),
            finetune.backbone_lr,
            finetune.layer_decay,
            finetune.freeze_batchnorm,
            fixed={name for name, p in backbone.named_parameters() if not p.requires_grad},
        )
        schedule.apply(self.network, 0)
        return schedule

    @cached_property
    def prefix(self) -> FrozenPrefix | None:
        """The layers that are frozen at the start, if the network can be cut after them."""
        return cut_before(self.network, self._first_training) if self.has_frozen_start() else None

    def has_frozen_start(self) -> bool:
        return self._first_training in (None, *list(self.network.blocks())[1:])

    def caches(self, config: ImageConfig) -> bool:
        return config.finetune.cache is True and self.cache_obstacle(config) is None

    def cache_obstacle(self, config: ImageConfig) -> str | None:
        if not self.has_frozen_start():
            return "no block is frozen ahead of those that train"
        if config.model.mixup or config.model.cutmix:
            return "mixup and cutmix make new pictures at every step"
        if config.data.grow_epochs:
            return "data.grow_epochs changes the picture size"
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

    def prepare_for_training(self) -> FeatureCache | None:
        """Cut the network for the cache, and compile or checkpoint its blocks, if asked to."""
        config, data, network = self.task.config, self.data, self.network
        if config.data.grow_epochs:
            first_size = data.variation.size_at(0, config.data.image_size)
            network.widths_at(first_size, "Set data.grow_epochs=0: this model takes one size.")
        self._warn_of_waste(config)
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
        return self._cache(config, self.prefix) if config.finetune.cache and self.prefix else None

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
        training = self.schedule.layers_training(0)
        return next((la.name for la in divide(self.network.backbone) if la.name in training), None)

    def _cache(self, config: ImageConfig, prefix: FrozenPrefix) -> FeatureCache:
        unfreezes, views = self.schedule.changes(), config.finetune.views
        log.info(
            "The frozen layers' output is cached%s: training sees each picture %s. "
            "finetune.views sets how many; finetune.cache=false augments afresh each epoch.",
            " until the first unfreeze" if unfreezes else "",
            "in one view, unaugmented"
            if views == 1
            else f"in {views} fixed views, one unaugmented",
        )
        self.network.prefix = prefix
        if not unfreezes:
            self.data.num_workers = 0  # reading a row is quicker than passing it to a process
        until, bound = min(unfreezes, default=math.inf), int(config.finetune.cache_gb * 10**9)
        return FeatureCache(
            self.data,
            prefix,
            views,
            until,
            config.seed,
            bound,
            config.finetune.cache_batch_size,
            config.finetune.cache_precision,
            self.encoder,
        )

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


def class_weights(chosen: str | list[Any] | None, data: ImageData) -> torch.Tensor | None:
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
