"""Weights that were stored under another version of transformers, which renames layers.

The library translates old names to new ones only, and for weights only. So both sides are reduced
to what a tensor is for and which block it is in, and paired by that. A tensor that finds no partner
keeps its name, for the caller to report.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.torch_internals import WRAPPER_NAMES

# What version 5.0 calls a layer, and what later ones do. Longer names come before their endings.
SYNONYMS = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention.output.dense": "o_proj",
    "intermediate.dense": "fc1",
    "output.dense": "fc2",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "weights_out": "down_proj",
}
# SwiGLU's first layer was cut in two. Its rows are those of the halves, in this order.
WHOLE, HALVES = "weights_in", ("gate_proj", "up_proj")
# Modules that only hold others come and go.
HOLDERS = {
    *("model", "vision_model", "text_model", "encoder", "layer", "layers"),
    *("attention", "self", "mlp", "relative_position_bias", "shared_position_bias"),
}
COMPILED = "_orig_mod."
Pair = tuple[list[str], list[str]]


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def uncompiled(key: str) -> str:
    """The key as it is before `torch.compile`. A layer of the user's may be called `module`."""
    return ".".join(p for p in key.split(".") if p == "module" or p not in WRAPPER_NAMES)


def role(name: str) -> tuple[str, ...]:
    """What a renaming leaves of a name: its numbers, and the words that matter."""
    name = f".{name}."
    for old, new in (SYNONYMS | dict.fromkeys(HALVES, WHOLE)).items():
        name = name.replace(f".{old}.", f".{new}.")
    return tuple(word for word in name.strip(".").split(".") if word not in HOLDERS)


@dataclass
class Renaming:
    """From stored names to those of a module."""

    pairs: list[Pair] = field(default_factory=list)
    """Stored names, and the names that take their values. A tensor with none is dropped."""
    computed: dict[str, Tensor] = field(default_factory=dict)
    """Tables of indices that follow from the config, and that only this version saves."""

    @classmethod
    def between(cls, stored: Mapping[str, Any], module: nn.Module) -> Self:
        renaming = cls(_across_compiling(stored, module))
        for prefix, model in _transformers_in(module):
            wanted = model.state_dict(prefix=prefix)
            old = [name for name in stored if name.startswith(prefix) and name not in wanted]
            old, new = _unpaired(renaming.pairs, old, [n for n in wanted if n not in stored])
            pairs = _paired(old, {name: name for name in new})
            old, new = _unpaired(pairs, old, new)
            if old and new:  # a later version's words, which the library can put as they were
                pairs += _paired(old, _names_on_disk(model, prefix, new))
                old, new = _unpaired(pairs, old, new)
            renaming.pairs += pairs + [([name], []) for name in old if _is_index(stored[name])]
            renaming.computed |= {name: wanted[name] for name in new if _is_index(wanted[name])}
        return renaming

    def weights(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return self.values(stored) | self.computed

    def values(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Anything that is kept by a weight's name, under the new names."""
        values = dict(stored)
        for old, new in self.pairs:
            if all(name in stored for name in old):
                parts = [values.pop(name) for name in old]
                values |= {name: _share(parts, place, len(new)) for place, name in enumerate(new)}
        return values


def renamed(stored: Checkpoint, module: nn.Module) -> Checkpoint:
    """The weights, their average and the moments under the module's names; `stored` if it has them.

    The moments lose their order and their groups, which `optimizer_state.adapt` gives them anew.
    """
    renaming = Renaming.between(stored.contents["state_dict"], module)
    if not (renaming.pairs or renaming.computed):
        return stored
    contents, states, described = dict(stored.contents), [], []
    for key in contents.keys() & {"state_dict", "current_model_state"}:
        contents[key] = renaming.weights(contents[key])
    for saved, about in zip(contents["optimizer_states"], stored.ours["optimizers"], strict=True):
        moments = renaming.values({about["parameters"][n]: m for n, m in saved["state"].items()})
        states.append(saved | {"state": dict(enumerate(moments.values()))})
        described.append(about | {"parameters": list(moments)})
    contents |= {"optimizer_states": states, KEY: stored.ours | {"optimizers": described}}
    return Checkpoint(stored.path, contents)


def is_from_transformers(module: nn.Module) -> bool:
    return hasattr(module, "from_pretrained") and hasattr(module, "base_model_prefix")


def _across_compiling(stored: Mapping[str, Any], module: nn.Module) -> list[Pair]:
    """`torch.compile` adds a word to the names of what it wraps."""
    wanted = module.state_dict()
    new = {name.replace(COMPILED, ""): name for name in wanted if name not in stored}
    old = {name.replace(COMPILED, ""): name for name in stored if name not in wanted}
    return [([name], [new[plain]]) for plain, name in old.items() if plain in new]


def _transformers_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if is_from_transformers(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _transformers_in(child, f"{prefix}{name}.")


def _paired(old: list[str], new: dict[str, str]) -> list[Pair]:
    """`new` gives the spelling to go by for each name. Nothing is guessed where roles coincide."""
    by_role: dict[tuple[str, ...], Pair] = defaultdict(lambda: ([], []))
    for name in sorted(old):  # which is the order of the halves
        by_role[role(name)][0].append(name)
    for name in sorted(new):
        by_role[role(new[name])][1].append(name)
    return [
        pair
        for words, pair in by_role.items()
        if sorted(map(len, pair)) in ([[1, 1], [1, 2]] if WHOLE in words else [[1, 1]])
    ]


def _unpaired(pairs: list[Pair], old: list[str], new: list[str]) -> Pair:
    paired = {name for pair in pairs for side in pair for name in side}
    return [n for n in old if n not in paired], [n for n in new if n not in paired]


def _names_on_disk(model: Any, prefix: str, names: list[str]) -> dict[str, str]:
    """As `save_pretrained` would write them: those stay the same from version to version.

    A layer that went into or out of a block is left out: what counts blocks would find others.
    """
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    on_disk = {id(tensor): key for key, tensor in revert_weight_conversion(model, state).items()}
    found = {prefix + key: prefix + on_disk.get(id(tensor), key) for key, tensor in state.items()}
    return {name: found[name] for name in names if _numbers(name) == _numbers(found[name])}


def _numbers(name: str) -> dict[int, str]:
    return {place: word for place, word in enumerate(role(name)) if word.isdecimal()}


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.dtype == torch.int64


def _share(parts: list[Any], place: int, count: int) -> Any:
    """One of `count` shares of the joined parts: of weights, or of an optimizer's states."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: _share([part[key] for part in parts], place, count) for key in first}
    if len(parts) == count or not isinstance(first, Tensor):
        return first
    # Each is a copy, as a step count that two parameters shared would be raised twice.
    return (torch.cat(parts).chunk(count)[place] if first.ndim else first).clone()
