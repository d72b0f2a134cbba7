"""Quicker ways through a transformer on a CPU: other kernels, 8 bits, and fewer tokens."""

import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from onward.engine.hardware.devices import device_name
from onward.engine.torch_internals import int8_product, packed_int8

LARGEST_WEIGHT = 63  # AVX2 adds two products in 16 bits, so a weight may use only 7
LARGEST_INPUT = 255
FEWEST_TOKENS = 128  # with fewer, rearranging the weight costs more than the kernel saves


class OneDnnLinear(nn.Linear):
    """A linear layer that runs as a 1x1 convolution, which torch hands to oneDNN and not to MKL.

    The weights are the same, and the output is up to rounding. An export has a plain linear layer.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or not _suits_onednn(input):
            return super().forward(input)
        grid = input.reshape(len(input), 1, -1, self.in_features).movedim(-1, 1)
        output = nn.functional.conv2d(grid, self.weight[..., None, None], self.bias)
        return output.movedim(1, -1).reshape(*input.shape[:-1], -1)


PLAIN_LINEARS = (nn.Linear, OneDnnLinear)
"""Other subclasses may have their weight read past their `forward`."""


def use_onednn(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDnnLinear


@cache
def onednn_is_quicker() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. A timed choice would make runs differ."""
    is_wide = has_int8_kernels("cpu") and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and "AMD" in device_name("cpu")


def _suits_onednn(tokens: Tensor) -> bool:
    is_float = tokens.is_cpu and tokens.dtype == torch.float32 and tokens.ndim > 2
    is_large = is_float and tokens.shape[:-1].numel() >= FEWEST_TOKENS
    return is_large and onednn_is_quicker() and not torch.is_autocast_enabled("cpu")


def has_int8_kernels(device: str) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


class Int8Linear:
    """A linear layer's forward pass in 8 bits.

    Each token has a range of its own, so its output does not depend on the rest of the batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        weight = layer.weight.detach()
        self.steps = weight.abs().amax(1).clamp(min=1e-12) / LARGEST_WEIGHT
        self.packed = packed_int8((weight / self.steps[:, None]).round().to(torch.int8))
        rounded = (weight / self.steps[:, None]).round().sum(1) * self.steps
        bias = torch.zeros_like(rounded) if layer.bias is None else layer.bias.detach()
        self.offsets = torch.stack([rounded, bias])

    def __call__(self, inputs: Tensor) -> Tensor:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        low = tokens.amin(1, keepdim=True)
        step = (tokens.amax(1, keepdim=True) - low).clamp_(min=1e-12) / LARGEST_INPUT
        levels = (tokens - low).div_(step).add_(0.5).to(torch.int16).to(torch.uint8)
        outputs = int8_product(levels, self.packed, self.steps).mul_(step)
        outputs.addmm_(torch.cat([low, torch.ones_like(low)], dim=1), self.offsets)
        return outputs.view(*inputs.shape[:-1], -1)


def int8_forwards(blocks: Iterable[nn.Module]) -> dict[nn.Module, Int8Linear]:
    layers: Iterable[Any] = (layer for block in blocks for layer in block.modules())
    return {layer: Int8Linear(layer) for layer in layers if type(layer) in PLAIN_LINEARS}


@contextmanager
def with_forwards(forwards: dict[nn.Module, Int8Linear]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
            undo.callback(vars(layer).pop, "forward")
        yield


@contextmanager
def class_token_only(network: Any) -> Iterator[None]:
    """DINOv2's output is its class token, so its last block can leave out the other tokens.

    What is added to the class token is then added to all of them, and those are never read.
    """
    name, block = list(network.blocks().items())[-1]
    is_dinov2 = network.architecture["config"].get("model_type") == "dinov2"
    with ExitStack() as hooks:
        if is_dinov2 and name not in network.taps:
            attention = block.get_submodule("attention").modules()
            projection = [layer for layer in attention if isinstance(layer, nn.Linear)][-1]
            for layer in (projection, block.get_submodule("mlp")):
                hooks.enter_context(layer.register_forward_pre_hook(_first_token))
        yield


def _first_token(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0][:, :1], *args[1:])
