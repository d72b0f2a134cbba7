"""Keeping what a faulty step began with, when the host only learns of the fault later."""

from collections.abc import Hashable
from itertools import count
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


class Keeper:
    """Copies that follow training from step to step, until a flag on the device freezes them."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self.frozen = torch.zeros((), dtype=torch.bool, device=device)
        # As they lie in memory, so that channels-last ones need no reordering.
        self._weights = [weight.as_strided((weight.numel(),), (1,)) for weight in weights]
        self._kept_weights = torch.cat(self._weights)
        self._batches: dict[Hashable, Tensor] = {}

    def keep_batch(self, batch: Any, slot: int) -> Any:
        places = count()
        return apply_to_collection(batch, Tensor, lambda t: self._keep(t, (slot, next(places))))

    def end_step(self, is_sound: Tensor) -> None:
        self.frozen |= ~is_sound
        kept = self._kept_weights
        torch.where(self.frozen, kept, torch.cat(self._weights), out=kept)

    def forget_batches(self) -> None:
        self._batches.clear()

    def put_weights_back(self) -> None:
        sizes = [len(weight) for weight in self._weights]
        for weight, kept in zip(self._weights, self._kept_weights.split(sizes), strict=True):
            weight.copy_(kept)

    def _keep(self, tensor: Tensor, place: Hashable) -> Tensor:
        if tensor.device != self.frozen.device or tensor.layout != torch.strided:
            return tensor
        key = (place, tensor.shape, tensor.dtype)
        if (kept := self._batches.get(key)) is None:
            return self._batches.setdefault(key, tensor.detach().clone())
        return torch.where(self.frozen, kept, tensor.detach(), out=kept)
