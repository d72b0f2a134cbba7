"""The data sets of uint8 images behind each split, and how their items become a float batch."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Sampler, default_collate

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.hardware.memory import free_bytes
from onward.engine.resume.batch_source import BatchSource
from onward.tasks.images.data import augment
from onward.tasks.images.data.augment import NONE, augment_packed, draw_batch, to_device
from onward.tasks.images.data.block_shuffle import BlockShuffle
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.listing import SPLITS, ImageRecord
from onward.tasks.images.data.records import Records, fingerprint
from onward.tasks.images.data.selection import Selection
from onward.tasks.images.objectives import Multiclass, Objective
from onward.tasks.images.preprocessing import Size, each_side, memory_format

IMAGES_A_COPY = 256
SCORING_BATCHES = 4  # without gradients, this many training batches take less memory than one


@dataclass(frozen=True)
class TrainTransform:
    """The augmentation, the user's transform and the progressive resizing of training images."""

    augmentation: augment.Augmentation = augment.NONE
    transform: Callable[[torch.Tensor], Any] | None = None
    grow_epochs: int = 0

    def size_at(self, epoch: int, size: Size) -> Size:
        """Half of `size` at first, and all of it from `grow_epochs` on."""
        if epoch >= self.grow_epochs:
            return size
        grown = 1 + epoch / self.grow_epochs
        return each_side(size, lambda side: min(side, max(32, 8 * round(side * grown / 16))))


class ImageDataset(Dataset[tuple[torch.Tensor, int]]):
    seed_each_sample = True  # so that augmentation is the same on any number of devices

    def __init__(
        self,
        images: Sequence[ImageRecord],
        classes: list[str],
        cache: ImageCache,
        train_transform: TrainTransform,
        objective: Objective | None = None,
        by_block: bool = False,
    ) -> None:
        """`by_block` says that it is read in the order of a BlockShuffle."""
        self.records, self.by_block = Records.of(images), by_block
        self.label_texts = self.records.labels()
        self.labels: Any = (objective or Multiclass(classes)).targets(self.label_texts)
        self.cache = cache
        self.train_transform = train_transform
        self.preprocessing = cache.reader.preprocessing
        self.size = self.preprocessing.size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        augmentation, transform = self.train_transform.augmentation, self.train_transform.transform
        if augmentation == augment.NONE:
            image = augment.resized(self.plain(index), self.size)
        else:
            pixels = self.pixels(index)
            params = augmentation.draw(pixels.shape[1], pixels.shape[0], self.size)
            image = augment.augment_image(pixels, params, self.size)
        return (_as_uint8(transform(image)) if transform else image), self.labels[index]

    def pixels(self, index: int) -> np.ndarray:
        """The whole image at working size, HWC."""
        return self.cache[self.records[index]]

    def plain(self, index: int) -> torch.Tensor:
        """The image as validation and prediction see it."""
        return self.preprocessing.fit_pixels(self.pixels(index))

    def describe(self, index: int) -> str:
        return self.cache.reader.store.describe(self.records[index].name)

    def read_ahead(self, indices: Iterable[int]) -> Iterator[Any]:
        """The Trainer takes a step of this before it asks for each of the samples."""
        return self.cache.read_ahead(map(self.records.__getitem__, indices), self.by_block)

    def decode(self, indices: Sequence[int]) -> None:
        """Into the cache, which is quicker than asking for them one by one."""
        self.cache.warm(self.records[np.array(indices, int)])

    def set_epoch(self, epoch: int) -> None:
        self.size = self.train_transform.size_at(epoch, self.preprocessing.size)


class WholeImage(NamedTuple):
    """An image that its device will augment."""

    pixels: np.ndarray
    params: augment.AugmentParams
    size: Size


class PackedImages(NamedTuple):
    """A batch of those: the arguments of `augment_packed`."""

    pixels: Tensor
    places: np.ndarray
    params: np.ndarray
    size: Size


class CachedRows(NamedTuple):
    """What the feature cache gives in place of an image, or of a batch of them."""

    rows: Tensor
    keys: Tensor
    """For each row: whether it is for training, its view, and its index in the split."""


class DeviceAugmentedSet(Dataset[tuple[WholeImage, int]]):
    """The parameters are drawn here, so that they depend on neither the batch nor the rank."""

    seed_each_sample = True

    def __init__(self, images: ImageDataset) -> None:
        self.images = images
        self.describe, self.set_epoch = images.describe, images.set_epoch

    def read_ahead(self, indices: Iterable[int]) -> Iterator[Any]:
        return self.images.read_ahead(indices)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[WholeImage, int]:
        pixels, size = self.images.pixels(index), self.images.size
        height, width, _ = pixels.shape
        params = self.images.train_transform.augmentation.draw(width, height, size)
        return WholeImage(pixels, params, size), self.images.labels[index]


