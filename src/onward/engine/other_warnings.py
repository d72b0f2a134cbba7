"""Warnings and logged errors of the user's code and of libraries. The console shows each once."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import psutil

SHOWN = "ONWARD_SHOWN_WARNINGS"
"""Names the folder in which a command's ranks and loader workers note what they have shown."""
ABOUT_THE_ENGINE = (
    r"It is recommended to use `self\.log\(.*sync_dist=True",
    r"Checkpoint directory .* exists and is not empty",
    r"Be aware that when using `ckpt_path`, callbacks used to create the checkpoint",
    r"find_unused_parameters=True was specified in DDP constructor",
)
"""Lightning's advice about what `onward.Trainer` does itself, or on purpose."""
NOISE = (
    *ABOUT_THE_ENGINE,
    # The same for what the commands do.
    r"Found \d+ module\(s\) in eval mode at the start",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"Attribute .* is an instance of `nn\.Module` and is already saved",
    r"in `LightningModule` but have passed in a `LightningDataModule`",  # as data=null does
    r"You requested to overfit but enabled train dataloader shuffling",
    r"[GT]PU available but not used",
    r"The `srun` command is available on your system but is not used",
    r"Precision \S+ is not supported by the model summary",
    # Lightning's own use of torch, which no user can change.
    r"Detected call of `lr_scheduler\.step\(\)` before",  # when fp16's scaler skips a first step
    r"'pin_memory' argument is set as true but",  # `from_datasets` always sets it
    r"torch\.distributed\.nn\.functional\.all_gather is deprecated",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)
NOISY_LOGGERS = ("paramiko", "urllib3", "aiobotocore", "botocore")
"""They log each failed attempt at a connection. Onward reports the outage itself."""


class OnceEach(logging.Filter):
    """Lets through what is not Onward's own, not known noise, and not on the console yet."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.partition(".")[0] in ("onward", *NOISY_LOGGERS) or _prints_itself(record):
            return False
        text = record.getMessage()
        if any(re.search(noise, text) for noise in NOISE):
            return False
        # A Python warning often comes again with the shapes of a shorter batch.
        key = re.sub(r"\d", "", text) if record.name == "py.warnings" else text
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new and _is_first_to_show(key)


def log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """For `warnings.showwarning`. Python warns only once, so `silenced` must not drop it."""
    text = f"{message} ({filename}, line {lineno})"
    logger = logging.getLogger("py.warnings")
    logger.handle(logger.makeRecord(logger.name, logging.WARNING, filename, lineno, text, (), None))


@contextmanager
def without_advice_on_the_engine() -> Iterator[None]:
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", f".*({'|'.join(ABOUT_THE_ENGINE)})")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        if ours in warnings.filters and ours not in before:  # filters that the fit added stay
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


@contextmanager
def shared_among_children_of(pid: int) -> Iterator[None]:
    """The folder is made only if there is a warning to show."""
    name = f"onward-warnings-{pid}-{psutil.Process(pid).create_time()}"
    os.environ[SHOWN] = folder = str(Path(tempfile.gettempdir(), name))
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_first_to_show(key: str) -> bool:
    try:
        (folder := Path(os.environ[SHOWN])).mkdir(0o700, exist_ok=True)
        (folder / hashlib.sha256(ascii(key).encode()).hexdigest()).touch(exist_ok=False)
    except (KeyError, OSError) as error:  # if in doubt, it is shown
        return not isinstance(error, FileExistsError)
    return True


def _prints_itself(record: logging.LogRecord) -> bool:
    logger = logging.getLogger(record.name)
    while logger.parent:
        if any(type(handler) is logging.StreamHandler for handler in logger.handlers):
            return True
        logger = logger.parent
    return False
