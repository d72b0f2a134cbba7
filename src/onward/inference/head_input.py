"""The features inside a `pt2` program: what its last linear layer reads.

They are found when asked for, so that the file keeps its one output.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _LastLinear(TorchFunctionMode):
    features: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.linear.default:
            self.features = args[0]
        return func(*args, **(kwargs or {}))


def in_torch(program: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the features."""
    with _LastLinear() as last:
        return program(batch), last.features
