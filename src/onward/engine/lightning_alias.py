"""In Onward's own processes, `import pytorch_lightning` gives `lightning.pytorch`.

The two packages hold the same code, but a Trainer of one refuses the classes of the other.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ALIASES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


class _Alias(Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package in ALIASES and importlib.util.find_spec(real := ALIASES[package] + dot + rest):
            return ModuleSpec(name, self, loader_state=real)
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def alias_pytorch_lightning() -> None:
    """Not once the real package is in use: half of each would be worse than either."""
    if ALIASES.keys().isdisjoint(sys.modules):
        sys.meta_path.insert(0, _Alias())
