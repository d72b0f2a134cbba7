"""Python objects as tensors and plain values, and back.

A plain value or a tuple stands for itself. Anything else becomes a record: a dict with its class
under `KIND`, its items or data under `CONTENT`, and its attributes under their names.

Reading imports nothing and calls no constructor that a record names. It makes empty objects of
classes that the program has loaded already, and sets their attributes.
"""

import math
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from operator import length_hint
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils.prune import BasePruningMethod

from onward.engine import attributes as objects
from onward.engine.attributes import COLLECTIONS, DATA, GENERATORS, PLAIN, attributes, is_open
from onward.engine.checkpoint.snapshot import memory_of
from onward.engine.secrets import masked
from onward.engine.torch_internals import hooks_of, version_of

KIND, CONTENT, ENCODED = "<kind>", "<content>", "<encoded>"
KEPT = {KIND: "kept"}
"""In the place of what each launch makes for itself, such as a logger."""
UNSAVED = {KIND: "unsaved"}
DELETED = {KIND: "deleted"}
MISSING: Any = object()
WITH_CONTENT = (Tensor, np.ndarray, *COLLECTIONS, *GENERATORS)
BYTES_OF_AN_OBJECT = 256
OPEN_ITERATOR, A_DATA_SET = "an iterator", "a data set"


class TooLarge(Exception):
    pass


class Lost(Exception):
    """A part of the value was not stored, and this launch has not made it either."""


