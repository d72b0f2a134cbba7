"""`pytorch_lightning` and `lightning.pytorch` as one package.

The two hold the same code, but a Trainer of one refuses the classes of the other.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from onward.engine.errors import UserError

ALIASES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


class _Alias(Loader):
    def __init__(self, aliases: dict[str, str]) -> None:
        self.aliases = aliases

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for alias, package in self.aliases.items():
            real = package + name.removeprefix(alias)
            if f"{name}.".startswith(f"{alias}.") and importlib.util.find_spec(real):
                return ModuleSpec(name, self, loader_state=real)
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def alias_pytorch_lightning() -> None:
    """The package that is in use serves for both. If both are, it is too late."""
    if any(isinstance(finder, _Alias) for finder in sys.meta_path):
        return
    if ALIASES.keys().isdisjoint(sys.modules):
        sys.meta_path.insert(0, _Alias(ALIASES))
    elif "lightning" not in sys.modules and _have_one_version():
        sys.meta_path.insert(0, _Alias({real: alias for alias, real in ALIASES.items()}))


def refuse_other_package(*objects: object) -> None:
    """Any that is built on a `pytorch_lightning` which could not be made Onward's Lightning."""
    if sys.modules.get("pytorch_lightning") is sys.modules.get("lightning.pytorch"):
        return
    for kind in (one if isinstance(one, type) else type(one) for one in objects):
        if any(base.__module__.startswith("pytorch_lightning.") for base in kind.__mro__):
            raise UserError(
                f"{kind.__name__} is built on pytorch_lightning, and Onward on lightning.pytorch.",
                "Make `from onward import Trainer` the program's first import, or replace "
                "`pytorch_lightning` by `lightning.pytorch` in your code.",
            )


def _have_one_version() -> bool:
    from importlib.metadata import version  # deferred: it slows `onward --help`

    return version("pytorch-lightning") == version("lightning")
