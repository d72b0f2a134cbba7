"""The features inside an exported program: what its last linear layer reads.

They are found when asked for, so that the file keeps its one output.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onward.engine.errors import import_extra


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


def in_onnx(path: Path) -> bytes:
    """The model, with the features as its second output."""
    onnx: Any = import_extra("onnx", "onnx", "Reading an ONNX export's features")
    model = onnx.load(path)
    *_, head = (node for node in model.graph.node if node.op_type in ("Gemm", "MatMul"))
    model.graph.output.append(onnx.ValueInfoProto(name=head.input[0]))
    return model.SerializeToString()
