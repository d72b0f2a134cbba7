"""Digests of a run's live state, by the names under which its author would look for it.

It does not ask what a checkpoint holds, so it also sees what no checkpoint holds.
"""

import inspect
import itertools
import math
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import PurePath
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from onward.engine.drill.course import ATTRIBUTE, BUFFER, WEIGHT

MOST_OBJECTS, MOST_ITEMS, MOST_NUMBERS, MOST_DEPTH = 20_000, 1000, 2**20, 12
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
PLAIN = (str, bytes, int, float, complex, type(None), np.generic)
SEEN_ELSEWHERE = (Trainer, Logger, Optimizer, LRScheduler, Metric, nn.Parameter, ModuleType)


def saved_state(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """What is in the `state_dict`s, with each cause before its effects."""
    weights = dict(module.named_parameters(remove_duplicate=False))
    state, data = module.state_dict(), trainer.datamodule  # type: ignore[attr-defined]
    return {
        "datamodule": data.state_dict() if data else {},
        "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},  # type: ignore[attr-defined]
        **{BUFFER + name: value for name, value in state.items() if name not in weights},
        "precision": trainer.precision_plugin.state_dict(),
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        **{WEIGHT + name: value for name, value in state.items() if name in weights},
    }


def other_state(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """The attributes of the user's objects, and the variables of the user's Python modules."""
    roots: dict[str, Any] = {"model": module, "datamodule": trainer.datamodule}  # type: ignore[attr-defined]
    for number, callback in enumerate(trainer.callbacks):  # type: ignore[attr-defined]
        name = type(callback).__name__
        roots[f"{name}[{number}]" if name in roots else name] = callback
    roots |= {name: dict(vars(code)) for name, code in list(sys.modules.items()) if _is_users(name)}
    walk = Walk(package=type(module).__module__.partition(".")[0])  # which may be installed
    return {ATTRIBUTE + name: walk.plain(root) for name, root in roots.items()}


class Walk:
    """Turns objects into containers of tensors and plain values, within bounds."""

    def __init__(self, opens_libraries: bool = False, package: str = "") -> None:
        self.opens_libraries, self.package = opens_libraries, package
        self._seen: dict[int, Any] = {}

    def plain(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, SEEN_ELSEWHERE) or is_lazy(value) or depth > MOST_DEPTH:
            return None
        if isinstance(value, (*PLAIN, Tensor, np.ndarray, PurePath)):
            is_large = (
                math.prod(getattr(value, "shape", ())) > MOST_NUMBERS and not self.opens_libraries
            )
            return None if is_large else value
        if id(value) in self._seen or len(self._seen) > MOST_OBJECTS:
            return None
        self._seen[id(value)] = value  # which keeps its id from being used again
        if isinstance(value, dict | list | tuple | deque | set) and len(value) > MOST_ITEMS:
            return len(value)
        parts = self._parts(value)
        if not isinstance(parts, Mapping):
            return parts
        named = {key: part for key, part in parts.items() if isinstance(key, str | int)}
        return {k: self.plain(v, depth + 1) for k, v in named.items() if str(k)[:2] != "__"}

    def _parts(self, value: Any) -> Any:
        """By name, or else one value that stands for the whole."""
        match value:
            case dict():
                return value
            case list() | tuple() | deque() | set():
                if all(isinstance(item, PLAIN) for item in value):
                    return str(sorted(map(str, value)) if isinstance(value, set) else list(value))
                return None if isinstance(value, set) else dict(enumerate(value))
            case np.random.Generator():
                return str(value.bit_generator.state)
            case np.random.RandomState():
                return str(value.get_state())
            case torch.Generator():
                return value.get_state()
            case random.Random() if not isinstance(value, random.SystemRandom):
                return str(value.getstate())
            case itertools.count():
                return repr(value)
            case GeneratorType():
                return inspect.getgeneratorlocals(value)
            case Iterator() if type(value).__module__ == "builtins":
                return operator.length_hint(value)
            case partial():
                return {"func": value.func, "args": value.args, **value.keywords}
            case FunctionType() if self._opens(value):
                closure = {}
                with suppress(ValueError):  # a variable that is not yet assigned
                    cells = (cell.cell_contents for cell in value.__closure__ or ())
                    closure = dict(zip(value.__code__.co_freevars, cells, strict=True))
                return closure | vars(value) | {"defaults": value.__defaults__}
            case type():
                return dict(vars(value)) if self._opens(value) else None
        is_open, attributes = self._opens(type(value)), dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            own = {k: v for k, v in attributes.items() if is_open or not k.startswith("_")}
            own = {key: part for key, part in own.items() if key not in _machinery()}
            return own | dict(value.named_children()) | dict(value.named_buffers(recurse=False))
        return attributes if is_open or type(value).__name__.endswith("Namespace") else None

    def _opens(self, code: Any) -> bool:
        name = str(code.__module__)
        is_own = name.partition(".")[0] == self.package != "onward" or _is_users(name)
        return self.opens_libraries or is_own


@cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or module.partition(".")[0] in ("onward", "__mp_main__"):
        return False
    return (
        PurePath(file).is_absolute() and not file.startswith(LIBRARIES) and "-packages" not in file
    )


@cache
def _machinery() -> set[str]:
    return set(vars(LightningModule())) - {"training"}
