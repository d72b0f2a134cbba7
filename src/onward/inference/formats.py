"""The export formats, and the JSON file that describes each export."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from onward.config.build import locate
from onward.config.stored import FORMAT_1
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.console import silenced
from onward.engine.errors import UserError, import_extra, require_choice
from onward.engine.files import digest, write_json
from onward.inference import head_input
from onward.inference.example_inputs import Example
from onward.inference.predictor import Forward as Forward

INPUT, OUTPUT = "images", "logits"  # what a Predictor's ONNX export calls them
FORMAT_VERSION = 1
_EXPORT_AGAIN = "Copy the model and its JSON file together, or run `onward export` again."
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


def _write_torchscript(network: nn.Module, example: Example | Tensor, path: Path) -> None:
    traced, file = io.BytesIO(), io.BytesIO()
    example = _as_example(example)
    with _quietly():
        if hasattr(network, "with_features"):
            methods = dict.fromkeys(("forward", "with_features"), example.args)
            program = torch.jit.trace_module(network, methods, check_trace=False)
        else:
            program = torch.jit.trace(
                network,
                example.args or None,
                example_kwarg_inputs=example.kwargs or None,
                check_trace=False,
                strict=False,  # or it would refuse a dict of outputs
            )
        torch.jit.save(program, traced)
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
    vars(module)["with_features"] = partial(head_input.in_torch, module)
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
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # tracebacks, with this machine's paths
    path.write_bytes(program.model_proto.SerializeToString())


def _read_onnx(path: Path, device: torch.device) -> Program:
    runtime: Any = import_extra("onnxruntime", "onnx", "An ONNX export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    elif device.type != "cpu":
        logging.getLogger(__name__).warning("This build of onnxruntime runs on the CPU only.")
    start = partial(runtime.InferenceSession, sess_options=options, providers=providers)
    forward = _onnx_program(start(path))
    with_features = cache(lambda: _onnx_program(start(head_input.in_onnx(path))))
    vars(forward)["with_features"] = lambda batch: with_features()(batch)
    return forward


def _onnx_program(session: Any) -> Program:
    names = [one.name for one in session.get_inputs()]

    def forward(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        """ONNX knows no nesting, so several outputs come as a flat tuple."""
        given = dict(zip(names, (tensor for _, tensor in tensors_in(args)), strict=False))
        given |= {name.replace(".", "_"): tensor for name, tensor in tensors_in(kwargs)}
        feed = {name: tensor.cpu().contiguous().numpy() for name, tensor in given.items()}
        outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
        return outputs[0] if len(outputs) == 1 else outputs

    return forward


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of much that may go wrong. Reloading and comparing shows if it did."""
    with silenced(), warnings.catch_warnings(action="ignore"):
        yield


FORMATS = {
    "safetensors": Format("model.safetensors", _write_safetensors, safetensors.torch.load_file),
    "state_dict": Format("model.pth", _write_state_dict, _read_state_dict),
    "torchscript": Format("model.pt", _write_torchscript, read_program=_read_torchscript),
    "pt2": Format("model.pt2", _write_pt2, read_program=_read_pt2),
    "onnx": Format("model.onnx", _write_onnx, read_program=_read_onnx),
}


@dataclass(frozen=True)
class ExportManifest:
    format: str
    classes: list[str]
    preprocessing: dict[str, Any]
    architecture: dict[str, Any]
    source: dict[str, Any]
    """The checkpoint's step, scores and library versions."""
    sha256: str
    predictor: str = FORMAT_1["model._predictor_"]
    objective: dict[str, Any] | None = None
    """How the output is read, where it is not one class's logits against the others'."""
    references: dict[str, Any] | None = None
    """What `reject=` compares a picture's features with."""

    def write_beside(self, model: Path) -> None:
        steps = locate(self.predictor, "predictor").steps(vars(self))
        header = {"format_version": FORMAT_VERSION, "file": model.name, "steps": steps}
        given = {name: value for name, value in asdict(self).items() if value is not None}
        write_json(manifest_of(model), header | given)


@dataclass(frozen=True)
class ModuleManifest:
    """Of a LightningModule that is not a Predictor's network."""

    format: str
    settings: dict[str, Any]
    """The run's, from which the module is rebuilt."""
    shortened: list[str]
    """The settings that were paths, and of which only the last name is kept."""
    task: dict[str, Any]
    signature: dict[str, Any] | None
    """A program's inputs and outputs."""
    source: dict[str, Any]
    sha256: str

    def write_beside(self, model: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "file": model.name}
        write_json(manifest_of(model), header | asdict(self))


Export = tuple[Path, ExportManifest | ModuleManifest]


def manifest_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def find_export(path: Path) -> Export | None:
    """The model file and its manifest, given either or their folder. None if it is no export."""
    if path.is_dir():
        models = [path / kind.file_name for kind in FORMATS.values()]
    else:
        models = [path.with_suffix("") if path.suffix == ".json" else path]
    models = [model for model in models if manifest_of(model).is_file()]
    if len(models) > 1:
        raise UserError(
            f"{path} holds several exports: {', '.join(model.name for model in models)}.",
            f"Name the file, such as {models[0]}.",
        )
    return (models[0], _read_manifest(models[0])) if models else None


def _read_manifest(model: Path) -> ExportManifest | ModuleManifest:
    path = manifest_of(model)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {saved['format_version']}; "
                f"this Onward reads up to {FORMAT_VERSION}.",
                "Update Onward.",
            )
        kind = ModuleManifest if "settings" in saved else ExportManifest
        names = {field.name for field in fields(kind)}
        manifest = kind(**{name: saved[name] for name in names & saved.keys()})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} does not describe an export ({error!r}).", _EXPORT_AGAIN
        ) from error
    require_choice("format", manifest.format, FORMATS)
    if not model.is_file():
        raise UserError(f"{model} is missing.", _EXPORT_AGAIN)
    if digest(model) != manifest.sha256:
        raise UserError(
            f"{model} is damaged or was changed: its SHA-256 is not the one in {path.name}.",
            _EXPORT_AGAIN,
        )
    return manifest
