"""Running the frozen layers once for each view of an image, instead of once an epoch."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.utils.data import Dataset

from onward.engine.resume.batch_source import BatchSource
from onward.engine.resume.seeding import derive_seed, seeded
from onward.tasks.images.data.datasets import CachedRows, ImageDataset, ImageSplits, collate
from onward.tasks.images.model.encoding import Encoder
from onward.tasks.images.model.feature_store import BYTES_A_VALUE, KeyedRows
from onward.tasks.images.model.freezing import FreezeSchedule
from onward.tasks.images.model.network import CachedImages, FrozenPrefix, Network, cut_before
from onward.tasks.images.model.shortcuts import CHANGES_IMAGES, data_obstacle

log = logging.getLogger(__name__)
CHUNK = 16


class FeatureSet(Dataset[Any]):
    """Cycles through an image's cached views by epoch. From epoch `until` on, uses `uncached`."""

    seed_each_sample = True

    def __init__(
        self, split: str, images: ImageDataset, views: list[KeyedRows], until: float, uncached: Any
    ) -> None:
        self.images, self.views, self.until, self.uncached = images, views, until, uncached
        self.labels, self.describe, self.plain = images.labels, images.describe, images.plain
        self.is_training, self.epoch = split == "train", 0

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached[index]
        return self.view((self.epoch + index) % len(self.views), index)

    def read_ahead(self, indices: Iterable[int]) -> Iterator[Any]:
        return self.images.read_ahead(indices if self.until < math.inf else ())

    def view(self, view: int, index: int) -> tuple[CachedRows, Any]:
        key = torch.tensor([self.is_training, view, index])
        return CachedRows(self.views[view][index], key), self.labels[index]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.images.set_epoch(epoch)


class ResidentFeatureSet(FeatureSet, BatchSource):
    def batch(self, indices: list[int], draws: np.ndarray) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached.batch(indices, draws)
        return collate([self[index] for index in indices])


def bytes_needed(splits: ImageSplits, prefix: FrozenPrefix, views: int) -> int:
    rows = len(splits.image_sets["train"]) * views + len(splits.image_sets["val"])
    return rows * prefix.width * BYTES_A_VALUE


