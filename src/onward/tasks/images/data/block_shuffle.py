"""An order that reads few blocks of the shards at a time, and still mixes the classes.

Each block is given a stretch of the epoch, over which its images are scattered. A block gets a
longer stretch the more it holds of any class, so shards that are sorted by class are mixed too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

OPEN_BLOCKS, OPEN_BLOCKS_A_CLASS = 8, 2
"""The fewest that are being read at any time."""


class BlockShuffle(Sampler[int]):
    """Yields what `sampler` draws, in another order."""

    def __init__(self, sampler: Any, blocks: np.ndarray, strata: list[str]) -> None:
        """For each sample, `blocks` has a number for where it is stored, and `strata` its class."""
        self.sampler = sampler
        numbers = {name: number for number, name in enumerate(dict.fromkeys(strata))}
        classes = np.fromiter(map(numbers.__getitem__, strata), np.int64, len(strata))
        self.blocks = np.unique(blocks, return_inverse=True)[1].astype(np.int32)
        self.sizes = np.bincount(self.blocks)
        pairs, counts = np.unique(
            self.blocks.astype(np.int64) * len(numbers) + classes, return_counts=True
        )
        block, own_class = np.divmod(pairs, len(numbers))
        # The share of an image's class that lies in its block, as the mean over that block.
        shares = np.bincount(block, counts * counts / np.bincount(classes)[own_class]) / self.sizes
        stretches = np.maximum(OPEN_BLOCKS * self.sizes / len(strata), OPEN_BLOCKS_A_CLASS * shares)
        self.stretches = stretches.clip(max=1)
        by_count = np.lexsort((counts, block))
        self.commonest = own_class[by_count[np.bincount(block).cumsum() - 1]]

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        drawn = np.fromiter(self.sampler, np.int64, len(self))
        blocks = self.blocks[drawn]
        times = self._starts()[blocks] + self.stretches[blocks] * _uniform(len(drawn))
        return iter(drawn[np.argsort(times % 1, kind="stable")].tolist())

    def _starts(self) -> np.ndarray:
        """The blocks of each class follow each other in a random order, once around the epoch."""
        order = np.lexsort((_uniform(len(self.sizes)), self.commonest))
        classes, sizes = self.commonest[order], self.sizes[order]
        totals = np.bincount(classes, sizes)
        middles = sizes.cumsum() - sizes / 2 - (totals.cumsum() - totals)[classes]
        starts = np.empty(len(order))
        starts[order] = middles / totals[classes] + _uniform(len(totals))[classes]
        return starts - self.stretches / 2


def _uniform(count: int) -> np.ndarray:
    return torch.rand(count, dtype=torch.float64).numpy()
