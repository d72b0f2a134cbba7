"""Mixup and cutmix. Each picture is mixed with the one before it in the batch."""

import random

from torch import Tensor


def mix(pictures: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Return the mixed batch and the share, half or more, that each picture keeps of itself.

    Python's generator draws the share: the engine seeds it, and it needs no device sync.
    """
    use_cutmix = cutmix > 0 and (mixup == 0 or random.random() < 0.5)
    alpha = cutmix if use_cutmix else mixup
    kept = random.betavariate(alpha, alpha)
    kept = max(kept, 1 - kept)
    others = pictures.roll(1, dims=0)
    if not use_cutmix:
        return others.lerp(pictures, kept), kept
    height, width = pictures.shape[-2:]
    rows, columns = (int(side * (1 - kept) ** 0.5) for side in (height, width))
    top, left = random.randint(0, height - rows), random.randint(0, width - columns)
    box = (..., slice(top, top + rows), slice(left, left + columns))
    mixed = pictures.clone()
    mixed[box] = others[box]
    return mixed, 1 - rows * columns / (height * width)
