"""Looking into a user's objects: what they hold at any depth, and which ones to leave alone."""

import random
import re
import sys
import sysconfig
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from io import IOBase
from itertools import count
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchmetrics import Metric

from onward.engine.torch_internals import REGISTRIES

PLAIN = frozenset({str, int, float, bool, bytes, complex, type(None), torch.dtype, torch.Size})
COLLECTIONS = (dict, list, deque, set)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
DATA = (Dataset, DataLoader, Sampler, LightningDataModule)
SERVICES = re.compile(
    r"(onward\.(engine|trainer|program|config|inference|task|tasks\.images)"  # not a clone's tasks
    r"|(pytorch_)?lightning|lightning_fabric|logging|loguru|rich|matplotlib|fsspec|boto\w+"
    r"|_?thread(ing)?|multiprocessing|concurrent|weakref|wandb|mlflow|comet_ml|clearml|optuna"
    r"|neptune|aim|litlogger|tensorboardX?|tqdm|requests|httpx|urllib3|h5py|zarr"
    r"|torch\.(_dynamo|cuda|distributed|profiler|nn\.parallel|utils\.(hooks|tensorboard)))(\.|$)"
)
SEALED = re.compile(r"(omegaconf|pandas|polars|PIL|scipy|torch\.(jit|utils\.data\.dataloader))\b")
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
LONGEST, LONGEST_IN_DATA = 10_000, 100
"""A longer collection is a table, and the objects in it are not looked into."""


@lru_cache(4096)
def is_service(kind: Any) -> bool:
    """A logger, file, lock, Trainer or the like. Each launch makes its own, or restores it."""
    if issubclass(kind, (Tensor, nn.Module, LightningDataModule, ModelPruning, *COLLECTIONS)):
        return False  # of Lightning's callbacks, only ModelPruning does not save its own state
    if issubclass(kind, (IOBase, datetime, torch.device, np.memmap, random.SystemRandom)):
        return True
    is_resource = hasattr(kind, "__del__") or (hasattr(kind, "close") and _is_sealed(kind))
    if is_resource and not (issubclass(kind, Iterator) or is_users(kind.__module__)):
        return True
    # A user's callback or data set may have state of its own, whatever it inherits from.
    bases = [kind] if issubclass(kind, (Callback, *DATA)) else kind.__mro__
    return any(SERVICES.match(str(base.__module__)) for base in bases)


@lru_cache(4096)
def is_open(kind: Any) -> bool:
    """Whether its attributes and its items are all that there is to such an object."""
    if is_service(kind):
        return False
    if kind is np.ndarray or issubclass(kind, (Tensor, *COLLECTIONS, *GENERATORS)):
        return True
    return issubclass(kind, SimpleNamespace | Namespace) or not _is_sealed(kind)


