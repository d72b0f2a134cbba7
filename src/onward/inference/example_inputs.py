"""The arguments with which a network is traced into a program, and the program is checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from onward.engine.checkpoint.snapshot import map_tensors, tensors_in


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch_size: int | None = None
    """A tensor of this length begins with the batch. None if every shape is fixed."""
    input_names: list[str] | None = None
    output_names: list[str] | None = None
    """Both for ONNX."""
    is_real: bool = False
    """Whether its values are from the run's data."""

    @classmethod
    def of(cls, example: Any) -> Self:
        """From an `example_input_array`, which Lightning's model summary unpacks alike."""
        if isinstance(example, Mapping):
            args, kwargs = (), dict(example)
        else:
            args, kwargs = tuple(example) if isinstance(example, list | tuple) else (example,), {}
        lengths = (len(tensor) for _, tensor in tensors_in((args, kwargs)) if tensor.ndim)
        # `torch.Tensor(8, 3)` is a usual example, and holds whatever was in that memory.
        return cls(args, kwargs, next(lengths, None)).mapped(Tensor.nan_to_num)

    def given_to(self, forward: Callable[..., Any]) -> Any:
        return forward(*self.args, **self.kwargs)

    def failure(self, forward: Callable[..., Any]) -> str | None:
        """Why `forward` does not take it."""
        try:
            with torch.no_grad():
                self.mapped(Tensor.clone).given_to(forward)
        except Exception as error:  # the user's code may raise anything
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    def named_tensors(self, forward: Callable[..., Any]) -> dict[str, Tensor]:
        """By the names of the arguments of `forward`, in the order of `tensors`."""
        bound = inspect.signature(forward).bind_partial(*self.args).arguments
        return dict(tensors_in(dict(bound) | self.kwargs))

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in tensors_in((self.args, self.kwargs))]

    def is_batch(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (self.batch_size,)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        args, kwargs = map_tensors((self.args, self.kwargs), lambda _, tensor: change(tensor))
        return replace(self, args=args, kwargs=kwargs)

    def resized(self, count: int) -> Self:
        if self.batch_size is None:
            return self
        rows = torch.arange(count) % self.batch_size
        return replace(self.mapped(lambda t: t[rows] if self.is_batch(t) else t), batch_size=count)

    def varied(self) -> Self:
        """With other floats: an example is often all zeros, on which many programs agree."""
        generator = torch.Generator().manual_seed(self.batch_size or 0)
        return self.mapped(
            lambda t: torch.rand(t.shape, generator=generator).to(t) if t.is_floating_point() else t
        )

    def dynamic_shapes(self, network: torch.nn.Module, batch: Any) -> Any:
        """As `torch.export` takes them. `batch` stands for the free dimension."""
        shapes = torch.export.ShapesCollection()
        for tensor in filter(self.is_batch, self.tensors()):
            shapes[tensor] = {0: batch}
        return shapes.dynamic_shapes(network, self.args, self.kwargs)
