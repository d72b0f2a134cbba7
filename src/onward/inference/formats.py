"""The export formats, and the JSON file that describes each export."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from onward.config.build import locate
from onward.config.stored import FORMAT_1
from onward.engine.console import silenced
from onward.engine.errors import UserError, import_extra, require_choice
from onward.engine.files import digest, write_json
from onward.inference.predictor import Forward

INPUT = "images"  # what an ONNX export calls its input
_FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)
FORMAT_VERSION = 1
_EXPORT_AGAIN = "Copy the model and its JSON file together, or run `onward export` again."


@dataclass(frozen=True)
class Format:
    """A format holds either tensors, for which the network is rebuilt, or a whole program."""

    file_name: str
    write: Callable[[nn.Module, Tensor, Path], None]
    """By way of memory: the libraries' own writers ignore the umask, or obscure a full disk."""
    read_tensors: Callable[[Path], dict[str, Tensor]] | None = None
    read_program: Callable[[Path, torch.device], Forward] | None = None


def _write_safetensors(network: nn.Module, example: Tensor, path: Path) -> None:
    path.write_bytes(safetensors.torch.save(network.state_dict()))


def _write_state_dict(network: nn.Module, example: Tensor, path: Path) -> None:
    torch.save(network.state_dict(), file := io.BytesIO())
    path.write_bytes(file.getbuffer())


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True)


def _write_torchscript(network: nn.Module, example: Tensor, path: Path) -> None:
    traced, file = io.BytesIO(), io.BytesIO()
    with _quietly():
        torch.jit.save(torch.jit.trace(network, example, check_trace=False), traced)
    with zipfile.ZipFile(traced) as whole, zipfile.ZipFile(file, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):  # tracebacks, with this machine's paths
                kept.writestr(entry, whole.read(entry))
    path.write_bytes(file.getbuffer())


def _read_torchscript(path: Path, device: torch.device) -> Forward:
    with _quietly():
        return torch.jit.load(path, map_location=device)


def _write_pt2(network: nn.Module, example: Tensor, path: Path) -> None:
    with _quietly():
        program = torch.export.export(network, (example,), dynamic_shapes=_FREE_BATCH)
        program.example_inputs = None
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it has this machine's paths
        torch.export.save(program, file := io.BytesIO())
    path.write_bytes(file.getbuffer())


def _read_pt2(path: Path, device: torch.device) -> Forward:
    from torch.export.passes import move_to_device_pass

    with _quietly():
        return move_to_device_pass(torch.export.load(path), device).module()


def _write_onnx(network: nn.Module, example: Tensor, path: Path) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "format=onnx")
    with _quietly():
        program: Any = torch.onnx.export(
            network,
            (example,),
            input_names=[INPUT],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # tracebacks, with this machine's paths
    path.write_bytes(program.model_proto.SerializeToString())


def _read_onnx(path: Path, device: torch.device) -> Forward:
    runtime: Any = import_extra("onnxruntime", "onnx", "An ONNX export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    elif device.type != "cpu":
        logging.getLogger(__name__).warning("This build of onnxruntime runs on the CPU only.")
    session = runtime.InferenceSession(path, options, providers=providers)

    def forward(batch: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {INPUT: batch.cpu().contiguous().numpy()})[0])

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

    def write_beside(self, model: Path) -> None:
        steps = locate(self.predictor, "predictor").STEPS
        header = {"format_version": FORMAT_VERSION, "file": model.name, "steps": steps}
        write_json(manifest_of(model), header | asdict(self))


def manifest_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def find_export(path: Path) -> tuple[Path, ExportManifest] | None:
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


def _read_manifest(model: Path) -> ExportManifest:
    path = manifest_of(model)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {saved['format_version']}; "
                f"this Onward reads up to {FORMAT_VERSION}.",
                "Update Onward.",
            )
        names = {field.name for field in fields(ExportManifest)}
        manifest = ExportManifest(**{name: saved[name] for name in names & saved.keys()})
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
