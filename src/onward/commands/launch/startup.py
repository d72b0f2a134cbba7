"""Trimming the seconds that a command spends on importing and on leaving."""

import atexit
import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any


def prepare_process() -> None:
    """Call it before any heavy import."""
    # These libraries read their verbosity once, when they are imported.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Or the collector walks the libraries' objects all through the imports, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def import_torchmetrics() -> None:
    """Without two slow libraries that it imports and hardly uses.

    It looks whether scipy.signal has a `hamming`, and keeps two of transformers' classes for
    BERTScore.
    """
    if {"scipy.signal", "transformers", "torchmetrics"} & sys.modules.keys():
        return
    scipy = importlib.import_module("scipy")
    signal, transformers = ModuleType("scipy.signal"), ModuleType("transformers")
    vars(signal)["hamming"] = None
    vars(transformers)["__getattr__"] = _TransformersClass
    vars(scipy)["signal"] = signal
    sys.modules.update({"scipy.signal": signal, "transformers": transformers})
    try:
        importlib.import_module("torchmetrics")
    finally:
        del sys.modules["scipy.signal"], sys.modules["transformers"], vars(scipy)["signal"]


class _TransformersClass:
    """Imports the library when one of the class's methods is first asked for."""

    def __init__(self, name: str) -> None:
        if not name[0].isupper():
            raise AttributeError(name)
        self._name = name

    def __getattr__(self, method: str) -> Any:
        return getattr(getattr(importlib.import_module("transformers"), self._name), method)
