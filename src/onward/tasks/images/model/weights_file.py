"""Finding the tensors and the class names in a weights file, whoever wrote it."""

import json
import pickle
import re
import unicodedata
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path, refuse_pipe
from onward.engine.text import some
from onward.engine.torch_internals import WRAPPER_NAMES
from onward.inference.exports import trained_network
from onward.inference.formats import FORMATS, find_export
from onward.tasks.images.model.backbones import OWN, TRANSFORMERS
from onward.tasks.images.model.network import network_state

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net", "network", "module")
_CLASS_KEYS = ("classes", "class_names", "label_names", "class_to_idx", "idx_to_class", "id2label")
# Values of these modules are pickled as calls. A file that asks for any other call is refused.
_DATA_MODULES = {"collections", "copyreg", "datetime", "functools", "lightning", "numpy", "pathlib"}
_SAVE_TENSORS = (
    "Where the file loads, save the tensors alone: torch.save(model.state_dict(), 'weights.pth')."
)


@dataclass(frozen=True)
class WeightsFile:
    tensors: dict[str, Tensor]
    """In the file's order, under keys from which the wrappers' names are gone."""
    classes: list[str] | None = None
    architecture: dict[str, Any] | None = None
    """Known for Onward's own files only."""
    entries: dict[str, Any] = field(default_factory=dict)
    """The whole saved dictionary, where an optimizer, a scaler and an epoch may be."""
    preprocessing: dict[str, Any] | None = None
    """Known for Onward's own files only."""


def read_weights(path: Path) -> WeightsFile:
    if not path.exists():
        raise missing_path("model.weights", path)
    refuse_pipe(path)
    if export := find_export(path):
        file, manifest = export
        read = FORMATS[manifest.format].read_tensors
        if read is None:
            raise UserError(
                f"{file} is a program ({manifest.format}), and weights are read from data only.",
                "Give its checkpoint instead, or an export with format=safetensors.",
            )
        about = manifest.classes, manifest.architecture
        return WeightsFile(read(file), *about, preprocessing=manifest.preprocessing)
    if (path / "model.safetensors").is_file():  # as Hugging Face saves a model
        path = path / "model.safetensors"
    if path.is_dir():
        return _read_ours(path)
    return _read_safetensors(path) if _is_safetensors(path) else _read_pickled(path)


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def _read_ours(path: Path) -> WeightsFile:
    checkpoint = open_checkpoint(str(path))
    architecture = checkpoint.task.get("architecture", {})
    # The file does not get to build the first. The second keeps the names that its optimizer has.
    if architecture.get("library") in (OWN, TRANSFORMERS):
        state = network_state(architecture, checkpoint.contents["state_dict"])
    else:
        state = trained_network(checkpoint).state_dict()
    about = checkpoint.task["classes"], architecture | {"lora": None}
    return WeightsFile(state, *about, checkpoint.contents, checkpoint.task["preprocessing"])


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
    for key in _CLASS_KEYS:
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


def load_tensors_only(path: Path) -> Any:
    """The file's tensors (on the CPU) and plain values. Other objects come back empty."""
    try:
        zipped = zipfile.is_zipfile(path)
        names = ["argparse.Namespace"]  # the format before torch 1.6 cannot be scanned
        if zipped:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        if wanted := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise needs_code(path, wanted[1]) from error
        raise _unreadable(path, "it is not in a format that loads safely") from error
    except Exception as error:  # torch has no one error for a damaged file
        raise _unreadable(path, str(error).split(". ")[0] or "it ends too soon") from error


def needs_code(path: Path, what: str) -> UserError:
    return UserError(
        f"{path} needs pickled code to load ({what}), which Onward never runs.", _SAVE_TENSORS
    )


def _unreadable(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is damaged or is not a weights file: {reason}.",
        f"Copy or download it again. Or: {_SAVE_TENSORS}",
    )


class StandIn:
    """Takes the place of a pickled object, and drops what it is given."""

    name = ""

    def __init__(self, *arguments: object) -> None:
        # Pickle builds plain instances without __init__, so this is a call.
        if self.name.partition(".")[0] not in _DATA_MODULES:
            raise pickle.UnpicklingError(f"GLOBAL {self.name}")

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    if name.lower().endswith("dict"):  # torch sets items on real dictionaries only
        return type("DictStandIn", (), {"__new__": lambda *arguments: OrderedDict()})
    return type("NamedStandIn", (StandIn,), {"name": name})
