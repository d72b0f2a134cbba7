"""A copy of a checkpoint that training cannot change while it is being written."""

import copy
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import torch

from onward.engine.errors import UserError
from onward.engine.secrets import masked, redacted

HPARAMS = {"hyper_parameters": "model", "datamodule_hyper_parameters": "data"}
PLAIN = (str, int, float, bool, bytes, complex, type(None), torch.dtype, torch.device, torch.Size)


class Snapshots:
    """Copies into the same buffers every time: one extra copy in memory, and no allocation."""

    def __init__(self, encode: Callable[[Any, str], Any] = lambda value, where: None) -> None:
        """`encode` may turn any other object into tensors and plain values."""
        self.encode = encode
        self._buffers: dict[str, torch.Tensor] = {}
        self._copies: dict[Any, torch.Tensor] = {}

    def take(self, contents: dict[str, Any]) -> dict[str, Any]:
        contents = with_masked_hparams(contents)
        for key in contents.keys() & HPARAMS:
            contents[key] = {name: _storable(name, value) for name, value in contents[key].items()}
        # This names OmegaConf's class. Given any text, Lightning makes a dict that allows `cfg.lr`.
        contents |= {key: "AttributeDict" for key in contents if str(key).endswith("hparams_type")}
        spare, self._buffers, self._copies = self._buffers, {}, {}
        snapshot = self._copy(contents, "checkpoint", spare)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return snapshot

    def _copy(self, value: Any, where: str, spare: dict[str, torch.Tensor]) -> Any:
        if type(value) in PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value.detach(), where, spare.pop(where, None))
        if isinstance(value, dict):
            # An OrderedDict from state_dict() carries its layers' versions as an attribute.
            copied = copy.copy(value) if type(value).__module__ == "collections" else {}
            for key, part in value.items():  # not update(): a Counter's would add
                copied[key] = self._copy(part, f"{where}[{key!r}]", spare)
            return dict(copied) if hasattr(copied, "default_factory") else copied
        if type(value) in (list, tuple, set):
            return type(value)(self._copy(v, f"{where}[{i}]", spare) for i, v in enumerate(value))
        if type(value).__module__ == "numpy" and value.ndim == 0:
            return value.item()
        if encoded := self.encode(value, where):
            return self._copy(encoded, where, spare)
        raise UserError(
            f"{where} is a {type(value).__qualname__}, which could not be loaded again without "
            "running pickled code.",
            "Keep only tensors and plain values in state_dict() and in what on_save_checkpoint "
            "adds.",
        )

    def _copy_tensor(
        self, value: torch.Tensor, where: str, buffer: torch.Tensor | None
    ) -> torch.Tensor:
        if value.layout != torch.strided:
            return value.to("cpu", copy=True)
        if (memory := memory_of(value)) in self._copies:  # so it is written once
            return self._copies[memory]
        if buffer is None or (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
            buffer = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
        self._buffers[where] = buffer.copy_(value, non_blocking=value.is_cuda)
        self._copies |= {memory: buffer} if memory else {}
        return buffer


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Equal for two tensors that are the same numbers in the same place."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    return (
        (start := tensor.data_ptr()) and (start, tensor.shape, tensor.stride(), tensor.dtype)
    ) or None


def with_masked_hparams(contents: dict[str, Any]) -> dict[str, Any]:
    hparams = {key: _items_of(contents[key]) for key in HPARAMS if key in contents}
    return contents | {key: redacted(masked(part, HPARAMS[key])) for key, part in hparams.items()}


def _items_of(config: Any) -> dict[Any, Any]:
    """Of a dict, a Namespace or an OmegaConf node. A value that OmegaConf lacks is left out."""
    items = {}
    for key in (source := vars(config) if isinstance(config, Namespace) else config):
        with suppress(Exception):
            items[key] = source[key]
    return items


def _storable(name: str, argument: Any) -> Any:
    """A hyper-parameter, or a note in the place of one that is an object.

    The settings rebuild the object. With no note, `load_from_checkpoint` would silently take the
    argument's default. The note fails as a function and as a layer, and a keyword replaces it.
    """
    if plain_copy({"": argument}):
        return argument
    if isinstance(argument, PurePath):
        return redacted(str(argument))
    if isinstance(argument, MutableSequence | tuple):
        return [_storable(name, part) for part in argument]
    if isinstance(argument, Mapping | Namespace):
        items = redacted(masked(_items_of(argument), name))
        config = OrderedDict({key: _storable(f"{name}.{key}", part) for key, part in items.items()})
        vars(config).update(
            {str(key): part for key, part in config.items() if not hasattr(dict, str(key))}
        )
        return config  # which allows `cfg.lr` too
    advice = (
        f"{name} was a {type(argument).__name__}, and a checkpoint holds no objects: "
        f"use onward.load(path), or pass {name}=... to load_from_checkpoint"
    )
    note = OrderedDict(not_stored=advice)  # the one container whose attributes load safely
    vars(note)["__qualname__"] = f"<{advice}>"  # what torch calls it, when it refuses a layer
    return note


def plain_copy(contents: dict[str, Any]) -> dict[str, Any] | None:
    """On the CPU. None if it could not be loaded again without running pickled code."""
    with suppress(UserError):
        return Snapshots().take(contents)
    return None


def tensors_in(value: Any, where: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield where, value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if type(part) not in PLAIN:
                yield from tensors_in(part, f"{where}.{key}" if where else str(key))


def map_tensors(value: Any, change: Callable[[str, torch.Tensor], Any], where: str = "") -> Any:
    """A copy of the containers, with each tensor put through `change`, named as in `tensors_in`."""
    if isinstance(value, torch.Tensor):
        return change(where, value)
    prefix = f"{where}." if where else ""
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, part in value.items():
            copied[key] = map_tensors(part, change, f"{prefix}{key}")
        return copied
    if type(value) in (list, tuple):
        return type(value)(map_tensors(v, change, f"{prefix}{i}") for i, v in enumerate(value))
    return value