class Encoder:
    """The reader will have the `known` objects under the same paths, and load the `weights`."""

    def __init__(self, known: Mapping[str, Any], weights: Iterable[Tensor] = ()) -> None:
        self.known = {id(value): path for path, value in known.items()}
        self.weights, self._objects = set(map(id, weights)), known.values()
        self.met: list[int] = []
        """The known objects that the encoded values refer to."""
        self.unsaved: dict[str, tuple[str, Any]] = {}
        """By path: what could not be stored, in words, and a token that changes when it does."""
        self.tensors = 0
        self._new: dict[int, tuple[str, Any]] = {}
        self._owners: dict[Any, int] | None = None

    def parts_of(self, value: Any) -> dict[str, Any]:
        """Its attributes, and itself as `CONTENT` if it has items, or data that is no weight."""
        parts = attributes(value) or {}
        if isinstance(value, WITH_CONTENT) and id(value) not in self.weights:
            parts[CONTENT] = value
        return parts

    def note_hooks(self, value: Any, path: str) -> None:
        """No checkpoint can hold those of a layer or a tensor. A resume sets pruning's again."""
        if hooks := [one for one in hooks_of(value) if not isinstance(one, BasePruningMethod)]:
            self.unsaved[f"the hooks of {path}"] = "functions", len(hooks)

    def part(self, value: Any, path: str, is_content: bool, most_bytes: float, flat: bool) -> Any:
        """An attribute, or a known object's content. `flat` allows one number a sample, no more."""
        self._bytes_left, self._flat, count = most_bytes, flat, len(self._new)
        try:
            return self._content(value, path) if is_content else self._value(value, path)
        except (TooLarge, RecursionError):
            self._new = dict(list(self._new.items())[:count])
            return self._give_up(value, path, A_DATA_SET if flat else "too large")

    def _value(self, value: Any, path: str) -> Any:
        kind: Any = type(value)
        if kind in PLAIN:
            is_secret = kind is str and masked(value, path.strip("']").replace("['", ".")) != value
            return KEPT if is_secret else value
        if id(value) in self.known:
            self.met.append(id(value))
            return {KIND: "same", CONTENT: self.known[id(value)]}
        if id(value) in self._new:
            return {KIND: "same", CONTENT: self._new[id(value)][0]}
        self._spend(BYTES_OF_AN_OBJECT)
        if kind is tuple:
            return self._content(value, path)
        if isinstance(value, PurePath):
            return {KIND: "path", CONTENT: str(value)}
        if isinstance(value, np.generic):
            return {KIND: "scalar", CONTENT: self._content(np.asarray(value), path)}
        if isinstance(value, Enum | tuple):
            content = value.name if isinstance(value, Enum) else self._content(value, path)
            return {KIND: _name(kind), CONTENT: content}
        if isinstance(value, type) and (value in (int, float) or is_open(value)):
            return {KIND: "class", CONTENT: _name(value)}
        if objects.is_service(kind) or id(value) in self.weights:
            return KEPT
        if isinstance(value, DATA):
            return self._give_up(value, path, A_DATA_SET)
        if not is_open(kind):
            is_iterator = isinstance(value, Iterator)
            return self._give_up(
                value, path, OPEN_ITERATOR if is_iterator else f"a {kind.__name__}"
            )
        return self._record(value, path)

    def _record(self, value: Any, path: str) -> dict[str, Any]:
        self._new[id(value)] = f"new {path}", value  # it is held, so that its id is not used again
        kind = type(value)
        if isinstance(value, Tensor):
            kind = nn.Parameter if isinstance(value, nn.Parameter) else Tensor
        elif _loaded_class(_name(kind)) is not kind:
            self._give_up(kind, path, f"a {kind.__name__}, whose class is made inside a function")
        self.note_hooks(value, path)
        record = {KIND: _name(kind)}
        for name, part in (attributes(value) or {}).items():
            record[name] = self._value(part, f"{path}.{name}")
        if isinstance(value, WITH_CONTENT):
            record[CONTENT] = self._content(value, path)
        return record | ({"maxlen": value.maxlen} if isinstance(value, deque) else {})

    def _content(self, value: Any, path: str) -> Any:
        if isinstance(value, GENERATORS):
            return Encoder({}).part(_generator_state(value), path, True, math.inf, False)
        if isinstance(value, Tensor | np.ndarray):
            return self._numbers(value, path)
        is_dict = isinstance(value, dict)
        if not is_dict and len(value) < self._bytes_left / 8 and PLAIN.issuperset(map(type, value)):
            self._spend(8 * len(value))
            return tuple(value)
        if self._flat and objects.is_table(value, in_data=True):
            raise TooLarge
        self._spend(8 * len(value))
        parts = tuple([self._value(item, where) for where, item in objects.items(value, path)])
        return (tuple([self._key(key, path) for key in value]), parts) if is_dict else parts

    def _key(self, key: Any, path: str) -> Any:
        if type(key) is int and key in self.known:  # as in `averages[id(parameter)]`
            return {KIND: "id", CONTENT: self.known[key]}
        return key if type(key) is str else self._value(key, f"{path} key {len(self._new)}")

    def _numbers(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor) and (owner := self._owner(value)):
            return {KIND: "same", CONTENT: owner}
        if self._flat and value.ndim > 1:
            raise TooLarge
        self._spend(np.prod(value.shape, dtype=int) * value.itemsize)
        self.tensors += 1
        if isinstance(value, Tensor):
            return "sharded" if isinstance(value, DTensor) else value.device.type, value.detach()
        if value.dtype.hasobject:
            return "O", value.shape, self._content(value.ravel().tolist(), path)
        data = value.flatten().view(np.uint8)
        # Each tensor is a file within a checkpoint, so a few bytes are better off as text.
        stored = torch.from_numpy(data) if data.size > 4096 else data.tobytes().hex()
        return np.lib.format.dtype_to_descr(value.dtype), value.shape, stored

    def _owner(self, tensor: Tensor) -> str | None:
        """The known tensor whose memory it shares, as after `kept = weight.data`."""
        if self._owners is None:
            tensors = [one for one in self._objects if isinstance(one, Tensor)][::-1]
            tensors.sort(key=lambda one: id(one) in self.weights)
            self._owners = {memory_of(one): id(one) for one in tensors} | {None: id(None)}
        owner = self._owners.get(memory_of(tensor), id(tensor))
        return self.known.get(owner) if owner != id(tensor) else None

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooLarge

    def _give_up(self, value: Any, path: str, words: str) -> dict[str, str]:
        is_sized = not isinstance(value, (type, Iterator, *DATA))
        size = version_of(value) if isinstance(value, Tensor) else is_sized and length_hint(value)
        self.unsaved[path] = words, (id(getattr(value, "__code__", value)), size)
        return KEPT if words == A_DATA_SET else UNSAVED


