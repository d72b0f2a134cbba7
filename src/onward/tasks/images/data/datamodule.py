"""The LightningDataModule for pictures, and the data set of uint8 pictures behind each split."""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from onward.engine.errors import UserError
from onward.engine.resume.batch_source import BatchSource
from onward.engine.resume.position import batch_shares, micro_batch_size
from onward.tasks.images.data import augment
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.listing import SPLITS, Picture
from onward.tasks.images.data.manifest import fingerprint
from onward.tasks.images.data.resident import SCORING_BATCHES, ResidentSet
from onward.tasks.images.data.selection import Selection
from onward.tasks.images.memory_format import memory_format
from onward.tasks.images.objectives import Multiclass, Objective


@dataclass(frozen=True)
class TrainTransform:
    """The augmentation, the user's transform and the progressive resizing of training pictures."""

    augmentation: augment.Augmentation = augment.NONE
    transform: Callable[[torch.Tensor], Any] | None = None
    grow_epochs: int = 0

    def size_at(self, epoch: int, size: int) -> int:
        """Half of `size` at first, and all of it from `grow_epochs` on."""
        if epoch >= self.grow_epochs:
            return size
        return min(size, max(32, 8 * round(size * (1 + epoch / self.grow_epochs) / 16)))


class PictureSet(Dataset[tuple[torch.Tensor, int]]):
    seed_each_sample = True  # so that augmentation is the same on any number of devices

    def __init__(
        self,
        pictures: list[Picture],
        classes: list[str],
        cache: PictureCache,
        variation: TrainTransform,
        objective: Objective | None = None,
    ) -> None:
        self.label_texts = [picture.label for picture in pictures]
        self.labels: Any = (objective or Multiclass(classes)).targets(self.label_texts)
        self.slots = np.array([picture.slot for picture in pictures], dtype=np.int64)
        self.cache = cache
        self.variation = variation
        self.preprocessing = cache.reader.preprocessing
        self.size = self.preprocessing.size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        augmentation, transform = self.variation.augmentation, self.variation.transform
        if augmentation == augment.NONE:
            picture = augment.resized(self.plain(index), self.size)
        else:
            pixels = self.pixels(index)
            params = augmentation.draw(pixels.shape[1], pixels.shape[0])
            picture = augment.augment_picture(pixels, params, self.size)
        return (_as_uint8(transform(picture)) if transform else picture), self.labels[index]

    def pixels(self, index: int) -> np.ndarray:
        """The whole picture at working size, HWC."""
        return self.cache[self.slots[index]]

    def plain(self, index: int) -> torch.Tensor:
        """The picture as validation and prediction see it."""
        return self.preprocessing.fit_pixels(self.pixels(index))

    def describe(self, index: int) -> str:
        return self.cache.reader.store.describe(self.cache.names[self.slots[index]])

    def set_epoch(self, epoch: int) -> None:
        self.size = self.variation.size_at(epoch, self.preprocessing.size)


class DeviceAugmentedSet(Dataset[tuple[torch.Tensor, int, torch.Tensor]]):
    """A training set whose items carry their AugmentParams, for the device to apply.

    Drawing them here makes them a function of the sample, whatever the batch and the rank.
    """

    seed_each_sample = True

    def __init__(self, pictures: PictureSet) -> None:
        self.pictures = pictures
        self.describe = pictures.describe
        typical = pictures.cache.reader.typical
        self.side = pictures.preprocessing.working_side(typical.short_side)

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, torch.Tensor]:
        pixels = self.pictures.pixels(index)
        side = min(pixels.shape[:2])
        top, left = (random.randint(0, whole - side) for whole in pixels.shape[:2])
        square = torch.from_numpy(pixels[top : top + side, left : left + side].copy())
        params = self.pictures.variation.augmentation.draw(self.side, self.side)
        label = self.pictures.labels[index]
        return augment.resized(square.permute(2, 0, 1), self.side), label, torch.tensor(params)


