"""Trimming the seconds that a command spends on importing and on leaving."""

import atexit
import gc
import importlib
import os
import sys
from types import ModuleType


def prepare_process() -> None:
    """Call it before any heavy import."""
    # These libraries read their verbosity once, when they are imported.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Or the collector walks the libraries' objects all through the imports, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def import_torchmetrics() -> None:
    """It imports all of scipy.signal, only to see whether that has a `hamming`."""
    if "scipy.signal" in sys.modules or "torchmetrics" in sys.modules:
        return
    scipy, stand_in = importlib.import_module("scipy"), ModuleType("scipy.signal")
    vars(stand_in)["hamming"] = None
    sys.modules["scipy.signal"] = vars(scipy)["signal"] = stand_in
    try:
        importlib.import_module("torchmetrics")
    finally:
        del sys.modules["scipy.signal"], vars(scipy)["signal"]
