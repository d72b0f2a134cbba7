"""Ways to make an ONNX model smaller. With each, an answer does not depend on its batch.

That rules out onnxruntime's `quantize_dynamic`, which takes one range for the whole batch. The head
and the first layers stay as they are: they are small, and rounding does the most harm there.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from onward.engine.console import silenced
from onward.inference.onnx_program import head_of, is_large

Method = Callable[[onnx.ModelProto], onnx.ModelProto]
SMALLEST = 256  # fewer numbers are not worth a node
FIRST_SHARE = 0.02  # of all the weights, in the layers that stay as they are
CALIBRATED = ["Conv", "Add", "MaxPool", "Relu", "Clip"]


def methods(model: onnx.ModelProto, kind: str, batches: Sequence[np.ndarray]) -> dict[str, Method]:
    """By name, the boldest first. `batches` are training inputs, and may be none."""
    mildest: dict[str, Method] = {"fp16 weights": half_weights}
    if kind == "fp16":
        return mildest
    sizes = dict.fromkeys(("Conv", "MatMul", "Gemm"), 0)
    for node, weight in _layers(model.graph):
        sizes[node.op_type] += np.prod(weight.dims)
    quick: dict[str, Method] = {"int8 dynamic": dynamic}
    if sizes["Conv"] > sizes["MatMul"]:
        quick = {"int8 static": partial(static, batches=batches)}
    return (quick if batches else {}) | {"int8 weights": int8_weights} | mildest


def half_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Stored in 16 bits, and widened when the file is opened."""
    for _, weight in list(_layers(model.graph)):
        if np.abs(values := numpy_helper.to_array(weight)).max() <= np.finfo(np.float16).max:
            _store(model.graph, weight, values.astype(np.float16))
    return model


def int8_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Stored in 8 bits with a scale for each output, and widened when the file is opened."""
    for node, weight in list(_layers(model.graph)):
        is_turned = any(one.name == "transB" and one.i for one in node.attribute)
        axis = 0 if node.op_type == "Conv" or is_turned else len(weight.dims) - 1
        _store(model.graph, weight, *_rounded(numpy_helper.to_array(weight), axis, 127))
    return model


def dynamic(model: onnx.ModelProto) -> onnx.ModelProto:
    """Linear layers multiply in 8 bits. Each token is scaled apart, as a few have huge values."""
    graph = model.graph
    linear = {n.output[0]: w for n, w in _layers(graph) if n.op_type == "MatMul"}
    constants = {"axis": np.array([-1]), "top": np.float32(127), "least": np.float32(1e-12)}
    constants |= {"one": np.float32(1), "zero": np.uint8(128)}
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"int8.{name}"))
    nodes, scaled = [], set()
    for node in graph.node:
        if (weight := linear.get(node.output[0])) is None:
            nodes.append(node)
            continue
        x, y = node.input[0], node.output[0]
        if x not in scaled:  # queries, keys and values read the same tokens
            scaled.add(x)
            nodes += [
                make_node("Abs", [x], [f"{x}.abs"]),
                make_node("ReduceMax", [f"{x}.abs", "int8.axis"], [f"{x}.most"]),
                make_node("Max", [f"{x}.most", "int8.least"], [f"{x}.range"]),
                make_node("Div", [f"{x}.range", "int8.top"], [f"{x}.scale"]),
                make_node("Div", [x, f"{x}.scale"], [f"{x}.steps"]),
                make_node("QuantizeLinear", [f"{x}.steps", "int8.one", "int8.zero"], [f"{x}.int8"]),
            ]
        # 7 bits, as the sums of processors without VNNI would overflow with 8.
        steps, scale = _rounded(numpy_helper.to_array(weight), len(weight.dims) - 1, 63)
        graph.initializer.remove(weight)
        graph.initializer.append(numpy_helper.from_array(steps, f"{y}.weight"))
        graph.initializer.append(numpy_helper.from_array(scale.ravel(), f"{y}.weight_scale"))
        nodes += [
            make_node("MatMulInteger", [f"{x}.int8", f"{y}.weight", "int8.zero"], [f"{y}.sums"]),
            make_node("Cast", [f"{y}.sums"], [f"{y}.floats"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{y}.floats", f"{y}.weight_scale"], [f"{y}.unscaled"]),
            make_node("Mul", [f"{y}.unscaled", f"{x}.scale"], [y]),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return int8_weights(model)


def static(model: onnx.ModelProto, batches: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Convolutions work in 8 bits, with the ranges that training inputs reach."""
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({model.graph.input[0].name: batch} for batch in batches)
    nodes, head = list(model.graph.node), head_of(model.graph)
    first, _ = next(_layers(model.graph), (head, None))
    kept = nodes[: nodes.index(first)] + nodes[nodes.index(head) :]
    with tempfile.TemporaryDirectory() as scratch, silenced():
        quantize_static(
            model,
            path := Path(scratch, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=CALIBRATED,
            nodes_to_exclude=[node.name for node in kept if node.name],
            per_channel=True,
            reduce_range=True,  # as in `dynamic`
            activation_type=QuantType.QUInt8,
            use_external_data_format=is_large(model),
            extra_options={"CalibMovingAverage": True},
        )
        return int8_weights(onnx.load(path))


def _layers(graph: Any) -> Iterator[tuple[Any, Any]]:
    """Each node to quantize, with the float weights that only it reads."""
    weights = {w.name: w for w in graph.initializer if w.data_type == TensorProto.FLOAT}
    head, reads = head_of(graph), [name for node in graph.node for name in node.input]
    to_keep = FIRST_SHARE * sum(np.prod(weight.dims) for weight in graph.initializer)
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "MatMul", "Gemm") and node.output[0] != head.output[0]
        if is_layer and (weight := weights.get(node.input[1])):
            to_keep -= (size := np.prod(weight.dims))
            if to_keep < 0 and size >= SMALLEST and reads.count(weight.name) == 1:
                yield node, weight


def _rounded(values: np.ndarray, axis: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to `top`, and their scale at each place along `axis`."""
    others = tuple(other for other in range(values.ndim) if other != axis)
    scale = np.maximum(np.abs(values).max(others, keepdims=True), 1e-12) / top
    return np.rint(values / scale).astype(np.int8), scale.astype(np.float32)


def _store(graph: Any, weight: Any, narrow: np.ndarray, scale: np.ndarray | None = None) -> None:
    """Nodes with constant inputs take the weight's name. A runtime computes them once."""
    name = weight.name
    weight.CopyFrom(numpy_helper.from_array(narrow, f"{name}.narrow"))
    wide = name if scale is None else f"{name}.wide"
    if scale is not None:
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        graph.node.insert(0, make_node("Mul", [wide, f"{name}.scale"], [name]))
    graph.node.insert(0, make_node("Cast", [weight.name], [wide], to=TensorProto.FLOAT))
