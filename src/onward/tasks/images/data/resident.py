"""A split whose decoded pictures stay on the device, where its batches are made."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.hardware.memory import free_bytes
from onward.engine.resume.batch_source import BatchSource
from onward.tasks.images.data.augment import NONE
from onward.tasks.images.data.batch_augment import augment_packed, draw_batch, to_device

if TYPE_CHECKING:
    from onward.tasks.images.data.datamodule import PictureSet

PICTURES_A_COPY = 256
SCORING_BATCHES = 4  # without gradients, this many training batches take less memory than one


class ResidentSet(BatchSource):
    """Holds whole pictures if they are augmented, and else the squares that prediction sees."""

    def __init__(self, pictures: "PictureSet", device: torch.device) -> None:
        self.pictures, self.device = pictures, device
        self.describe, self.set_epoch = pictures.describe, pictures.set_epoch
        self.augmentation = pictures.variation.augmentation
        self.is_plain = self.augmentation == NONE
        stored = pictures.cache.index[pictures.slots]
        width, height = np.array([stored["width"], stored["height"]], np.int64)
        if self.is_plain:
            width = height = np.full_like(width, pictures.preprocessing.size)
        areas = width * height
        self.places = np.stack([areas.cumsum() - areas, width, height], axis=1)
        self.nbytes = 3 * int(areas.sum())

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Any:
        """From the host, for whatever looks at single samples, as the doctor does."""
        return self.pictures[index]

    def batch(self, indices: list[int], draws: np.ndarray) -> list[Tensor]:
        chosen, size = to_device(np.array(indices), self.device), self.pictures.size
        if self.is_plain and size == self.pictures.preprocessing.size:
            pictures = self._pixels.view(-1, size, size, 3)[chosen].movedim(-1, 1)
        else:
            places = self.places[indices]
            params = draw_batch(self.augmentation, places[:, 1], places[:, 2], draws)
            pictures = augment_packed(self._pixels, places, params, size)
        return [pictures, self._labels[chosen]]

    @cached_property
    def _labels(self) -> Tensor:
        return torch.as_tensor(self.pictures.labels).to(self.device)

    @cached_property
    def _pixels(self) -> Tensor:
        """Copied when first needed, which a run on cached features may never be."""
        pixels = self._allocate()
        for first in track(range(0, len(self), PICTURES_A_COPY), "Moving pictures to the device"):
            indices = range(first, min(first + PICTURES_A_COPY, len(self)))
            part = torch.from_numpy(np.concatenate([self._rows(index) for index in indices]))
            pixels.narrow(0, self.places[first, 0], len(part)).copy_(part)
        return pixels

    def _rows(self, index: int) -> np.ndarray:
        if self.is_plain:
            return self.pictures.plain(index).movedim(0, -1).numpy().reshape(-1, 3)
        return self.pictures.pixels(index).reshape(-1, 3)

    def _allocate(self) -> Tensor:
        device = torch.empty(0, device=self.device).device  # with the index of this rank's own
        if self.nbytes > free_bytes(device, 1):
            torch.cuda.empty_cache()  # torch may hold memory that it no longer uses
        if self.nbytes > (free := free_bytes(device, 1)):
            raise UserError(
                f"{len(self)} pictures take {self.nbytes / 1e9:.2g} GB, and the "
                f"{self.device.type} has {max(free, 0) / 1e9:.2g} GB free.",
                "Free its memory, or add data.resident=false to read them batch by batch.",
            )
        return torch.empty(self.nbytes // 3, 3, dtype=torch.uint8, device=self.device)
