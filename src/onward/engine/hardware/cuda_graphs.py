"""`cuda_graph=true`: a module's forward and backward pass are recorded once, and then replayed."""

import inspect
import logging
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from onward.engine.hardware.strategies import ResumableFSDP
from onward.engine.resume.seeding import RandomState, seed_all

Capture = Callable[[Callable[..., Tensor], tuple[Tensor, ...]], Callable[..., Tensor]]
"""Takes a function of tensors and the tensors to record it on. Gives its replay."""
log = logging.getLogger(__name__)
KEPT = 2  # a full batch and an epoch's last; each holds the memory of a step
MOST_CAPTURES_AN_EPOCH = 3


class NotReplayable(Exception):
    """A replay would not compute what the module does."""


@runtime_checkable
class StandsIn(Protocol):
    """A tensor that stands in for another, as a batch with cached features does."""

    def for_replay(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The plain tensor that a recording reads, and how to make such a stand-in from one."""


def as_cuda_graphs(function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Any:
    options: dict[str, Any] = {"allow_unused_input": True}
    if "capture_error_mode" in inspect.signature(torch.cuda.make_graphed_callables).parameters:
        options["capture_error_mode"] = "thread_local"  # loaders and NCCL have threads of their own
    return torch.cuda.make_graphed_callables(function, arguments, **options)


def _as_it_is(inputs: Tensor) -> Tensor:
    return inputs


class Passes:
    """For inputs like `example`, and the parameters that train now. Making it changes no state.

    It is checked against eager passes, bit for bit. So a run does not depend on when it captured.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        capture: Capture,
        wrap: Callable[[Tensor], Tensor] = _as_it_is,
    ) -> None:
        self._module, self._device, self._wrap = module, example.device, wrap
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._names, self._parameters = list(trainable), list(trainable.values())
        kind = self._device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A recording that had kept its example would differ on the second.
        trials = example.clone(), example.roll(1, -1)
        with torch.autocast(kind, enabled=False):  # as in a real backward pass
            with self._undone(), torch.autocast(*self._autocast, cache_enabled=False):
                module(wrap(example))  # a first pass may compile, or fill a layer's own cache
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
            output: Tensor = torch.func.functional_call(self._module, named, (self._wrap(inputs),))
        return output

    def _eager(self, inputs: Tensor) -> Tensor:
        """Finds what a recording would leave out, before a capture can fail half way."""
        before, draws = _attributes(self._module), _host_draws(self._device)
        with torch.autocast(*self._autocast), _refusing_to_wait(self._device):
            output = self._module(self._wrap(inputs))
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


class GraphReplay(Callback):
    """Stands in for `forward` for one call a batch. At any obstacle it says so, and steps aside."""

    def __init__(self, capture: Capture = as_cuda_graphs) -> None:
        self.capture, self.is_on, self.replays = capture, True, 0
        self._passes: dict[Hashable, Passes] = {}
        self._settings: _Settings | None = None
        self._captures = 0
        self._is_waiting = self._is_lent = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = pl_module
        # Otherwise a step's gradients are dropped before the next replay writes over them.
        self._keeps_gradients = trainer.accumulate_grad_batches > 1 or any(
            is_overridden(hook, pl_module) for hook in ("optimizer_zero_grad", "optimizer_step")
        )
        if self.capture is as_cuda_graphs and pl_module.device.type != "cuda":
            self._give_up(f"the device is {pl_module.device.type}")
        elif isinstance(trainer.strategy, ResumableFSDP):
            self._give_up("FSDP gathers the weights at every step")
        elif not pl_module.automatic_optimization:
            self._give_up("the module optimizes manually")

    def on_train_epoch_start(self, *_: Any) -> None:
        self._captures = 0

    def on_train_batch_start(self, *_: Any) -> None:
        if self.is_on:
            self._own_forward = vars(self._module).get("forward")
            vars(self._module)["forward"], self._is_waiting = self._forward, True

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._is_waiting:
            self._give_up("training_step does not call self(inputs)")
        if self._is_lent and self._keeps_gradients:
            self._borrowers = [p for p in pl_module.parameters() if p.grad is None]

    def on_after_backward(self, *_: Any) -> None:
        """A parameter that had no gradient now holds the recording's own memory."""
        if self._is_lent and self._keeps_gradients:
            for parameter in self._borrowers:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()
        self._is_lent = False

    def on_train_batch_end(self, *_: Any) -> None:
        self._step_aside()

    def on_exception(self, *_: Any) -> None:
        self._step_aside()

    def on_train_end(self, *_: Any) -> None:
        self._passes.clear()

    def _step_aside(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            del vars(self._module)["forward"]
            if self._own_forward:
                vars(self._module)["forward"] = self._own_forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._step_aside()
        is_plain = len(args) == 1 and isinstance(args[0], Tensor) and not args[0].requires_grad
        if kwargs or not is_plain or not torch.is_grad_enabled():
            self._give_up("forward is not given one tensor of data, with gradients on")
        else:
            given = args[0]
            inputs, wrap = given.for_replay() if isinstance(given, StandsIn) else (given, _as_it_is)
            if passes := self._passes_for(inputs, wrap):
                self.replays, self._is_lent = self.replays + 1, True
                return passes(inputs)
        return self._module.forward(*args, **kwargs)

    def _passes_for(self, inputs: Tensor, wrap: Callable[[Tensor], Tensor]) -> Passes | None:
        change = self._settings and self._settings.change()
        if change or not self._settings:
            self._passes.clear()
        key = inputs.shape, inputs.stride(), inputs.dtype
        if key in self._passes:
            return self._passes[key]
        self._captures += 1
        if self._captures > MOST_CAPTURES_AN_EPOCH:
            self._give_up(f"{change or 'the shape of the batch'} keeps changing")
            return None
        if len(self._passes) == KEPT:
            del self._passes[next(iter(self._passes))]
        try:
            self._passes[key] = Passes(self._module, inputs, self.capture, wrap)
        except Exception as error:  # eager passes either work, or fail with the real cause
            log.debug("The capture failed.", exc_info=True)
            self._give_up(str(error).partition("\n")[0].rstrip(".") or type(error).__name__)
            return None
        self._settings = _Settings(self._module)
        level = logging.DEBUG if self.replays else logging.INFO
        log.log(level, "The network's passes are captured, and match eager ones bit for bit.")
        return self._passes[key]

    def _give_up(self, reason: str) -> None:
        self._step_aside()
        self._passes.clear()
        self.is_on = False
        log.warning("cuda_graph is not used: %s. Training goes on eagerly.", reason)


class _Settings:
    """What a recording takes as fixed: the layers' modes and numbers, and which tensors train."""

    def __init__(self, module: nn.Module) -> None:
        layers = [(n, m) for n, m in module.named_modules() if not isinstance(m, Metric)]
        self._places = [
            (f"{path}.{name}".lstrip("."), vars(layer), name)
            for path, layer in layers
            for name, value in vars(layer).items()
            if isinstance(value, int | float) and not name.startswith("_")
        ]
        self._parameters = list(module.parameters())
        self._numbers, self._tensors = self._numbers_now(), self._tensors_now()

    def change(self) -> str | None:
        if (now := self._numbers_now()) != self._numbers:
            pairs = zip(self._places, self._numbers, now, strict=True)
            return next(place[0] for place, was, value in pairs if was != value)
        return "what trains" if self._tensors_now() != self._tensors else None

    def _numbers_now(self) -> list[Any]:
        return [attributes.get(name) for _, attributes, name in self._places]

    def _tensors_now(self) -> list[int]:
        return [p.data_ptr() + p.requires_grad for p in self._parameters]
