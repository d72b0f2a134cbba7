"""The export formats: how each is written, and how it is read back."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from onward.engine.errors import import_extra

Forward = Callable[[Tensor], Tensor]
"""Normalised float pictures (batch, 3, size, size) in, logits (batch, classes) out."""

_FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@dataclass(frozen=True)
class Format:
    """A format holds either tensors, for which the network is rebuilt, or a whole program."""

    file_name: str
    write: Callable[[nn.Module, Tensor, Path], None]
    read_tensors: Callable[[Path], dict[str, Tensor]] | None = None
    read_program: Callable[[Path, torch.device], Forward] | None = None


def _write_safetensors(network: nn.Module, example: Tensor, path: Path) -> None:
    safetensors.torch.save_file(network.state_dict(), path)


def _write_state_dict(network: nn.Module, example: Tensor, path: Path) -> None:
    torch.save(network.state_dict(), path)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True)


def _write_torchscript(network: nn.Module, example: Tensor, path: Path) -> None:
    with _quietly():
        torch.jit.trace(network, example, check_trace=False).save(str(path))


def _read_torchscript(path: Path, device: torch.device) -> Forward:
    with _quietly():
        return torch.jit.load(path, map_location=device)


def _write_pt2(network: nn.Module, example: Tensor, path: Path) -> None:
    with _quietly():
        program = torch.export.export(network, (example,), dynamic_shapes=_FREE_BATCH)
        program.example_inputs = None
        torch.export.save(program, path)


def _read_pt2(path: Path, device: torch.device) -> Forward:
    from torch.export.passes import move_to_device_pass

    with _quietly():
        return move_to_device_pass(torch.export.load(path), device).module()


def _write_onnx(network: nn.Module, example: Tensor, path: Path) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "format=onnx")
    with _quietly():
        torch.onnx.export(
            network,
            (example,),
            path,
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            external_data=False,
            verbose=False,
        )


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

    def forward(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.cpu().contiguous().numpy()})[0])

    return forward


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of much that may go wrong. Reloading and comparing shows if it did."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


FORMATS = {
    "safetensors": Format("model.safetensors", _write_safetensors, safetensors.torch.load_file),
    "state_dict": Format("model.pth", _write_state_dict, _read_state_dict),
    "torchscript": Format("model.pt", _write_torchscript, read_program=_read_torchscript),
    "pt2": Format("model.pt2", _write_pt2, read_program=_read_pt2),
    "onnx": Format("model.onnx", _write_onnx, read_program=_read_onnx),
}
