"""Activation checkpointing and compilation, block by block.

Both replace a block's `forward` instead of wrapping the block, which would rename its weights.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from onward.engine.torch_internals import allow_recompilations


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Blocks of one shape share their code, so this starts sooner than compiling the whole."""
    # Static shapes: kernels for dynamic ones depend on which sizes came first, which a resume
    # changes. Each shape and mode of a block then counts as a recompilation.
    allow_recompilations(1024)
    for block in blocks:
        block.forward = partial(torch.compile(type(block).forward, dynamic=False), block)


def checkpoint_blocks(blocks: Iterable[nn.Module]) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for block in blocks:
        block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _spare_buffers(block)),
    )


@contextmanager
def _spare_buffers(block: nn.Module) -> Iterator[None]:
    """Give the second pass copies of the buffers, so that BatchNorm counts a batch once."""
    buffers = [(m, *named) for m in block.modules() for named in m.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
