"""The LightningDataModule for pictures."""

import hashlib
from collections import Counter
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from onward.tasks.images.data.augment import augment_batch
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.dataset import DeviceAugmentedSet, PictureSet, TrainTransform, collate
from onward.tasks.images.data.listing import SPLITS
from onward.tasks.images.data.manifest import fingerprint
from onward.tasks.images.data.selection import Selection


class ImageData(LightningDataModule):
    """Pictures stay uint8 until they are on the device. The module receives normalised floats."""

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
    ) -> None:
        super().__init__()
        self.selection = selection
        self.classes = selection.classes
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
                self.picture_sets[split] = PictureSet(pictures, self.classes, cache, transform)
        self.datasets: dict[str, Dataset[Any]] = dict(self.picture_sets)
        """What the loaders are made from. An entry may be replaced, by cached features say."""
        counts = Counter(self.picture_sets["train"].labels)
        self.class_counts = [counts[label] for label in range(len(self.classes))]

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
        }

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.datasets["train"]
        if self.augment_on_device and isinstance(dataset, PictureSet):
            dataset = DeviceAugmentedSet(dataset)
        if not self.balanced:
            return self._loader(dataset, shuffle=True)
        weights = [1 / self.class_counts[label] for label in self.picture_sets["train"].labels]
        return self._loader(dataset, sampler=WeightedRandomSampler(weights, len(weights)))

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
            pictures = augment_batch(pictures, params[0].float(), size)
        pictures = self.preprocessing.normalize(pictures)
        return pictures.contiguous(memory_format=torch.channels_last), labels

    def _loader(self, dataset: Dataset[Any], **order: Any) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            self.batch_size,
            collate_fn=collate if isinstance(dataset, PictureSet | DeviceAugmentedSet) else None,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=self.pin_memory,
            **order,
        )
