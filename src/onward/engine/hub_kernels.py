"""Keeping transformers from downloading kernels.

On a GPU, a model from `from_pretrained` would fetch compiled code from the Hugging Face hub, at no
fixed version, and fail offline. The same model built from its config would not, so a run and its
resume would compute differently.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "USE_HUB_KERNELS"


def turn_off_hub_kernels() -> None:
    """For this process and those that it starts, unless the user has set the variable."""
    os.environ.setdefault(VARIABLE, "NO")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """For building a model in someone else's process. The model keeps the choice."""
    was_set = VARIABLE in os.environ
    turn_off_hub_kernels()
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(VARIABLE, None)
