"""A data set that gives cached rows while the prefix is frozen, and pictures from then on."""

from dataclasses import dataclass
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
    """A picture's views take turns, epoch by epoch. From epoch `until` on, `uncached` serves."""

    def __init__(
        self, pictures: PictureSet, views: list[Rows], until: float, uncached: Dataset[Any]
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
