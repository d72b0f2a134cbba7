"""Running the frozen layers once for each view of a picture, instead of once an epoch."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from onward.engine.resume.batch_source import BatchSource
from onward.engine.resume.seeding import derive_seed, seeded
from onward.tasks.images.data.datamodule import ImageData, PictureSet
from onward.tasks.images.model.encoding import Encoder
from onward.tasks.images.model.feature_store import BYTES_A_VALUE, KeyedRows
from onward.tasks.images.model.network import FrozenPrefix, Network

CHUNK = 16


class FeatureSet(Dataset[Any]):
    """Cycles through a picture's cached views by epoch. From epoch `until` on, uses `uncached`."""

    seed_each_sample = True

    def __init__(
        self,
        pictures: PictureSet,
        views: list[KeyedRows],
        until: float,
        uncached: Dataset[Any],
    ) -> None:
        self.pictures, self.views, self.until, self.uncached = pictures, views, until, uncached
        self.labels, self.describe, self.plain = pictures.labels, pictures.describe, pictures.plain
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached[index]
        return self.views[(self.epoch + index) % len(self.views)][index], self.labels[index]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.pictures.set_epoch(epoch)


class ResidentFeatureSet(FeatureSet, BatchSource):
    uncached: BatchSource

    def batch(self, indices: list[int], draws: np.ndarray) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached.batch(indices, draws)
        return default_collate([self[index] for index in indices])


def bytes_needed(data: ImageData, prefix: FrozenPrefix, views: int) -> int:
    rows = len(data.picture_sets["train"]) * views + len(data.picture_sets["val"])
    return rows * prefix.width * BYTES_A_VALUE


class FeatureCache(Callback):
    """Exchanges the training and validation sets for the prefix's output, until epoch `until`."""

    def __init__(
        self,
        data: ImageData,
        prefix: FrozenPrefix,
        views: int,
        until: float,
        seed: int,
        bound: int,
        chunk: int = CHUNK,
        precision: str = "32-true",
        encoder: Encoder | None = None,
    ) -> None:
        """`encoder` is one for the same network and settings, if that exists already."""
        self.encoder = encoder
        self.data, self.prefix, self.views = data, prefix, views
        self.until, self.seed, self.bound = until, seed, bound
        self.chunk, self.precision = chunk, precision
        self.uncached = {"train": data.train_dataloader().dataset, "val": data.datasets["val"]}
        self.rows: dict[str, list[KeyedRows]] = {"train": [], "val": []}
        self.expired = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Loaders may be made before a resumed run has its weights, so the rows follow later."""
        for split, views in self.rows.items():
            pictures, uncached = self.data.picture_sets[split], self.uncached[split]
            kind = ResidentFeatureSet if isinstance(uncached, BatchSource) else FeatureSet
            self.data.datasets[split] = kind(pictures, views, self.until, uncached)

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self.expired = checkpoint["epoch"] >= self.until

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self.expired:
            self.fill(pl_module.network, trainer.global_rank)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.until < math.inf:
            self.data.datasets |= {split: self.data.picture_sets[split] for split in self.rows}

    def fill(self, network: Network, rank: int) -> None:
        """Map every view, computing what is not on disk. View 0 is the plain one."""
        if self.rows["val"]:
            return
        encoder = self.encoder or Encoder(
            network, self.prefix, self.data.preprocessing, self.chunk, self.precision
        )
        views = [*(("train", view) for view in range(self.views)), ("val", 0)]
        keys, loaders = {}, {}
        for split, view in views:
            digests = [picture.digest for picture in self.data.selection.of(split)]
            recipe = self.seed, view, repr(self.data.variation)
            drawn = [derive_seed(*recipe, d) if view else d for d in digests]
            keys[split, view] = [encoder.row_key(key, split == "train") for key in drawn]
            for index, key in enumerate(keys[split, view]):
                loaders[key] = partial(self._picture, split, view, index, drawn[index])
        training = loaders.keys() - keys["val", 0]
        store = encoder.store(loaders, self.bound, rank, training)
        for split, view in views:
            self.rows[split].append(store.rows(keys[split, view]))

    def _picture(self, split: str, view: int, index: int, draw: int) -> Tensor:
        pictures = self.data.picture_sets[split]
        if view == 0:
            return pictures.plain(index)
        with seeded(self.seed, "view", view, draw):
            return pictures[index][0]


def as_input(data: ImageData, pictures: list[Tensor], network: Network) -> Tensor:
    batch = torch.stack(pictures).to(network.head.weight.device)
    return data.on_after_batch_transfer((batch, None), 0)[0]
