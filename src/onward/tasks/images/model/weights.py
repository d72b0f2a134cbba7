"""Starting from a weights file (`model.weights`): what it holds, and which tensor belongs where."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.renaming import Renaming, is_from_transformers, role
from onward.engine.checkpoint.state_dicts import Match, key_splits, read_entries, state_dict_in
from onward.engine.errors import UserError
from onward.engine.text import some
from onward.inference.formats import FORMATS
from onward.inference.loading import predictor_name
from onward.inference.manifests import ExportManifest, find_export
from onward.tasks.images.model.network import OTHERS, Network, network_state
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
    others: dict[str, Tensor] = field(default_factory=dict)
    """What a classifier has outside its network, such as a second head."""


def read_weights(path: Path) -> WeightsFile:
    match find_export(path):
        case file, ExportManifest() as manifest if read := FORMATS[manifest.format].read_tensors:
            about = manifest.classes, manifest.architecture
            problem = stored_objective(vars(manifest)).problem
            tensors = read(file)
            names = [key for key in tensors if key.startswith(OTHERS)]
            others = {key.removeprefix(OTHERS): tensors.pop(key) for key in names}
            return WeightsFile(tensors, *about, {}, manifest.preprocessing, problem, others)
    entries = read_entries(path)
    if KEY in entries and predictor_name(checkpoint := Checkpoint(path, entries)):
        return _of_classifier(checkpoint)
    tensors = state_dict_in(entries, path)
    about_classes = entries[KEY]["task"] if KEY in entries else entries
    classes = _find_classes(about_classes) or _find_classes(_config_beside(path))
    return WeightsFile(tensors, classes, entries=entries)


def _of_classifier(checkpoint: Checkpoint) -> WeightsFile:
    architecture = checkpoint.task["architecture"]
    state = network_state(architecture, checkpoint.contents["state_dict"])
    task = checkpoint.task
    about = task["classes"], architecture | {"lora": None}, checkpoint.contents
    others = {k: v for k, v in checkpoint.contents["state_dict"].items() if k[:8] != "network."}
    return WeightsFile(state, *about, task["preprocessing"], stored_objective(task).problem, others)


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


@dataclass
class NetworkMatch(Match):
    sources: dict[str, str] = field(default_factory=dict)
    """The network's key for each key of the file whose tensor is used as it is."""
    head: str = ""
    """What became of the head, as a sentence."""


def match_weights(
    network: Network, file: WeightsFile, classes: list[str], problem: str = "multiclass"
) -> NetworkMatch:
    wanted = network.backbone.state_dict()
    prefix = _backbone_prefix(file.tensors, wanted, str)
    if prefix is None and is_from_transformers(network.backbone):
        prefix = _backbone_prefix(file.tensors, wanted, role)
    prefix = prefix or ""
    offered = {k.removeprefix(prefix): v for k, v in file.tensors.items() if k.startswith(prefix)}
    match = NetworkMatch()
    renaming = Renaming.between(offered, network.backbone)
    offered, used = renaming.weights(offered), {key for old, _ in renaming.pairs for key in old}
    was = {new[0]: old[0] for old, new in renaming.pairs if len(old) == len(new)}
    if is_from_transformers(network.backbone) and not wanted.keys() <= offered.keys():
        converted, sources = _in_transformers_layout(network.backbone, offered)
        offered, used = converted | offered, used | sources
    for key, ours in wanted.items():
        is_optional = key.endswith("num_batches_tracked") and key not in offered  # in older files
        if not is_optional and match.add(key, offered.get(key), ours):
            match.sources[prefix + was.get(key, key)] = f"backbone.{key}"
    match.tensors = {f"backbone.{key}": tensor for key, tensor in match.tensors.items()}
    backbone_keys = {prefix + key for key in used | wanted.keys()}
    rest = {key: value for key, value in file.tensors.items() if key not in backbone_keys}
    layer = _head_layer(rest, prefix)
    match.unexpected = [key for key in rest if key.rpartition(".")[0] != layer]
    if file.problem not in (None, problem):
        match.head = f"The head is replaced: the file's is for a {file.problem} problem."
    elif (file.architecture or {}).get("scale") != network.architecture.get("scale"):
        match.head = "The head is replaced: the file's is for other values."
    else:
        match.head = _match_head(match, network, layer, file, classes)
    return match


def _backbone_prefix(
    tensors: dict[str, Tensor], wanted: dict[str, Tensor], meaning: Callable[[str], Hashable]
) -> str | None:
    """The prefix (`model.`, `net.encoder.`, none) under which most of the backbone's keys lie."""
    votes: Counter[str] = Counter()
    known = set(map(meaning, wanted))
    for key in tensors:
        votes.update(prefix for prefix, rest in key_splits(key) if meaning(rest) in known)
    return votes.most_common(1)[0][0] if votes else None


