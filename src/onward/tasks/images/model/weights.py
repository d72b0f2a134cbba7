"""Starting from a weights file (`model.weights`): which of its tensors belongs where."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward.engine.checkpoint.renaming import Renaming, is_from_transformers, role
from onward.engine.checkpoint.state_dicts import describe_fit
from onward.engine.errors import UserError
from onward.engine.text import some
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.weights_file import WeightsFile, read_weights

log = logging.getLogger(__name__)


@dataclass
class Match:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """What is ready to load, by the network's keys."""
    sources: dict[str, str] = field(default_factory=dict)
    """The network's key for each key of the file whose tensor is used as it is."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    head: str = ""
    """What became of the head, as a sentence."""


def match_weights(
    network: Network, file: WeightsFile, classes: list[str], problem: str = "multiclass"
) -> Match:
    wanted = network.backbone.state_dict()
    prefix = _backbone_prefix(file.tensors, wanted, str)
    if prefix is None and is_from_transformers(network.backbone):
        prefix = _backbone_prefix(file.tensors, wanted, role)
    prefix = prefix or ""
    offered = {k.removeprefix(prefix): v for k, v in file.tensors.items() if k.startswith(prefix)}
    match = Match()
    renaming = Renaming.between(offered, network.backbone)
    offered, used = renaming.weights(offered), {key for old, _ in renaming.pairs for key in old}
    was = {new[0]: old[0] for old, new in renaming.pairs if len(old) == len(new)}
    if is_from_transformers(network.backbone) and not wanted.keys() <= offered.keys():
        converted, sources = _in_transformers_layout(network.backbone, offered)
        offered, used = converted | offered, used | sources
    for key, ours in wanted.items():
        if key not in offered:
            if not key.endswith("num_batches_tracked"):  # older files have no such counter
                match.missing.append(key)
        elif offered[key].shape != ours.shape:
            match.misshapen.append(f"{key} {tuple(offered[key].shape)}, not {tuple(ours.shape)}")
        else:
            match.tensors[f"backbone.{key}"] = offered[key]
            match.sources[prefix + was.get(key, key)] = f"backbone.{key}"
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
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if meaning(key[start:]) in known)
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
    match: Match, network: Network, layer: str | None, file: WeightsFile, classes: list[str]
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
            f"{path} does not fit this model's backbone: {_account(match)}",
            f"Set model= or model.name= to the architecture that the weights are for.{hint}",
        )
    if broken := [key for key, tensor in match.tensors.items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{path} holds weights that are not finite: {some(broken)}.",
            "Use a file saved before that training diverged.",
        )
    network.load_state_dict(match.tensors, strict=False)
    clean = not (match.missing or match.misshapen or match.unexpected)
    level = logging.INFO if clean else logging.WARNING
    log.log(level, "Weights from %s: %s\n%s", path, _account(match), match.head)
    return "head.weight" in match.tensors


def _share_of_backbone(network: Network, match: Match) -> float:
    """How much of it is matched: by tensors or by numbers, whichever is less."""
    sizes = {f"backbone.{k}": p.numel() for k, p in network.backbone.named_parameters()}
    found = [size for key, size in sizes.items() if key in match.tensors]
    return min(len(found) / len(sizes), sum(found) / sum(sizes.values()))


def _account(match: Match) -> str:
    return describe_fit(len(match.tensors), match.missing, match.unexpected, match.misshapen)
