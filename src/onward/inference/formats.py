"""Writing and reading the model file of each export format."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onward.engine.console import silenced
from onward.engine.errors import import_extra
from onward.inference.example_inputs import Example
from onward.inference.manifests import FILE_NAMES
from onward.inference.onnx_program import OnnxProgram, name_features, save
from onward.inference.predictor import Forward as Forward
from onward.inference.value_dependence import refusing_value_dependence

INPUT, OUTPUT = "images", "logits"  # what a Predictor's ONNX export calls them
Program = Callable[..., Any]


@dataclass(frozen=True)
class Format:
    """A format holds either tensors, for which the network is rebuilt, or a whole program."""

    file_name: str
    write: Callable[[nn.Module, Any, Path], None]
    """Takes an Example, or a Predictor's batch. It writes by way of memory: the libraries' own
    writers ignore the umask, or obscure a full disk."""
    read_tensors: Callable[[Path], dict[str, Tensor]] | None = None
    read_program: Callable[[Path, torch.device], Program] | None = None


def _as_example(example: Example | Tensor) -> Example:
    if isinstance(example, Example):
        return example
    return Example((example,), {}, len(example), [INPUT], [OUTPUT])


def _write_safetensors(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    path.write_bytes(safetensors.torch.save(network.state_dict()))


def _write_state_dict(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    torch.save(network.state_dict(), file := io.BytesIO())
    path.write_bytes(file.getbuffer())


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True)


def trace(network: nn.Module, example: Example | Tensor, format: str) -> Any:
    """As TorchScript. Raises ValueDependence, in the name of `format`, if that would be wrong."""
    example = _as_example(example).mapped(Tensor.clone)
    with _quietly(), refusing_value_dependence(example.tensors(), format):
        if hasattr(network, "with_features"):
            methods = dict.fromkeys(("forward", "with_features"), example.args)
            return torch.jit.trace_module(network, methods, check_trace=False)
        return torch.jit.trace(
            network,
            example.args or None,
            example_kwarg_inputs=example.kwargs or None,
            check_trace=False,
            strict=False,  # or it would refuse a dict of outputs
        )


def _write_torchscript(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    traced, file = io.BytesIO(), io.BytesIO()
    with _quietly():
        torch.jit.save(trace(network, example, "torchscript"), traced)
    with zipfile.ZipFile(traced) as whole, zipfile.ZipFile(file, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):  # tracebacks, with this machine's paths
                kept.writestr(entry, whole.read(entry))
    path.write_bytes(file.getbuffer())


def _read_torchscript(path: Path, device: torch.device) -> Program:
    with _quietly():
        return torch.jit.load(path, map_location=device)


def _write_pt2(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    example = _as_example(example)
    with _quietly():
        shapes = example.dynamic_shapes(network, torch.export.Dim.DYNAMIC)
        program = torch.export.export(network, example.args, example.kwargs, dynamic_shapes=shapes)
        program.example_inputs = None
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it has this machine's paths
        torch.export.save(program, file := io.BytesIO())
    path.write_bytes(file.getbuffer())


def _read_pt2(path: Path, device: torch.device) -> Program:
    from torch.export.passes import move_to_device_pass

    with _quietly():
        module = move_to_device_pass(torch.export.load(path), device).module()
    vars(module)["with_features"] = partial(_with_features, module)
    return module


def _write_onnx(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "format=onnx")
    example = _as_example(example)
    with _quietly():
        program: Any = torch.onnx.export(
            network,
            example.args,
            kwargs=example.kwargs,
            input_names=example.input_names,
            output_names=example.output_names,
            dynamic_shapes=example.dynamic_shapes(network, "batch"),
            verbose=False,
        )
    for place, output in enumerate(program.model.graph.outputs):
        if place >= len(example.output_names or ()):  # such as a second head's
            output.name = f"output_{place}"
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # tracebacks, with this machine's paths
    model = program.model_proto
    if hasattr(network, "with_features"):
        name_features(model.graph)
    save(model, path)


def _read_onnx(path: Path, device: torch.device) -> Program:
    return OnnxProgram(path, str(device))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of much that may go wrong. Reloading and comparing shows if it did."""
    graphs = io.StringIO()  # torch.export prints all that it has traced when it fails
    with silenced(), warnings.catch_warnings(action="ignore"), redirect_stderr(graphs):
        yield


FORMATS = {
    name: Format(FILE_NAMES[name], write, read_tensors, read_program)
    for name, write, read_tensors, read_program in (
        ("safetensors", _write_safetensors, safetensors.torch.load_file, None),
        ("state_dict", _write_state_dict, _read_state_dict, None),
        ("torchscript", _write_torchscript, None, _read_torchscript),
        ("pt2", _write_pt2, None, _read_pt2),
        ("onnx", _write_onnx, None, _read_onnx),
    )
}


class _LastLinear(TorchFunctionMode):
    features: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.linear.default:
            self.features = args[0]
        return func(*args, **(kwargs or {}))


def _with_features(program: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
    """With what a `pt2` program's last linear layer reads. So its file needs only one output."""
    with _LastLinear() as last:
        return program(batch), last.features
