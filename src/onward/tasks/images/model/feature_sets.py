"""Data sets that give cached rows while the prefix is frozen, and pictures from then on."""

import ctypes
from dataclasses import dataclass
from multiprocessing import RawValue
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onward.tasks.images.data.dataset import PictureSet


@dataclass(frozen=True)
class Rows:
    """One view of a split, as mapped parts of equal length (but for the last)."""

    parts: list[np.ndarray]

    def __getitem__(self, index: int) -> torch.Tensor:
        part, row = divmod(index, len(self.parts[0]))
        return torch.from_numpy(np.array(self.parts[part][row]))


class FeatureSet(Dataset[Any]):
    def __init__(self, pictures: PictureSet) -> None:
        self.pictures = pictures
        self.labels, self.describe, self.plain = pictures.labels, pictures.describe, pictures.plain

    def __len__(self) -> int:
        return len(self.pictures)


class TrainingFeatures(FeatureSet):
    """A picture's views take turns, epoch by epoch, until epoch `until`."""

    def __init__(
        self, pictures: PictureSet, views: list[Rows], until: float, uncached: Dataset[Any]
    ) -> None:
        super().__init__(pictures)
        self.views, self.until, self.uncached = views, until, uncached
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.pictures.set_epoch(epoch)

    def __getitem__(self, index: int) -> Any:
        if self.epoch >= self.until:
            return self.uncached[index]
        return self.views[(self.epoch + index) % len(self.views)][index], self.labels[index]


class ValidationFeatures(FeatureSet):
    def __init__(self, pictures: PictureSet, rows: Rows) -> None:
        super().__init__(pictures)
        self.rows = rows
        self.expired = RawValue(ctypes.c_bool, False)  # shared, so that loader workers see it

    def __getitem__(self, index: int) -> Any:
        if self.expired.value:
            return self.pictures[index]
        return self.rows[index], self.labels[index]