class Decoder:
    """`known` holds the live objects by path. `old` is what this launch has in a value's place."""

    def __init__(self, known: Mapping[str, Any], device: torch.device) -> None:
        self.objects, self.device = dict(known), device
        self._taken = set(map(id, known.values()))

    def set_part(self, holder: Any, name: str, stored: Any, path: str) -> None:
        if name == CONTENT:
            self._set_content(holder, stored, path)
            return
        old: Any = (attributes(holder) or {}).get(name, MISSING)
        if stored == DELETED:
            kind: Any = type(old)
            if not objects.is_service(kind):  # such as a hook's handle, which this launch needs
                getattr(holder, "__dict__", {}).pop(name, None)
        elif (value := self.value(stored, f"{path}.{name}", old)) is not old:
            (setattr if isinstance(holder, Tensor) else object.__setattr__)(holder, name, value)

    def value(self, stored: Any, path: str, old: Any) -> Any:
        if type(stored) is tuple:
            return tuple(self._items(stored, path, old))
        if type(stored) is not dict:
            return stored
        match stored[KIND], stored.get(CONTENT, ""):
            case "kept", _:
                return old
            case "unsaved", _ if old is not MISSING and old is not None:
                return old
            case "same", where if where in self.objects:
                return self.objects[where]
            case "id", where if where in self.objects:
                return id(self.objects[where])
            case "path", text:
                return Path(text)
            case "scalar", content:
                return self._array(content, path)[()]
            case "class", name if (kind := _loaded_class(name)) in (int, float) or is_open(kind):
                return kind
        return self._object(stored, path, old)

    def _object(self, record: dict[str, Any], path: str, old: Any) -> Any:
        is_alike = _name(type(old)) == record[KIND]
        kind: Any = type(old) if is_alike else _loaded_class(record[KIND])
        content = record.get(CONTENT)
        if issubclass(kind, Enum):
            return kind[str(content)]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self._items(content, path, old))
        if not is_open(kind):
            raise Lost(path)
        # A hook of this launch has made `old`. Others may hold it, so it is filled and stays.
        is_filled = is_alike and id(old) not in self._taken and kind not in (Tensor, np.ndarray)
        made = old if is_filled else self._make(kind, record, path)
        self.objects[f"new {path}"] = made  # the one that it replaced may live on elsewhere
        self._taken.add(id(made))
        for name in record:
            if name not in (KIND, "maxlen") or (name == "maxlen" and not isinstance(made, deque)):
                self.set_part(made, name, record[name], path)
        return made

    def _make(self, kind: Any, record: dict[str, Any], path: str) -> Any:
        content: Any = record.get(CONTENT)
        if issubclass(kind, Tensor):
            data = self._tensor(content, path)
            return nn.Parameter(data, requires_grad=False) if kind is nn.Parameter else data
        if kind is np.ndarray:
            return self._array(content, path)
        if kind is torch.Generator:
            return torch.Generator("cpu" if content[0] == "cpu" else self.device)
        if kind in (np.random.Generator, np.random.RandomState):
            name = self.value(content[0], path, MISSING)["bit_generator"]
            return kind({k.__name__: k for k in np.random.BitGenerator.__subclasses__()}[name]())
        made = objects.compiled_base(kind).__new__(kind)
        if isinstance(made, deque):
            deque.__init__(made, (), record["maxlen"])
        elif isinstance(made, nn.Module):
            base = LightningModule if isinstance(made, LightningModule) else nn.Module
            base.__init__(made)  # for its bookkeeping
        return made

    def _set_content(self, target: Any, content: Any, path: str) -> None:
        if content in (KEPT, UNSAVED):
            return
        if isinstance(target, GENERATORS):
            _set_generator_state(target, self.value(content, path, MISSING)[-1])
        elif isinstance(target, np.ndarray):
            target[...] = self._array(content, path)
        elif isinstance(target, Tensor):
            data = self._tensor(content, path)
            fits = (data.shape, data.dtype, data.layout) == (
                target.shape,
                target.dtype,
                torch.strided,
            )
            if fits and type(content) is tuple:  # or else it is a view of another
                target.detach().copy_(data)
            else:
                target.data = data
        elif isinstance(target, dict):
            parts = dict(zip(self._items(content[0], path, ()), content[1], strict=True))
            base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
            old = dict(target)
            new = {
                key: self.value(stored, where, old.get(key, MISSING))
                for key, (where, stored) in zip(parts, objects.items(parts, path), strict=True)
            }
            base.clear(target)  # past any method of the user's, which may count or refuse
            for key in (key for key in new if new[key] is not MISSING):
                base.__setitem__(target, key, new[key])
        else:
            items, base = self._items(content, path, target), objects.compiled_base(type(target))
            base.clear(target)
            (set.update if base is set else base.extend)(target, items)

    def _items(self, stored: Any, path: str, old: Any) -> list[Any]:
        held = dict(enumerate(old)) if isinstance(old, list | tuple | deque) else {}
        made = (self.value(v, f"{path}[{n}]", held.get(n, MISSING)) for n, v in enumerate(stored))
        return [None if item is MISSING else item for item in made]

    def _tensor(self, content: Any, path: str) -> Tensor:
        if isinstance(content, dict):
            return self.value(content, path, MISSING).detach()
        place, data = content
        like = next((t for t in self.objects.values() if isinstance(t, DTensor)), None)
        if place == "sharded" and like is not None:
            mesh, placements = like.device_mesh, like.placements
            return distribute_tensor(
                data.contiguous(), mesh, placements, src_data_rank=None
            ).clone()
        return data.to("cpu" if place == "cpu" else self.device, copy=True)

    def _array(self, content: Any, path: str) -> np.ndarray:
        descriptor, shape, data = content
        dtype = np.lib.format.descr_to_dtype(descriptor)
        if dtype.hasobject:
            return np.fromiter(self._items(data, path, ()), dtype, len(data)).reshape(shape)
        raw = bytes.fromhex(data) if isinstance(data, str) else data.numpy()
        return np.ndarray(shape, dtype, raw).copy()