class FeatureCache(Callback):
    """If `plan.caching` is set, the frozen layers' output is cached until the first unfreeze.

    The steps are still given images: see CachedImages.
    """

    def __init__(self, plan: FreezeSchedule) -> None:
        self.plan, self.until = plan, min(plan.changes(), default=math.inf)
        self.prefix: FrozenPrefix | None = None
        """Set while the cache is in use."""
        self.sets: dict[str, FeatureSet] = {}
        self.expired = self._is_prepared = self._has_missed = False

    @classmethod
    def of(cls, trainer: Any) -> "FeatureCache | None":
        """The one that this fit uses."""
        cache = next((one for one in trainer.callbacks if isinstance(one, cls)), None)
        return cache if cache and cache.prepare(trainer) else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.prepare(trainer)
        elif stage == "validate" and hasattr(trainer.datamodule, "splits"):
            _uncache(trainer.datamodule.splits)  # the weights may be others by now

    def prepare(self, trainer: Any) -> bool:
        """Loaders may be made before a resumed run has its weights, so the rows follow later."""
        if self._is_prepared or not self.plan.caching:
            return self.prefix is not None
        self._is_prepared, self.network = True, trainer.lightning_module.network
        self.seed = getattr(trainer, "seed", 0)
        if hasattr(trainer.datamodule, "splits"):
            _uncache(trainer.datamodule.splits)
        obstacle = data_obstacle(trainer.datamodule)
        if obstacle or not (prefix := self._cut()):
            log.info("Features are not cached: %s.", obstacle or "the first layers train")
            return False
        self.prefix, self.splits = prefix, trainer.datamodule.splits
        for split in ("train", "val"):
            images, uncached = self.splits.image_sets[split], self.splits[split]
            kind = ResidentFeatureSet if isinstance(uncached, BatchSource) else FeatureSet
            self.sets[split] = kind(split, images, [], self.until, uncached)
        self.splits.datasets |= self.sets
        self.splits.from_cache = self._as_images
        self.splits.needs_workers &= self.until < math.inf
        views = self.plan.caching.views
        log.info(
            "The frozen layers' output is cached%s: training sees each image %s. "
            "finetune.views sets how many; finetune.cache=false augments afresh each epoch.",
            " until the first unfreeze" if self.until < math.inf else "",
            "in one view, unaugmented"
            if views == 1
            else f"in {views} fixed views, one unaugmented",
        )
        return True

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self.expired = checkpoint["epoch"] >= self.until

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.prefix and not self.expired:
            self.fill(trainer.global_rank)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_cached = self.prefix and trainer.current_epoch < self.until and not self._has_missed
        if is_cached and not self._latest.was_used:
            self._has_missed = True
            log.info("Cached features are left out of some steps: %s.", CHANGES_IMAGES)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.prefix and self.until < math.inf:
            _uncache(self.splits)

    def fill(self, rank: int) -> None:
        """Map every view, computing what is not on disk. View 0 is the plain one."""
        caching = self.plan.caching
        assert self.prefix and caching
        if self.sets["val"].views:
            return
        options = caching.cache_batch_size, caching.cache_precision
        encoder = Encoder(self.network, self.prefix, self.splits.preprocessing, *options)
        views = [*(("train", view) for view in range(caching.views)), ("val", 0)]
        self._draws: dict[tuple[str, int], list[int]] = {}
        keys, loaders = {}, {}
        for split, view in views:
            digests = [image.digest for image in self.splits.selection.of(split)]
            recipe = self.seed, view, repr(self.splits.train_transform)
            drawn = [derive_seed(*recipe, d) if view else d for d in digests]
            self._draws[split, view] = drawn
            keys[split, view] = [encoder.row_key(key, split == "train") for key in drawn]
            for index, key in enumerate(keys[split, view]):
                loaders[key] = partial(self._image, split, view, index)
        training = loaders.keys() - keys["val", 0]
        store = encoder.store(loaders, int(caching.cache_gb * 10**9), rank, training)
        for split, view in views:
            self.sets[split].views.append(store.rows(keys[split, view]))

    def _cut(self) -> FrozenPrefix | None:
        """As the network is in the first epoch."""
        with ExitStack() as undo:
            for parameter in self.network.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            self.plan.apply(self.network, 0, only_late=True)
            return cut_before(self.network, self.plan.first_training(self.network))

    def _as_images(self, cached: CachedRows) -> Tensor:
        def load() -> Tensor:
            keys = cached.keys.tolist()
            images = [self._image("train" if trains else "val", v, i) for trains, v, i in keys]
            return self.splits.normalize(torch.stack(images).to(cached.rows.device))

        assert self.prefix
        self._latest = CachedImages.of(self.network, self.prefix, cached.rows, load)
        return self._latest

    def _image(self, split: str, view: int, index: int) -> Tensor:
        images = self.splits.image_sets[split]
        if view == 0:
            return images.plain(index)
        with seeded(self.seed, "view", view, self._draws[split, view][index]):
            return images[index][0]


def plain_batch(
    splits: ImageSplits, cache: FeatureCache | None, indices: list[int], network: Network
) -> Tensor:
    """These training images, unaugmented, as `network` takes them."""
    if cache:
        rows, keys = collate([cache.sets["train"].view(0, index) for index in indices])[0]
        return splits.normalize(CachedRows(rows.to(network.device), keys))
    images = torch.stack(list(map(splits.image_sets["train"].plain, indices)))
    return network.as_input(splits.normalize(images.to(network.device)))


def _uncache(splits: ImageSplits) -> None:
    splits.datasets = {s: getattr(one, "uncached", one) for s, one in splits.datasets.items()}
