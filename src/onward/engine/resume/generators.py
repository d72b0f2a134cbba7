"""The random generators in a user's loader, sampler or data set, or in its transforms.

A worker has its own copy of each, so they are seeded from the run's position like the global ones.
The seed that the user gave each goes into that. So generators that differed still differ, and equal
ones, such as an image's and its mask's, stay equal.
"""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule

from onward.engine.attributes import GENERATORS, reachable
from onward.engine.resume.seeding import derive_seed

Seeds = dict[str, int | str]
_first_sight: dict[int, tuple[Any, int, bool]] = {}
"""By id: the generator, its fingerprint before Onward seeded it, and whether the user had."""


def own_seeds(generators: Mapping[str, Any]) -> Seeds:
    """By path. One that the system seeded gets a name, which is the same in every launch."""
    seeds: Seeds = {}
    names: dict[int, str] = {}
    for name, generator in generators.items():
        if id(generator) not in _first_sight:
            _first_sight[id(generator)] = generator, _fingerprint(generator), _was_seeded(generator)
        _, fingerprint, was_seeded = _first_sight[id(generator)]
        seeds[name] = fingerprint if was_seeded else names.setdefault(fingerprint, name)
    return seeds


def reseed_generators(
    generators: Mapping[str, Any], own: Mapping[str, int | str], *keys: int | str
) -> None:
    for name, generator in generators.items():
        seed_generator(generator, *keys, own.get(name, name))


def seed_generator(generator: Any, *keys: int | str) -> None:
    seed = derive_seed(*keys)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def generators_of(*holders: object) -> dict[str, Any]:
    """At any depth, by path. A module that they refer to keeps its generators to itself."""
    roots = {str(place): holder for place, holder in enumerate(holders)}
    found = reachable(roots, lambda value: isinstance(value, LightningModule | LightningDataModule))
    return {path.removeprefix("0."): one for path, one, _ in found if is_generator(one)}


def is_generator(value: Any) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def _fingerprint(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return derive_seed(type(generator).__name__, repr(copy.deepcopy(generator).random()))


def _was_seeded(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        return True  # its default seed is a constant
    if isinstance(generator, random.Random):
        *state, place = generator.getstate()[1]
        is_used = place < len(state)  # then it is too late to tell
        return is_used or _has_short_key(np.array(state, np.uint32))
    entropy = getattr(np.random.default_rng(generator).bit_generator.seed_seq, "entropy", None)
    return not (isinstance(entropy, int) and entropy.bit_length() > 96)  # the system gives 128 bits


def _has_short_key(state: np.ndarray) -> bool:
    """`random.Random` forgets its seed, so the Mersenne Twister's `init_by_array` is undone.

    The words of a user's seed repeat, and the 624 that the system gives do not.
    """

    def mixed(words: np.ndarray, factor: int) -> np.ndarray:
        return (words[:-1] ^ words[:-1] >> 30) * np.uint32(factor)

    start: Any = np.random.RandomState(19650218).get_state()
    keyed = (state[1:] + np.arange(1, 624, dtype=np.uint32)) ^ mixed(state, 1566083941)
    return len(set(keyed[1:] - (start[1][2:] ^ mixed(keyed, 1664525)))) < 100
