"""Train and fine-tune with Lightning. Stop at any moment, resume to the same bits."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.engine.errors import OnwardError, UserError
from onward.engine.hub_kernels import without_hub_kernels
from onward.engine.lightning_alias import alias_pytorch_lightning

if TYPE_CHECKING:
    from onward.engine.run import Run
    from onward.trainer import Trainer

__all__ = ["OnwardError", "Trainer", "UserError", "load", "train"]


def __getattr__(name: str) -> Any:
    """The Trainer is imported on first use, so that `onward --help` does not wait for torch."""
    if name != "Trainer":
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    alias_pytorch_lightning()
    from onward.trainer import Trainer

    return Trainer


def train(*overrides: str, **settings: object) -> "Run":
    """Run `onward train` with these settings, and return the run, with `.folder` and `.metrics`.

    An interrupt saves the run, and the same call then continues it.
    """
    from onward.launch.calling import train_in_a_process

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
    from onward.launch.loading import load_model

    with without_hub_kernels():
        return load_model(Path(path), device, trust, config_dir)