def _in_transformers_layout(
    backbone: Any, offered: dict[str, Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    """For conversions beyond a renaming, which only the library's own loader knows.

    Returns the translated tensors, and the offered keys that they account for.
    """
    loaded, info = type(backbone).from_pretrained(
        None,
        config=backbone.config,
        state_dict=dict(offered),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    tensors = {k: v for k, v in loaded.state_dict().items() if k not in info["missing_keys"]}
    for key, shape, _ in info["mismatched_keys"]:
        tensors[key] = tensors[key].new_empty(shape)  # only its shape is reported
    unused = set(info["unexpected_keys"]) | (tensors.keys() - backbone.state_dict().keys())
    return tensors, offered.keys() - unused


def _head_layer(rest: dict[str, Tensor], prefix: str) -> str | None:
    """The one linear layer beside the backbone, if there is just one."""
    layers = [
        key.removesuffix(".weight")
        for key, tensor in rest.items()
        if key.endswith(".weight") and tensor.ndim >= 2 and tensor.shape[2:].numel() == 1
    ]
    layers = [layer for layer in layers if "pooler" not in layer and "aux" not in layer.lower()]
    # A file may hold a second model, such as an EMA: look nearest to the backbone first.
    scopes = [prefix[: index + 1] for index, letter in enumerate(prefix) if letter == "."]
    for scope in [*reversed(scopes), ""]:
        if near := [layer for layer in layers if layer.startswith(scope)]:
            return near[0] if len(near) == 1 else None
    return None


def _match_head(
    match: NetworkMatch, network: Network, layer: str | None, file: WeightsFile, classes: list[str]
) -> str:
    """Add the file's head to `match` if it is one for these classes. Say what was decided."""
    if layer is None:
        return "The head is new: the file has no head that is a single linear layer."
    weight = file.tensors[f"{layer}.weight"].flatten(1)
    bias = file.tensors.get(f"{layer}.bias", weight.new_zeros(len(weight)))
    theirs = file.classes or classes
    if len(weight) != len(classes):
        return f"The head is replaced: the file's is for {len(weight)} classes, not {len(classes)}."
    if sorted(theirs) != sorted(classes):
        others = some(name for name in theirs if name not in classes)
        return f"The head is replaced: the file's is for other classes ({others})."
    features, wanted = weight.shape[1], network.head.in_features
    if features not in (wanted, network.widths[-1]):
        return f"The head is replaced: the file's takes {features} features, not {wanted}."
    rows = [theirs.index(name) for name in classes]
    padded = nn.functional.pad(weight, (wanted - features, 0))  # it gives our taps no weight
    match.tensors |= {"head.weight": padded[rows], "head.bias": bias[rows]}
    if theirs != classes:
        return "The head is kept, with its rows put in this run's order of classes."
    match.sources[f"{layer}.bias"] = "head.bias"
    if file.tensors[f"{layer}.weight"].shape == network.head.weight.shape:
        match.sources[f"{layer}.weight"] = "head.weight"
    if file.classes is None:
        return "The head is kept. The file names no classes, so they are taken to be this run's."
    return "The head is kept: the classes are the same."


def load_weights(
    network: Network, path: str | Path, classes: list[str], problem: str = "multiclass"
) -> bool:
    """Load what fits and say what did not. Returns whether the file's head was kept."""
    file = read_weights(Path(path))
    match = match_weights(network, file, classes, problem)
    if _share_of_backbone(network, match) <= 0.5:
        name = (file.architecture or {}).get("name") or file.entries.get("arch")
        hint = f" The file says that it is {name}." if isinstance(name, str) else ""
        raise UserError(
            f"{path} does not fit this model's backbone: {match}",
            f"Set model= or model.name= to the architecture that the weights are for.{hint}",
        )
    match.load_into(network, path, f"\n{match.head}")
    return "head.weight" in match.tensors


def load_other_layers(model: Any, path: str | Path) -> None:
    """Those that the user's module has outside its network, where the file has them too."""
    own = {name for name, _ in model.named_parameters() if not name.startswith("network.")}
    if layers := {name.partition(".")[0] for name in own}:
        offered, match = read_weights(Path(path)).others, Match()
        for key, wanted in model.state_dict().items():
            if key.partition(".")[0] in layers:
                match.add(key, offered.get(key), wanted)
        match.load_into(model, f"{path}, outside the network")


def _share_of_backbone(network: Network, match: NetworkMatch) -> float:
    """How much of it is matched: by tensors or by numbers, whichever is less."""
    sizes = {f"backbone.{k}": p.numel() for k, p in network.backbone.named_parameters()}
    found = [size for key, size in sizes.items() if key in match.tensors]
    return min(len(found) / len(sizes), sum(found) / sum(sizes.values()))
