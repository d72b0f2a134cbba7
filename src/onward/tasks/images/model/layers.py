"""Dividing any backbone into layers, from its structure alone, and choosing how its blocks run.

Compiling and activation checkpointing replace a block's `forward`. Wrapping the block would rename
its weights.
"""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onward.engine.errors import import_extra
from onward.engine.torch_internals import allow_recompilations
from onward.tasks.images.model.cpu_kernels import PLAIN_LINEARS

STEM = "stem"
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
FEWEST_BLOCKS = 8  # fewer repeated parts than this are stages, with the real blocks inside

Named = tuple[str, nn.Module]
DOWN, UP, BASE = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer."


@dataclass
class Layer:
    """A block with whatever follows it up to the next block; or the stem, which precedes them."""

    name: str
    modules: list[nn.Module] = field(default_factory=list)

    def parameters(self) -> list[nn.Parameter]:
        return [p for module in self.modules for p in module.parameters(recurse=False)]


def find_blocks(backbone: nn.Module) -> dict[str, nn.Module]:
    """The repeated parts by name, first to last: residual blocks, transformer layers..."""
    blocks = list(_repeated("", backbone))
    if len(blocks) < FEWEST_BLOCKS:
        blocks = [inner for block in blocks for inner in list(_repeated(*block)) or [block]]
    plain_layers = (nn.Conv2d, nn.Linear)  # all that a network like VGG has
    named = backbone.named_modules()
    return dict(blocks) or {name: part for name, part in named if isinstance(part, plain_layers)}


def divide(backbone: nn.Module) -> list[Layer]:
    """Put every module into exactly one layer. The stem comes first, and may be empty."""
    blocks = find_blocks(backbone)
    layers = [Layer(STEM)]
    for name, module in backbone.named_modules():
        if name in blocks:
            layers.append(Layer(name))
        layers[-1].modules.append(module)
    return layers


def _repeated(name: str, module: nn.Module) -> Iterator[Named]:
    """The outermost members of containers that are themselves built of weighted parts."""
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if not _is_composite(child):
            continue
        holds_blocks = type(child) in CONTAINERS and any(map(_is_composite, child.children()))
        if isinstance(module, CONTAINERS) and not holds_blocks:
            yield path, child
        else:
            yield from _repeated(path, child)


def _is_composite(module: nn.Module) -> bool:
    return any(p.ndim > 1 for child in module.children() for p in child.parameters())


def weight_size(backbone: nn.Module) -> float:
    """The root mean square of a typical layer's weights."""
    sizes = [p.detach().float().square().mean().sqrt() for p in backbone.parameters() if p.ndim > 1]
    return float(torch.stack(sizes).median())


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


def add_adapters(backbone: nn.Module, rank: int, alpha: float) -> None:
    """Adapt each plain linear and convolutional layer of the blocks, and freeze all else."""
    peft = import_extra("peft", "peft", "finetune=lora")
    targets = [
        name
        for prefix, block in find_blocks(backbone).items()
        for name, layer in block.named_modules(prefix=prefix)
        # Subclasses pad in their own way, or have their weight read past their forward.
        if type(layer) in PLAIN_LINEARS or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    peft.inject_adapter_in_model(config, backbone)


def merge_adapters(state: dict[str, Tensor], rank: int, alpha: float) -> dict[str, Tensor]:
    """The state dict of the unadapted network that computes the same.

    Merged weights have 32 bits at least, as half precision would round an adapter's share away.
    """
    merged = {k.replace(BASE, "."): v for k, v in state.items() if not k.endswith((DOWN, UP))}
    for layer in [key.removesuffix(DOWN) for key in state if key.endswith(DOWN)]:
        weight = merged[f"{layer}.weight"]
        wide = torch.promote_types(weight.dtype, torch.float32)
        delta = state[layer + UP].flatten(1).to(wide) @ state[layer + DOWN].flatten(1).to(wide)
        merged[f"{layer}.weight"] = weight + delta.reshape(weight.shape) * (alpha / rank)
    return merged


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def compile_obstacle(device: str) -> tuple[str, str] | None:
    """What torch.compile lacks here, and how to get it. It would fail deep in the first step."""
    if not compiler():
        return "a C++ compiler", "Install one, or name it in CXX."
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        return str(header), "Install Python's headers (python3-dev or python3-devel)."
    if device == "cuda" and not importlib.util.find_spec("triton"):
        return "the package triton", "Install it with pip."
    return None


def with_channels_last(hidden: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A block's output for images of this size. Its grid is the two axes in their proportion."""
    if hidden.ndim != 4:
        return hidden
    _, first, middle, last = hidden.shape
    if height == width:
        is_first = middle == last
    else:
        is_first = (
            abs(middle * width - last * height) * first
            <= abs(first * width - middle * height) * middle
        )
    return hidden.permute(0, 2, 3, 1) if is_first else hidden
