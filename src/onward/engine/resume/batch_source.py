"""Data sets that make a whole batch at once, with each sample's randomness given to them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from onward.engine.resume.seeding import derive_seed

DRAWS = 16
"""Random numbers for each sample. Changing it changes every run that has a BatchSource."""
WORDS_A_COUNT = 4  # that Philox makes for each value of its counter


class BatchSource(Dataset[Any], ABC):
    """The engine asks it for batches, in place of `__getitem__` and the loader's `collate_fn`.

    The order, the batch size and the sampler are still those of its DataLoader.
    """

    @abstractmethod
    def batch(self, indices: list[int], draws: np.ndarray) -> Any:
        """`draws` has a row of numbers in [0, 1) for each sample. Use no other randomness."""


def draws_at(first_slot: int, count: int, *keys: int | str) -> np.ndarray:
    """A row for each of `count` slots. It depends only on the keys and on its own slot."""
    generator = np.random.Philox(derive_seed(*keys), first_slot * DRAWS // WORDS_A_COUNT)
    # NumPy keeps the raw stream the same in every version, but not its conversion to floats.
    return (generator.random_raw((count, DRAWS)) >> np.uint64(11)) * 2.0**-53
