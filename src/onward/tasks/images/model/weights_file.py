"""Finding the tensors and the class names in a weights file, whoever wrote it."""

import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path
from onward.engine.text import some
from onward.engine.torch_internals import WRAPPER_NAMES
from onward.inference.formats import FORMATS
from onward.inference.loading import trained_network
from onward.inference.manifest import find_export
from onward.tasks.images.model.foreign_pickle import StandIn, load_tensors_only, needs_code

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net", "network", "module")


@dataclass(frozen=True)
class WeightsFile:
    tensors: dict[str, Tensor]
    """In the file's order, under keys from which the wrappers' names are gone."""
    classes: list[str] | None = None
    architecture: dict[str, Any] | None = None
    """Known for Onward's own files only."""
    entries: dict[str, Any] = field(default_factory=dict)
    """The whole saved dictionary, where an optimizer, a scaler and an epoch may be."""


def read_weights(path: Path) -> WeightsFile:
    if not path.exists():
        raise missing_path("model.weights", path)
    if export := find_export(path):
        file, manifest = export
        read = FORMATS[manifest.format].read_tensors
        if read is None:
            raise UserError(
                f"{file} is a program ({manifest.format}), and weights are read from data only.",
                "Give its checkpoint instead, or an export with format=safetensors.",
            )
        return WeightsFile(read(file), manifest.classes, manifest.architecture)
    if (path / "model.safetensors").is_file():  # as Hugging Face saves a model
        path = path / "model.safetensors"
    if path.is_dir():
        return _read_ours(path)
    return _read_safetensors(path) if _is_safetensors(path) else _read_pickled(path)


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def _read_ours(path: Path) -> WeightsFile:
    checkpoint = open_checkpoint(str(path))
    network = trained_network(checkpoint)  # merges LoRA
    return WeightsFile(
        network.state_dict(), checkpoint.task["classes"], network.architecture, checkpoint.contents
    )


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # a length, then a JSON header


def _read_safetensors(path: Path) -> WeightsFile:
    try:
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.", "Copy or download it again.") from error
    try:
        config = json.loads(path.with_name("config.json").read_bytes())
    except (OSError, ValueError):
        config = {}  # only Hugging Face's folders have one
    return WeightsFile(_find_tensors(tensors), _find_classes(config))


def _read_pickled(path: Path) -> WeightsFile:
    saved = load_tensors_only(path)
    entries = saved if isinstance(saved, dict) else {"model": saved}
    if "onward" in entries:
        return _read_ours(path)
    if tensors := _find_tensors(entries):
        return WeightsFile(tensors, _find_classes(entries), entries=entries)
    for name in _USUAL_ENTRIES:
        if isinstance(entries.get(name), StandIn):
            raise needs_code(path, f"a whole {entries[name].name} object")
    raise UserError(
        f"{path} holds no weights. Its entries are: {some(entries, 12)}.",
        "Give a file with a state dict, bare or under `state_dict`, `model_state_dict` or `model`.",
    )


def _find_tensors(entries: dict[Any, Any]) -> dict[str, Tensor]:
    """The state dict under a usual name, or else the largest one at any depth."""
    for name in _USUAL_ENTRIES:
        if isinstance(entries.get(name), dict) and (found := _find_tensors(entries[name])):
            return found
    here = {
        without_wrappers(key): value
        for key, value in entries.items()
        if isinstance(value, Tensor) and "." in str(key)
    }
    deeper = (_find_tensors(value) for value in entries.values() if isinstance(value, dict))
    best = max([here, *deeper], key=len)
    if best is here and here:  # such a dictionary's undotted tensors are weights too: `cls_token`
        return {without_wrappers(k): v for k, v in entries.items() if isinstance(v, Tensor)}
    return best


def _find_classes(entries: Any) -> list[str] | None:
    if not isinstance(entries, dict):
        return None
    for key in (
        "classes",
        "class_names",
        "label_names",
        "class_to_idx",
        "idx_to_class",
        "id2label",
    ):
        if names := _in_index_order(entries.get(key)):
            return [unicodedata.normalize("NFC", name) for name in names]
    return _find_classes(entries.get("hyper_parameters"))


def _in_index_order(names: Any) -> list[str] | None:
    """A list of names from a list, a name-to-index map or an index-to-name map."""
    if isinstance(names, dict):
        if all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)
        elif all(str(index).isdecimal() for index in names):
            names = [names[index] for index in sorted(names, key=int)]
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return list(names)
    return None