class JoinedSet(ConcatDataset[Any]):
    seed_each_sample = True

    def __init__(self, first: ImageDataset, second: ImageDataset, augment_on_device: bool) -> None:
        self.plain_sets = first, second
        super().__init__(
            map(DeviceAugmentedSet, self.plain_sets) if augment_on_device else self.plain_sets
        )

    def describe(self, index: int) -> str:
        first, second = self.plain_sets
        return first.describe(index) if index < len(first) else second.describe(index - len(first))

    def set_epoch(self, epoch: int) -> None:
        for images in self.plain_sets:
            images.set_epoch(epoch)


class ResidentSet(BatchSource):
    """Holds whole images if they are augmented, and else the pixels that prediction sees."""

    def __init__(self, images: ImageDataset, device: torch.device) -> None:
        self.images, self.device = images, device
        self.describe, self.set_epoch = images.describe, images.set_epoch
        self.augmentation = images.train_transform.augmentation
        self.is_plain = self.augmentation == NONE
        shapes = (
            images.preprocessing.shape if self.is_plain else images.pixels(index).shape[:2]
            for index in range(len(images))
        )
        height, width = np.array(list(shapes), np.int64).reshape(-1, 2).T
        self.places, self.nbytes = _end_to_end(width, height), 3 * int((width * height).sum())

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        """From the host, for whatever looks at single samples, as the doctor does."""
        return self.images[index]

    def batch(self, indices: list[int], draws: np.ndarray) -> list[Tensor]:
        chosen, size = to_device(np.array(indices), self.device), self.images.size
        if self.is_plain and size == self.images.preprocessing.size:
            images = self._pixels.view(-1, *self.images.preprocessing.shape, 3)[chosen].movedim(
                -1, 1
            )
        else:
            places = self.places[indices]
            params = draw_batch(self.augmentation, places[:, 1], places[:, 2], draws, size)
            images = augment_packed(self._pixels, places, params, size)
        return [images, self._labels[chosen]]

    @cached_property
    def _labels(self) -> Tensor:
        return torch.as_tensor(self.images.labels).to(self.device)

    @cached_property
    def _pixels(self) -> Tensor:
        """Copied when first needed, which a run on cached features may never be."""
        pixels = self._allocate()
        for first in track(
            range(0, len(self), IMAGES_A_COPY), "Moving images to the device", unit="parts"
        ):
            indices = range(first, min(first + IMAGES_A_COPY, len(self)))
            part = torch.from_numpy(np.concatenate([self._rows(index) for index in indices]))
            pixels.narrow(0, self.places[first, 0], len(part)).copy_(part)
        return pixels

    def _rows(self, index: int) -> np.ndarray:
        if self.is_plain:
            return self.images.plain(index).movedim(0, -1).numpy().reshape(-1, 3)
        return self.images.pixels(index).reshape(-1, 3)

    def _allocate(self) -> Tensor:
        device = torch.empty(0, device=self.device).device  # with the index of this rank's own
        if self.nbytes > free_bytes(device, 1):
            torch.cuda.empty_cache()  # torch may hold memory that it no longer uses
        if self.nbytes > (free := free_bytes(device, 1)):
            raise UserError(
                f"{len(self)} images take {self.nbytes / 1e9:.2g} GB, and the "
                f"{self.device.type} has {max(free, 0) / 1e9:.2g} GB free.",
                "Free its memory, or add data.resident=false to read them batch by batch.",
            )
        return torch.empty(self.nbytes // 3, 3, dtype=torch.uint8, device=self.device)


class ImageSplits:
    """The images of a run, read and split. `splits["train"]` is a data set of (image, label)."""

    def __init__(
        self,
        selection: Selection,
        cache: ImageCache,
        train_transform: TrainTransform,
        objective: Objective | None = None,
        balanced: bool = False,
        augment_on_device: bool = False,
        device: str = "cpu",
        resident: bool = False,
        by_block: bool = False,
    ) -> None:
        self.selection, self.train_transform, self.balanced = selection, train_transform, balanced
        self.classes = selection.classes
        self.is_mirror_refused = False
        """The usual augmentation would have mirrored the images, and the labels forbid that."""
        self.objective = objective or Multiclass(self.classes)
        self.preprocessing = cache.reader.preprocessing
        self.image_sets: dict[str, ImageDataset] = {}
        for split in SPLITS:
            if (images := selection.of(split)) or split != "test":
                transform = train_transform if split == "train" else TrainTransform()
                self.image_sets[split] = ImageDataset(
                    images, self.classes, cache, transform, objective, by_block and split == "train"
                )
        self.datasets: dict[str, Dataset[Any]] = dict(self.image_sets)
        """What the loaders are made from. The feature cache replaces its entries."""
        if resident:
            on = torch.device(device)
            self.datasets = {s: ResidentSet(p, on) for s, p in self.image_sets.items()}
        elif augment_on_device:
            self.datasets["train"] = DeviceAugmentedSet(self.image_sets["train"])
        self.scoring_batches = SCORING_BATCHES if resident else 1
        """How many times larger a batch may be when it is only scored."""
        self.needs_workers, self._pins_memory = not resident, device == "cuda" and not resident
        self.from_cache: Callable[[CachedRows], Tensor] | None = None
        self._added: list[ImageDataset] = []
        self.train_count = len(self.image_sets["train"])
        self.class_counts = self.objective.counts(self.image_sets["train"].label_texts)

    def __getitem__(self, split: str) -> Any:
        return self.datasets[split]

    def __contains__(self, split: str) -> bool:
        return split in self.datasets

    def sample_weights(self) -> list[float]:
        """For each training image, a weight by which every class is drawn equally often."""
        parts = self.image_sets["train"], *self._added
        return self.objective.balancing_odds([text for one in parts for text in one.label_texts])

    def in_reading_order(self, sampler: Sampler[int]) -> Sampler[int]:
        """What a training sampler draws, in the order that `data.shuffle` asks for."""
        train = self.image_sets["train"]
        if not train.by_block or self._added:
            return sampler
        blocks = train.cache.reader.store.blocks(train.records.column("name"))
        return BlockShuffle(sampler, blocks, self.objective.strata(train.label_texts))

    def train_also_on(self, images: list[ImageRecord], cache: ImageCache) -> None:
        """Images from another source. No score, count or fit but the training loss has them."""
        added = ImageDataset(images, self.classes, cache, self.train_transform, self.objective)
        self._added, on_device = [added], isinstance(self["train"], DeviceAugmentedSet)
        self.datasets["train"] = JoinedSet(self.image_sets["train"], added, on_device)

    def loader_options(self, num_workers: int) -> dict[str, Any]:
        """Images on the device and cached features are read quicker without workers."""
        workers = num_workers if self.needs_workers else 0
        return {
            "collate_fn": collate,
            "num_workers": workers,
            "persistent_workers": workers > 0,
            "pin_memory": self._pins_memory,
        }

    def normalize(self, images: Tensor | PackedImages | CachedRows) -> Tensor:
        """A loader's images, once they are on the device, as the floats that a network takes."""
        if isinstance(images, CachedRows):
            assert self.from_cache
            return self.from_cache(images)
        if isinstance(images, PackedImages):
            images = augment_packed(*images)
        return self.preprocessing.normalize(images).contiguous(memory_format=memory_format())

    @property
    def fingerprint(self) -> str:
        """Equal for two of these only if they give the same training and validation items."""
        content = fingerprint([*self.selection.of("train"), *self.selection.of("val")])
        recipe = f"{content} {self.classes} {self.preprocessing} {self.train_transform}"
        return hashlib.sha256(recipe.encode()).hexdigest()[:32]

    def description(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "class_to_idx": {name: index for index, name in enumerate(self.classes)},
            "class_counts": self.class_counts,
            "counts": self.selection.counts(),
            **self.selection.group_counts(),
            "preprocessing": self.preprocessing.to_dict(),
            "fingerprint": self.selection.fingerprint,
            **self.objective.description(),
        }

    def summary(self) -> str:
        return self.selection.summary(self.objective)


def collate(items: list[tuple[Any, ...]]) -> list[Any]:
    images, *others = zip(*items, strict=True)
    if isinstance(images[0], WholeImage):
        batch: Any = _packed(images)
    elif isinstance(images[0], CachedRows):
        batch = default_collate(list(images))
    else:  # stacked in the order that their bytes already have, which is channels last
        batch = default_collate([image.movedim(0, -1) for image in images]).movedim(-1, 1)
    return [batch, *(default_collate(list(column)) for column in others)]


def _packed(images: tuple[WholeImage, ...]) -> PackedImages:
    pixels, params, sizes = zip(*images, strict=True)
    height, width = np.array([one.shape[:2] for one in pixels]).T
    rows = torch.from_numpy(np.concatenate([one.reshape(-1, 3) for one in pixels]))
    return PackedImages(rows, _end_to_end(width, height), np.array(params, float), sizes[0])


def _end_to_end(width: np.ndarray, height: np.ndarray) -> np.ndarray:
    """The first pixel, the width and the height of images that lie one after the other."""
    areas = width * height
    return np.stack([areas.cumsum() - areas, width, height], axis=1)


def _as_uint8(image: Any) -> torch.Tensor:
    if isinstance(image, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        return image
    raise UserError(
        f"data.transform returned {getattr(image, 'dtype', type(image).__name__)}, "
        "not a uint8 tensor or a PIL image.",
        "Remove ToTensor, ToDtype and Normalize from it: Onward normalises every batch itself.",
    )
