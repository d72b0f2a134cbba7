"""Cutting a model up with FSDP2, and passing between its sharded tensors and whole ones."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.errors import UserError, argument

LARGE_LAYER = 2**20  # a single layer with this many weights is sharded on its own


class Root(nn.Module):
    """Lightning sends each step through a wrapper's `forward`, which is where FSDP gathers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def shard(module: LightningModule, ranks: int) -> Root:
    """In place. Names stay as they are, and so do the keys of a checkpoint."""
    _refuse_unshardable(module)
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()  # FSDP takes no channels-last weights
        torch.distributed.broadcast(parameter.data, src=0)
    mesh, root = init_device_mesh(module.device.type, (ranks,)), Root(module)
    for unit in (*units(module), root):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return root


def units(model: nn.Module) -> list[nn.Module]:
    """The blocks that are gathered one at a time. Tied weights are left to the root."""
    uses = _uses(model)
    return [
        block
        for block in _blocks(model)
        if all(uses[parameter] == count for parameter, count in _uses(block).items())
    ]


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(model_tensor: Any, value: Any) -> Any:
    """This rank's part of a whole `value`, if it has the shape of a sharded `model_tensor`."""
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (is_whole and isinstance(model_tensor, DTensor) and value.shape == model_tensor.shape):
        return value
    mesh, placements = model_tensor.device_mesh, model_tensor.placements
    return distribute_tensor(value.contiguous(), mesh, placements, src_data_rank=None)


def gathered(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """With whole tensors, one at a time on the device. Only a rank that will write keeps them."""

    def gather(_: str, tensor: Tensor) -> Tensor | None:
        full = whole(tensor)
        return full.cpu() if keep else None

    return map_tensors(checkpoint, gather)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences, where networks keep their repeated parts."""
    for child in module.children():
        size = sum(parameter.numel() for parameter in child.parameters())
        is_block = _is_list(module) and not _is_list(child) and not isinstance(child, nn.ModuleDict)
        if is_block and size >= (1 if list(child.children()) else LARGE_LAYER):
            yield child
        else:
            yield from _blocks(child)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _refuse_unshardable(module: LightningModule) -> None:
    if not module.automatic_optimization:
        raise UserError(
            "FSDP cannot train a module with manual optimization: it needs the loss returned.",
            f"Use {argument('strategy', 'ddp')}.",
        )
    if scalars := [name for name, parameter in module.named_parameters() if parameter.ndim == 0]:
        raise UserError(
            f"FSDP cannot shard {scalars[0]}, a parameter with no dimensions.",
            f"Give it the shape (1,), or use {argument('strategy', 'ddp')}.",
        )
