"""What a module collects in lists, for `on_train_epoch_end` to reduce. Each rank has its own."""

import logging
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection

from onward.engine.checkpoint.snapshot import plain_copy, tensors_in

log = logging.getLogger(__name__)
ARRAY = "numpy.ndarray"


class StepOutputs:
    """The module's lists, and dicts of lists, whose length has changed since the fit began."""

    def __init__(self, module: LightningModule) -> None:
        self.module, self._start = module, _lengths(module)
        self._unsaved: set[str] = set()

    def saved(self) -> dict[str, Any]:
        saved = {}
        for name, length in _lengths(self.module).items():
            if length == self._start.get(name, -1):
                continue
            value = getattr(self.module, name)
            if copied := plain_copy({"items": apply_to_collection(value, np.ndarray, _packed)}):
                saved[name] = copied | {
                    "on_device": any(not t.is_cpu for _, t in tensors_in(value))
                }
            elif name not in self._unsaved:
                self._unsaved.add(name)
                log.warning(
                    "self.%s holds objects that cannot be saved. A resume loses them.", name
                )
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        for name, kept in saved.items():
            items = _unpacked(kept["items"])
            items = move_data_to_device(items, self.module.device) if kept["on_device"] else items
            if isinstance(held := getattr(self.module, name, None), dict):
                held.clear()  # it may be a defaultdict
                held.update(items)
            else:
                setattr(self.module, name, items)


def _lengths(module: LightningModule) -> dict[str, int]:
    lengths, stock = {}, vars(LightningModule())
    for name, value in sorted(vars(module).items()):
        lists = value.values() if isinstance(value, dict) else [value]
        is_stock = name in stock or name.startswith("_hparams")
        if not is_stock and all(type(one) is list for one in lists):
            lengths[name] = sum(map(len, lists))
    return lengths


def _packed(array: np.ndarray) -> Any:
    return {ARRAY: torch.from_numpy(array.copy())} if array.dtype.kind in "biuf" else array


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            value[ARRAY].numpy() if ARRAY in value else {k: _unpacked(v) for k, v in value.items()}
        )
    return type(value)(map(_unpacked, value)) if type(value) in (list, tuple) else value
