"""Train and fine-tune with Lightning. Stop at any moment, resume to the same bits."""

from collections.abc import Collection
from os import PathLike
from typing import Any

from onward import moved

moved.keep_importable()


def load(path: str | PathLike[str], device: str = "auto", trust: Collection[str] = ()) -> Any:
    """Open an export, a checkpoint or a run folder (its best checkpoint) as its task's Predictor.

    `trust` names classes of your own that it may build, such as a backbone.
    """
    # Deferred, so that `import onward` and `onward --help` do not wait for torch.
    from onward.inference.exports import load_predictor

    return load_predictor(str(path), device=device, trusted=trust)
