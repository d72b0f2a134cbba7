"""The tensors of a weights file, with what it says of their classes and architecture."""

import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.state_dicts import read_entries, state_dict_in
from onward.engine.checkpoint.state_dicts import without_wrappers as without_wrappers
from onward.inference.exports import predictor_name, trained_network
from onward.inference.formats import FORMATS
from onward.inference.manifests import ExportManifest, find_export
from onward.tasks.images.model.backbones import OWN, TRANSFORMERS
from onward.tasks.images.model.network import network_state
from onward.tasks.images.objectives import stored_objective

_CLASS_KEYS = ("classes", "class_names", "label_names", "class_to_idx", "idx_to_class", "id2label")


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
    problem: str | None = None
    """Both known for Onward's own files only."""


def read_weights(path: Path) -> WeightsFile:
    match find_export(path):
        case file, ExportManifest() as manifest if read := FORMATS[manifest.format].read_tensors:
            about = manifest.classes, manifest.architecture
            problem = stored_objective(vars(manifest)).problem
            return WeightsFile(read(file), *about, {}, manifest.preprocessing, problem)
    entries = read_entries(path)
    if KEY in entries and predictor_name(checkpoint := Checkpoint(path, entries)):
        return _of_classifier(checkpoint)
    tensors = state_dict_in(entries, path)
    about_classes = entries[KEY]["task"] if KEY in entries else entries
    classes = _find_classes(about_classes) or _find_classes(_config_beside(path))
    return WeightsFile(tensors, classes, entries=entries)


def _of_classifier(checkpoint: Checkpoint) -> WeightsFile:
    architecture = checkpoint.task["architecture"]
    # The file does not get to build the first. The second keeps the names that its optimizer has.
    if architecture.get("library") in (OWN, TRANSFORMERS):
        state = network_state(architecture, checkpoint.contents["state_dict"])
    else:
        state = trained_network(checkpoint).state_dict()
    task = checkpoint.task
    about = task["classes"], architecture | {"lora": None}, checkpoint.contents
    return WeightsFile(state, *about, task["preprocessing"], stored_objective(task).problem)


def _config_beside(path: Path) -> Any:
    """As Hugging Face saves a model."""
    if not (path.is_dir() or path.suffix == ".safetensors"):
        return None
    try:
        return json.loads(
            (path if path.is_dir() else path.parent).joinpath("config.json").read_bytes()
        )
    except (OSError, ValueError):
        return None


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