def trainers_objects(trainer: Any) -> dict[str, Any]:
    """What a scheduler's state may refer to."""
    return {f"optimizers[{place}]": one for place, one in enumerate(trainer.optimizers)}


def encode_object(value: Any, path: str, known: Mapping[str, Any]) -> dict[str, Any] | None:
    """For one that a `state_dict` or a hook has put into a checkpoint. None if it cannot be."""
    stored = (encoder := Encoder(known)).part(value, path, False, math.inf, False)
    return None if encoder.unsaved or stored == KEPT else {ENCODED: stored, "path": path}


def decode_objects(contents: Any, known: Mapping[str, Any]) -> Any:
    """In place. What refers to an object that is not yet `known` stays as it is."""
    if isinstance(contents, dict) and ENCODED in contents:
        with suppress(Lost):
            return Decoder(known, torch.device("cpu")).value(
                contents[ENCODED], contents["path"], None
            )
    elif isinstance(contents, dict | list):
        for key in list(contents) if isinstance(contents, dict) else range(len(contents)):
            contents[key] = decode_objects(contents[key], known)
    elif type(contents) is tuple:
        return tuple(decode_objects(part, known) for part in contents)
    return contents


def _generator_state(generator: Any) -> tuple[Any, ...]:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.RandomState):
        return (generator.get_state(legacy=False),)
    is_numpys = isinstance(generator, np.random.Generator)
    return (generator.bit_generator.state if is_numpys else generator.getstate(),)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _loaded_class(name: str) -> Any:
    """`object`, which is of no use, if there is none."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr itself may import
    return found if isinstance(found, type) else object
