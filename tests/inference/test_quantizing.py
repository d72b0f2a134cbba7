import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from onward.inference.quantizing import methods

NOISE = np.random.default_rng(0)
INPUTS = NOISE.normal(size=(16, 8, 6, 32)).astype(np.float32)
SHAPES = {"MatMul": [(32, 512), (512, 8), (8, 3)], "Conv": [(96, 8, 3, 3), (8, 96, 3, 3), (8, 3)]}


def network(op, largest=1.0):
    """Two layers of `op`, a mean and a head."""
    noise = np.random.default_rng(1)
    values = [noise.uniform(-1, 1, shape).astype(np.float32) for shape in SHAPES[op]]
    values[0] *= largest
    weights = [numpy_helper.from_array(value, f"w{n}") for n, value in enumerate(values)]
    axes = numpy_helper.from_array(np.array([1, 2] if op == "MatMul" else [2, 3]), "axes")
    nodes = [
        helper.make_node(op, ["x", "w0"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node(op, ["b", "w1"], ["c"]),
        helper.make_node("ReduceMean", ["c", "axes"], ["features"], keepdims=0),
        helper.make_node("Gemm", ["features", "w2"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *INPUTS.shape[1:]])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 3])
    graph = helper.make_graph(nodes, "net", [x], [y], [*weights, axes])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def outputs(model, inputs=INPUTS):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": inputs})[0]


@pytest.mark.parametrize(
    ("op", "name", "share", "error"),
    [
        ("MatMul", "fp16 weights", 0.52, 0.002),
        ("MatMul", "int8 dynamic", 0.32, 0.04),
        ("MatMul", "int8 weights", 0.3, 0.02),
        ("Conv", "int8 static", 0.35, 0.06),
        ("Conv", "int8 weights", 0.3, 0.02),
    ],
)
def test_it_is_smaller_and_answers_alike_in_any_batch(op, name, share, error):
    whole = network(op)
    small = methods(whole, name[:4], [INPUTS])[name](network(op))
    onnx.checker.check_model(small)
    assert small.ByteSize() < share * whole.ByteSize()
    expected, found = outputs(whole), outputs(small)
    assert 0 < np.abs(found - expected).max() < error * np.abs(expected).max()
    beside_an_outlier = outputs(small, np.stack([INPUTS[0], 100 * INPUTS[1]]))[0]
    np.testing.assert_allclose(beside_an_outlier, found[0], rtol=1e-5, atol=1e-4)
    assert whole.graph.initializer[2] in small.graph.initializer  # the head


@pytest.mark.parametrize("name", ["int8 static", "int8 weights"])
def test_small_first_layers_stay_as_they_are(name):
    model = network("Conv")
    stem = numpy_helper.from_array(NOISE.normal(size=(8, 8, 1, 4)).astype(np.float32), "stem")
    model.graph.initializer.append(stem)
    model.graph.node[0].input[0] = "stem output"
    model.graph.node.insert(0, helper.make_node("Conv", ["x", "stem"], ["stem output"], "stem"))
    before = model.ByteSize()
    small = methods(model, "int8", [INPUTS])[name](model)
    assert stem.raw_data in [weight.raw_data for weight in small.graph.initializer]
    assert small.ByteSize() < 0.4 * before


def test_without_data_only_the_weights_are_rounded():
    assert list(methods(network("Conv"), "int8", [])) == ["int8 weights", "fp16 weights"]


def test_a_weight_that_16_bits_cannot_hold_keeps_its_32():
    (method,) = methods(network("MatMul"), "fp16", []).values()
    assert np.isfinite(outputs(method(network("MatMul", largest=1e6)))).all()