def is_users(module: str) -> bool:
    """As opposed to an installed library's. A notebook's code has no file."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if module in ("__main__", "__mp_main__") or not isinstance(file, str):
        return module in ("__main__", "__mp_main__")
    is_installed = file.startswith(LIBRARIES) or "-packages" in file or not file.endswith(".py")
    return not (is_installed or SERVICES.match(module) or module.startswith("torch."))


def compiled_base(kind: type) -> Any:
    """The class that allocates its objects."""
    return next(b for b in kind.__mro__ if isinstance(vars(b).get("__new__"), BuiltinFunctionType))


def attributes(value: Any) -> dict[str, Any] | None:
    """Without the libraries' bookkeeping. None if it cannot be looked into."""
    kind: Any = type(value)
    if kind in COLLECTIONS:
        return {}
    if not is_open(kind) or isinstance(value, DataLoader):
        return _wrapped(value)
    if isinstance(value, Tensor):
        return {"requires_grad": value.requires_grad, "grad": value.grad} if value.is_leaf else {}
    if isinstance(value, (np.ndarray, *GENERATORS)):
        return {}
    state: Any = object.__getstate__(value) or {}
    state = (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # with __slots__
    hidden = _bookkeeping(kind)
    found = {k: v for k, v in state.items() if k not in hidden and str(k)[:2] != "__"}
    return found | {"default_factory": value.default_factory} if kind is defaultdict else found


def items(collection: Any, path: str) -> Iterable[tuple[str, Any]]:
    """Each with its path, as Python code would reach it."""
    if not isinstance(collection, dict):
        return ((f"{path}[{place}]", item) for place, item in enumerate(collection))
    holder, _, name = path.rpartition(".")
    if name in REGISTRIES:
        return ((f"{holder}.{key}", item) for key, item in collection.items())
    return (
        (f"{path}[{key!r}]" if type(key) is str else f"{path}[#{place}]", item)
        for place, (key, item) in enumerate(dict.items(collection))
    )


def reachable(
    roots: dict[str, Any], passes_over: Callable[[Any], bool] = lambda value: False
) -> Iterator[tuple[str, Any, bool]]:
    """Each object that can change, by its shortest path, and whether it is a part of the data."""
    seen, waiting = set(), deque((path, root, False) for path, root in roots.items())
    while waiting:
        path, value, in_data = waiting.popleft()
        held = {} if isinstance(value, tuple) else attributes(value)
        if held is None or id(value) in seen or passes_over(value):
            continue
        seen.add(id(value))
        in_data = in_data or isinstance(value, DATA)
        if not isinstance(value, tuple):
            yield path, value, in_data
        parts = [(f"{path}.{name}", part) for name, part in held.items()]
        if isinstance(value, dict | list | deque | tuple) and not is_table(value, in_data):
            parts += items(value, path)
        waiting += [(where, part, in_data) for where, part in parts if type(part) not in PLAIN]


def is_table(collection: Any, in_data: bool) -> bool:
    return len(collection) > (LONGEST_IN_DATA if in_data else LONGEST)


def users_objects(trainer: Any) -> dict[str, Any]:
    """The module, the data module and the callbacks, under the names that paths begin with."""
    roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
    for callback in trainer.callbacks:
        names = (type(callback).__name__ + f"#{n}" * (n > 1) for n in count(1))
        roots[next(name for name in names if name not in roots)] = callback
    return roots


def is_restored_elsewhere(trainer: Any) -> Callable[[Any], bool]:
    """Optimizers, schedulers and the module's metrics are saved. A stream is read again."""
    held = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    held += [layer for layer in trainer.lightning_module.modules() if isinstance(layer, Metric)]
    ids = set(map(id, held))
    return lambda value: id(value) in ids or isinstance(value, IterableDataset)


def _is_sealed(kind: type) -> bool:
    home = str(kind.__module__)
    is_listed = home.partition(".")[0] in sys.stdlib_module_names or SEALED.match(home)
    return bool(is_listed) or compiled_base(kind) is not object


def _wrapped(value: Any) -> dict[str, Any] | None:
    """What a loader or a function holds on to."""
    match value:
        case DataLoader():
            names = "dataset", "sampler", "batch_sampler", "collate_fn"
            return {name: getattr(value, name) for name in names}
        case partial():
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        case MethodType():
            return {"__self__": value.__self__}
        case FunctionType() if value.__closure__ and is_users(
            value.__globals__.get("__name__", "")
        ):
            return dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
        case CellType():
            with suppress(ValueError):  # its variable has no value yet
                return {"cell_contents": value.cell_contents}
    return None


@lru_cache(4096)
def _bookkeeping(kind: type) -> set[str]:
    """With the names of methods, which wrappers such as DDP replace on the object."""
    hidden = {k for b in kind.__mro__ for k, v in vars(b).items() if isinstance(v, FunctionType)}
    for base in {nn.Module, LightningModule, LightningDataModule}.intersection(kind.__mro__):
        hidden |= vars(base()).keys() - {"training", *REGISTRIES}
    return hidden | {"_hparams_initial", *("log", "log_dict") * issubclass(kind, Callback)}
