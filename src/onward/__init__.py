"""Train and fine-tune with Lightning. Stop at any moment, resume to the same bits."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

from onward import moved

moved.keep_importable()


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
    from onward.launch.loading import load_model

    return load_model(Path(path), device, trust, config_dir)
