"""Train and fine-tune with Lightning. Stop at any moment, resume to the same bits."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.engine.errors import OnwardError, UserError
from onward.engine.hub_kernels import without_hub_kernels
from onward.engine.lightning_alias import alias_pytorch_lightning

if TYPE_CHECKING:
    from onward.config.settings import Settings
    from onward.engine.run import Run
    from onward.program import instantiate
    from onward.trainer import Trainer

__all__ = [
    "OnwardError",
    "Settings",
    "Trainer",
    "UserError",
    "instantiate",
    "load",
    "main",
    "train",
]
_MODULES = {"Settings": "config.settings", "Trainer": "trainer", "instantiate": "program"}


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that `onward --help` does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    alias_pytorch_lightning()
    return getattr(import_module(f"onward.{_MODULES[name]}"), name)


def main(
    config_path: str | None = None, config_name: str = "train"
) -> Callable[[Callable[[Any], Any]], Callable[[], None]]:
    """Make a function of the settings a training program, as `hydra.main` does.

    Calling the result reads the command line, opens the run or continues it, and calls the function
    once on each device. `config_path` is a folder of configs, relative to the function's file.
    """
    try:
        from onward.cli import as_program
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}.\nFix: run `make install`, then `source .venv/bin/activate`.")
    return partial(as_program, config_path=config_path, config_name=config_name)


def train(*overrides: str, **settings: object) -> "Run":
    """Run `onward train` with these settings, and return the run, with `.folder` and `.metrics`.

    An interrupt saves the run, and the same call then continues it.
    """
    from onward.child import train_in_a_process

    keywords = (f"{key}={'null' if value is None else value}" for key, value in settings.items())
    return train_in_a_process([*overrides, *keywords])


def load(
    path: str | PathLike[str],
    device: str = "auto",
    trust: Collection[str] = (),
    config_dir: str | PathLike[str] | None = None,
) -> Any:
    """Open an export, a checkpoint or a run folder (its best checkpoint), ready for inference.

    It returns the task's Predictor, or else your own LightningModule. It builds only Onward's
    classes, those in `trust`, and those that the configs in `config_dir` name. That is `conf` or
    `configs` in the working directory, unless you give another.
    """
    # Deferred, so that `import onward` and `onward --help` do not wait for torch.
    from onward.inference.without_torch import load_onnx

    if (model := load_onnx(Path(path), device)) is not None:
        return model
    from onward.inference.loading import load_model

    with without_hub_kernels():
        return load_model(Path(path), device, trust, config_dir)
