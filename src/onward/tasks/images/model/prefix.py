"""Cutting a network in two, after its frozen layers, with no knowledge of its `forward`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onward.tasks.images.model.network import Network


@dataclass(frozen=True)
class FrozenPrefix:
    """`start` runs the layers before the cut, giving one flat row a picture. `finish` the rest."""

    width: int
    block: str | None = None
    """The first block that trains. With none, the cut is just before the head."""
    shape: tuple[int, ...] = ()
    channels_last: bool = False
    taps: tuple[str, ...] = ()

    def start(self, network: Network, pictures: Tensor) -> Tensor:
        if self.block is None:
            return network.features(pictures)
        hidden, tapped = _run_until(network, self.block, pictures)
        return torch.cat([*tapped.values(), hidden.flatten(1)], dim=1)

    def finish(self, network: Network, rows: Tensor) -> Tensor:
        """Send one blank picture up to the cut, and there exchange it for the whole batch."""
        if self.block is None:
            return rows
        widths = network.widths[: len(self.taps)]
        *tapped, flat = rows.split([*widths, self.width - sum(widths)], dim=1)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        hidden = flat.unflatten(1, self.shape).clone(memory_format=layout)

        def exchange(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            network.tapped.update(zip(self.taps, tapped, strict=True))
            return (hidden, *args[1:])

        size = network.architecture["image_size"]
        with network.backbone.get_submodule(self.block).register_forward_pre_hook(exchange):
            return network.features(rows.new_zeros(1, 3, size, size))


def cut_before(network: Network, block: str | None) -> FrozenPrefix | None:
    """The prefix before `block`, or None if the two halves do not compute what the whole does.

    That happens if a skip connection bypasses the block, or an earlier layer trains.
    """
    if block is None:
        return FrozenPrefix(network.head.in_features)
    size = network.architecture["image_size"]
    pictures = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    training = network.training
    try:
        hidden, tapped = _run_until(network.eval(), block, pictures)
        width = hidden[0].numel() + sum(tap.shape[1] for tap in tapped.values())
        channels_last = hidden.is_contiguous(memory_format=torch.channels_last)
        prefix = FrozenPrefix(width, block, tuple(hidden.shape[1:]), channels_last, tuple(tapped))
        rows = prefix.start(network, pictures)
        whole, halves = network.features(pictures), prefix.finish(network, rows)
        same = whole.shape == halves.shape and (whole - halves).norm() <= 1e-4 * whole.norm()
        return prefix if same and not rows.requires_grad else None
    except (RuntimeError, LookupError, AttributeError, TypeError, ValueError):
        return None  # such a block takes something else than one batch-first tensor
    finally:
        network.tapped.clear()
        network.train(training)


class _AtCut(Exception):
    """Ends the forward pass at the cut."""


def _run_until(network: Network, block: str, pictures: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The input of `block`, and the taps before it."""
    inputs: list[Tensor] = []

    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        inputs.append(args[0])
        raise _AtCut

    with network.backbone.get_submodule(block).register_forward_pre_hook(stop), suppress(_AtCut):
        network.features(pictures)
    reached = [tap for tap in network.taps if tap in network.tapped]
    return inputs[0], {tap: network.tapped.pop(tap) for tap in reached}
