"""Building a run's objects inside someone else's program, and leaving that as it was."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from onward.engine.resume.seeding import seeded

LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "torchmetrics")
SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_num_threads, torch.set_num_threads),
    (
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (torch.get_default_dtype, torch.set_default_dtype),
]


@contextmanager
def global_state_kept() -> Iterator[None]:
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
        for read, write in SETTINGS:
            undo.callback(_put_back, read, write, read())
        for logger in map(logging.getLogger, LOGGERS):
            undo.callback(setattr, logger, "handlers", list(logger.handlers))
            flags.append((logger, "propagate"))
        for owner, name in flags:
            undo.callback(setattr, owner, name, getattr(owner, name))
        yield


def _put_back(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
    if read() != value:  # a setter does more than store the value
        write(value)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
