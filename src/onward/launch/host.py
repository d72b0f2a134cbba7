"""Building a run's objects inside someone else's program, and leaving that as it was."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from onward.engine.resume.seeding import seeded

LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "torchmetrics")


@contextmanager
def host_unchanged() -> Iterator[None]:
    """Undo what seeding, a Trainer and a typical constructor set for the whole process."""
    flags: list[tuple[Any, str]] = [
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "deterministic"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    with ExitStack() as undo:
        undo.enter_context(seeded("host"))
        undo.enter_context(warnings.catch_warnings())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        elif torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for logger in map(logging.getLogger, LOGGERS):
            undo.callback(setattr, logger, "handlers", list(logger.handlers))
            flags.append((logger, "propagate"))
        for owner, name in flags:
            undo.callback(setattr, owner, name, getattr(owner, name))
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
