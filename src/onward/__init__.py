"""Train and fine-tune image classifiers. Stop at any moment, resume to the same bits."""

from os import PathLike
from typing import TYPE_CHECKING

from onward import moved

if TYPE_CHECKING:
    from onward.tasks.images.predictor import Classifier

moved.keep_importable()


def load(path: str | PathLike[str], device: str = "auto") -> "Classifier":
    """Open an export, a checkpoint or a run folder (its best checkpoint) for `.predict(images)`."""
    # Deferred, so that `import onward` and `onward --help` do not wait for torch.
    from onward.inference.loading import load_classifier

    return load_classifier(str(path), device=device)
