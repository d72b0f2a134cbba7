"""A module's forward and backward pass, recorded once and then replayed without its Python."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.engine.resume.seeding import RandomState, seed_all

Capture = Callable[[Callable[..., Tensor], tuple[Tensor, ...]], Callable[..., Tensor]]
"""Takes a function of tensors and the tensors to record it on. Gives its replay."""


class NotReplayable(Exception):
    """A replay would not compute what the module does."""


def as_cuda_graphs(function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Any:
    options: dict[str, Any] = {"allow_unused_input": True}
    if "capture_error_mode" in inspect.signature(torch.cuda.make_graphed_callables).parameters:
        options["capture_error_mode"] = "thread_local"  # loaders and NCCL have threads of their own
    return torch.cuda.make_graphed_callables(function, arguments, **options)


class Passes:
    """For inputs like `example`, and the parameters that train now. Making it changes no state.

    It is checked against eager passes, bit for bit. So a run does not depend on when it captured.
    """

    def __init__(self, module: nn.Module, example: Tensor, capture: Capture) -> None:
        self._module, self._device = module, example.device
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._names, self._parameters = list(trainable), list(trainable.values())
        kind = self._device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A recording that had kept its example would differ on the second.
        trials = example.clone(), example.roll(1, -1)
        with torch.autocast(kind, enabled=False):  # as in a real backward pass
            with self._undone(), torch.autocast(*self._autocast, cache_enabled=False):
                module(example)  # a first pass may compile, or fill a layer's own cache
            expected = [self._trial(self._eager, x, seed) for seed, x in enumerate(trials)]
            # Twins share the weights' memory but not their autograd nodes, which DDP has hooked.
            twins = [nn.Parameter(parameter.detach()) for parameter in self._parameters]
            with self._undone():
                self._replay = capture(self._with_weights, (example.clone(), *twins))
            found = [self._trial(self, x, seed) for seed, x in enumerate(trials)]
        for eager, replayed in zip(expected, found, strict=True):
            for name, tensor in eager.items():
                if not _is_same(tensor, replayed[name]):
                    raise NotReplayable(f"{name} differs between a replay and an eager pass")

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._replay(inputs, *self._parameters).clone()  # the next replay overwrites it

    def _with_weights(self, inputs: Tensor, *weights: Tensor) -> Tensor:
        with torch.autocast(*self._autocast, cache_enabled=False):
            named = dict(zip(self._names, weights, strict=True))
            output: Tensor = torch.func.functional_call(self._module, named, (inputs,))
        return output

    def _eager(self, inputs: Tensor) -> Tensor:
        """Finds what a recording would leave out, before a capture can fail half way."""
        before, draws = _attributes(self._module), _host_draws(self._device)
        with torch.autocast(*self._autocast), _refusing_to_wait(self._device):
            output = self._module(inputs)
        torch.clear_autocast_cache()
        if not (isinstance(output, Tensor) and output.requires_grad):
            raise NotReplayable("forward does not return one tensor with a gradient")
        if draws != _host_draws(self._device):
            raise NotReplayable("forward draws random numbers on the host")
        for name, value in _attributes(self._module).items():
            if value is not before.get(name) and not _is_same_number(value, before.get(name)):
                raise NotReplayable(f"forward sets the attribute {name}")
        return output

    def _trial(self, forward: Callable[[Tensor], Tensor], x: Tensor, seed: int) -> dict[str, Any]:
        with self._undone():
            seed_all("capture", seed)
            output = forward(x)
            slopes = torch.randn_like(output) / output.numel()
            gradients = torch.autograd.grad(output, self._parameters, slopes, allow_unused=True)
            results = {"the output": output.detach(), **dict(self._module.named_buffers())}
            results |= {
                f"the gradient of {n}": g for n, g in zip(self._names, gradients, strict=True)
            }
            return {name: t if t is None else t.clone() for name, t in results.items()}

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Trial passes are real: they move BatchNorm's statistics and the generators."""
        buffers = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
        with ExitStack() as undo:
            undo.callback(RandomState.now().restore)
            if self._device.type == "cuda":
                undo.enter_context(torch.random.fork_rng([self._device]))
            try:
                yield
            finally:
                for buffer, value in buffers:
                    buffer.detach().copy_(value)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in (*vars(layer).items(), *layer.named_buffers(recurse=False))
        if isinstance(value, Tensor | int | float)
    }


def _host_draws(device: torch.device) -> tuple[Any, ...]:
    """Differs after any draw that the device does not make itself."""
    _, keys, *position = np.random.get_state()
    tensors = b"" if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(keys).tobytes(), position, tensors


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    """Makes an error of `.item()` and whatever else needs a result on the host."""
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield


def _is_same_number(one: Any, other: Any) -> bool:
    return isinstance(one, int | float) and isinstance(other, int | float) and one == other


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return bool(torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all())
