"""One split as a map-style data set of uint8 pictures."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate

from onward.engine.errors import UserError
from onward.tasks.images.data.augment import NONE, Augmentation, augment_picture, resized
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.listing import Picture


@dataclass(frozen=True)
class TrainTransform:
    """The augmentation, the user's transform and the progressive resizing of training pictures."""

    augmentation: Augmentation = NONE
    transform: Callable[[torch.Tensor], Any] | None = None
    grow_epochs: int = 0

    def size_at(self, epoch: int, size: int) -> int:
        """Half of `size` at first, and all of it from `grow_epochs` on."""
        if epoch >= self.grow_epochs:
            return size
        return min(size, max(32, 8 * round(size * (1 + epoch / self.grow_epochs) / 16)))


class PictureSet(Dataset[tuple[torch.Tensor, int]]):
    def __init__(
        self,
        pictures: list[Picture],
        classes: list[str],
        cache: PictureCache,
        variation: TrainTransform,
    ) -> None:
        number = {name: index for index, name in enumerate(classes)}
        self.labels = [number[picture.label] for picture in pictures]
        self.slots = np.array([picture.slot for picture in pictures], dtype=np.int64)
        self.cache = cache
        self.variation = variation
        self.preprocessing = cache.reader.preprocessing
        self.size = self.preprocessing.size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        augmentation, transform = self.variation.augmentation, self.variation.transform
        if augmentation == NONE:
            picture = resized(self.plain(index), self.size)
        else:
            pixels = self.pixels(index)
            params = augmentation.draw(pixels.shape[1], pixels.shape[0])
            picture = augment_picture(pixels, params, self.size)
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
        return resized(square.permute(2, 0, 1), self.side), label, torch.tensor(params)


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
