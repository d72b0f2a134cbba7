"""Seeds derived from the run's position, so that no generator state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.engine import console


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def seed_host(*keys: int | str) -> None:
    """Seed Python, NumPy and torch's CPU generator. Cheap enough to do for every sample."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed((seed >> 31) % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(*keys: int | str) -> None:
    """Seed this process's accelerator too."""
    seed_host(*keys)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derive_seed(*keys))
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(derive_seed(*keys))


def seed_set_by_user() -> int | None:
    """torch's seed, unless Onward set it last. Ours have 63 bits, and `seed_everything`'s 32."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None


class RandomState(NamedTuple):
    """Of the host's generators."""

    python: Any
    numpy: Any
    tensors: torch.Tensor

    @classmethod
    def now(cls) -> "RandomState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.tensors)


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Seed the host's generators for a while, then put them back as they were."""
    before = RandomState.now()
    seed_host(*keys)
    try:
        yield
    finally:
        before.restore()


@contextmanager
def keeping_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Give a script its generators back. One that has set no seed gets one meanwhile.

    So a split that `setup` makes is the same on every rank, after a resume and for a test.
    """
    if console.owns_process:
        yield
        return
    before = RandomState.now()
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        if seed_set_by_user() is None:
            seed_all(seed, "setup of a script")
        try:
            yield
        finally:
            before.restore()