def collate(items: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    """Stack pictures in the order that their bytes already have, which is channels last."""
    pictures, *rest = default_collate([(item[0].movedim(0, -1), *item[1:]) for item in items])
    return [pictures.movedim(-1, 1), *rest]


def _as_uint8(picture: Any) -> torch.Tensor:
    if isinstance(picture, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
    if isinstance(picture, torch.Tensor) and picture.dtype == torch.uint8:
        return picture
    raise UserError(
        f"data.transform returned {getattr(picture, 'dtype', type(picture).__name__)}, "
        "not a uint8 tensor or a PIL picture.",
        "Remove ToTensor, ToDtype and Normalize from it: Onward normalises every batch itself.",
    )


class ImageData(LightningDataModule):
    """Pictures stay uint8 until they are on the device. The module receives normalised floats.

    `batch_size` is that of one optimizer step. The loaders divide it among the processes and
    `accumulate_grad_batches`.
    """

    def __init__(
        self,
        selection: Selection,
        cache: PictureCache,
        variation: TrainTransform,
        batch_size: int,
        num_workers: int = 0,
        balanced: bool = False,
        augment_on_device: bool = False,
        pin_memory: bool = False,
        objective: Objective | None = None,
        resident_on: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.selection = selection
        self.classes = selection.classes
        self.objective = objective or Multiclass(self.classes)
        self.preprocessing = cache.reader.preprocessing
        self.variation = variation
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.balanced = balanced
        self.augment_on_device = augment_on_device
        self.pin_memory = pin_memory
        self.picture_sets: dict[str, PictureSet] = {}
        for split in SPLITS:
            if (pictures := selection.of(split)) or split != "test":
                transform = variation if split == "train" else TrainTransform()
                self.picture_sets[split] = PictureSet(
                    pictures, self.classes, cache, transform, objective
                )
        self.datasets: dict[str, Dataset[Any]] = dict(self.picture_sets)
        """What the loaders are made from. An entry may be replaced, by cached features say."""
        self.scoring_batch_size = batch_size
        if resident_on:
            self.datasets = {s: ResidentSet(p, resident_on) for s, p in self.picture_sets.items()}
            self.scoring_batch_size *= SCORING_BATCHES
        self.train_count = len(self.picture_sets["train"])
        self.class_counts = self.objective.counts(self.picture_sets["train"].label_texts)

    @property
    def fingerprint(self) -> str:
        """Equal for two data modules only if they give the same training and validation items."""
        content = fingerprint(self.selection.of("train") + self.selection.of("val"))
        recipe = f"{content} {self.classes} {self.preprocessing} {self.variation}"
        return hashlib.sha256(recipe.encode()).hexdigest()[:32]

    def description(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "class_to_idx": {name: index for index, name in enumerate(self.classes)},
            "class_counts": self.class_counts,
            "counts": self.selection.counts(),
            "preprocessing": self.preprocessing.to_dict(),
            "fingerprint": fingerprint(self.selection.pictures),
            **self.objective.description(),
        }

    def summary(self) -> str:
        counts = ", ".join(f"{n} {split}" for split, n in self.selection.counts().items() if n)
        origin = self.selection.origin and f"; labels from {self.selection.origin}"
        return f"{self.objective.summary()}; {counts}{origin}"

    def train_dataloader(self) -> DataLoader[Any]:
        dataset: Any = self.datasets["train"]
        if self.augment_on_device and isinstance(dataset, PictureSet):
            dataset = DeviceAugmentedSet(dataset)
        count = len(dataset) + -len(dataset) % self.batch_size  # so that every batch is whole
        sampler: Any = RandomSampler(dataset, num_samples=count)
        if self.balanced:
            weights = self.objective.balancing_odds(self.picture_sets["train"].label_texts)
            sampler = WeightedRandomSampler(weights, count)
        size = micro_batch_size(self.batch_size, batch_shares(self.trainer))
        return self._loader(dataset, size, sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.datasets["val"])

    def test_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._loader(self.datasets["test"]) if "test" in self.datasets else []

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        pictures, labels, *params = batch
        if pictures.dtype != torch.uint8:
            return batch
        if params:
            epoch = self.trainer.current_epoch if self.trainer else self.variation.grow_epochs
            size = self.variation.size_at(epoch, self.preprocessing.size)
            pictures = augment.augment_batch(pictures, params[0].float(), size)
        pictures = self.preprocessing.normalize(pictures)
        return pictures.contiguous(memory_format=memory_format()), labels

    def _loader(self, dataset: Dataset[Any], size: int = 0, sampler: Any = None) -> DataLoader[Any]:
        is_resident = isinstance(dataset, BatchSource)
        scoring = self.scoring_batch_size if is_resident else self.batch_size
        size = size or max(1, scoring // batch_shares(self.trainer))
        if is_resident:  # no worker could reach the device's memory
            return DataLoader(dataset, size, sampler=sampler)
        return DataLoader(
            dataset,
            size,
            sampler=sampler,
            collate_fn=collate if isinstance(dataset, PictureSet | DeviceAugmentedSet) else None,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=self.pin_memory,
        )
