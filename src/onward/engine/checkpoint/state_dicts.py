"""Finding the state dict in a weights file, whoever wrote it."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from onward.engine.checkpoint.foreign_pickle import StandIn, load_tensors_only, needs_code
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path, refuse_pipe
from onward.engine.text import some
from onward.engine.torch_internals import WRAPPER_NAMES

USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net", "network", "module")
TENSOR_FILES = ("model.safetensors", "model.pth", "pytorch_model.bin")
PROGRAM_FORMATS = ("torchscript", "pt2", "onnx")


def read_entries(path: Path) -> dict[str, Any]:
    """What a file holds, or the file in an export's, a run's or a Hugging Face folder."""
    if not path.exists():
        raise missing_path("model.weights", path)
    refuse_pipe(path)
    if path.is_dir():
        inside = [*(path / name for name in TENSOR_FILES), *sorted(path.glob("model.*.json"))]
        if (file := next(filter(Path.is_file, inside), None)) is None:
            return open_checkpoint(str(path)).contents
        return read_entries(file)
    if path.suffix == ".json" and path.with_suffix("").is_file():  # an export's manifest
        return read_entries(path.with_suffix(""))
    _refuse_program(path)
    saved = _read_safetensors(path) if _is_safetensors(path) else load_tensors_only(path)
    if not isinstance(saved, dict):
        return {"model": saved}
    return open_checkpoint(str(path)).contents if KEY in saved else saved  # which verifies it


def state_dict_in(entries: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """In the file's order, under keys from which the wrappers' names are gone."""
    if tensors := _find_tensors(entries):
        return {without_wrappers(str(key)): tensor for key, tensor in tensors.items()}
    for name in USUAL_ENTRIES:
        if isinstance(entries.get(name), StandIn):
            raise needs_code(path, f"a whole {entries[name].name} object")
    raise UserError(
        f"{path} holds no weights. Its entries are: {some(entries, 12)}.",
        "Give a file with a state dict, bare or under `state_dict`, `model_state_dict` or `model`.",
    )


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def uncompiled(key: str) -> str:
    """The key as it is before `torch.compile`. A layer of the user's may be called `module`."""
    return ".".join(p for p in key.split(".") if p == "module" or p not in WRAPPER_NAMES)


def describe_fit(
    loaded: int, missing: list[str], unexpected: list[str], misshapen: list[str]
) -> str:
    kinds = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen}
    counts = ", ".join(f"{len(keys)} {kind}" for kind, keys in kinds.items())
    details = "".join(f"\n  {kind}: {some(keys, 6, '; ')}" for kind, keys in kinds.items() if keys)
    return f"{loaded} loaded, {counts}.{details}"


def _find_tensors(entries: dict[Any, Any], is_expected: bool = True) -> dict[Any, Tensor]:
    """The state dict under a usual name, or else the largest one at any depth."""
    for name in USUAL_ENTRIES:
        if isinstance(entries.get(name), dict) and (found := _find_tensors(entries[name])):
            return found
    here = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    # Dots tell weights from an optimizer's moments. A single layer's keys have none.
    is_weights = any("." in str(key) for key in here) or (is_expected and len(here) == len(entries))
    deeper = (_find_tensors(part, False) for part in entries.values() if isinstance(part, dict))
    return max([here if is_weights else {}, *deeper], key=len)


def _refuse_program(path: Path) -> None:
    try:
        format = json.loads(path.with_name(f"{path.name}.json").read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        return  # only an export has such a manifest
    if format in PROGRAM_FORMATS:
        raise UserError(
            f"{path} is a program ({format}), and weights are read from data only.",
            "Give its checkpoint instead, or an export with format=safetensors.",
        )


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # a length, then a JSON header


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.", "Copy or download it again.") from error
