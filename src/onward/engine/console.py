"""What the user sees: our own lines and every warning on the console, and more in run.log."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO, TypeVar

from rich.console import Console
from rich.progress import track as progress_bar

from onward.engine.errors import UserError
from onward.engine.other_warnings import OnceEach, log_warning
from onward.engine.resume.signals import SIGPIPE, Stopped
from onward.engine.secrets import redact
from onward.engine.text import printable

Item = TypeVar("Item")

QUIET_SECONDS = 2  # a job shorter than this shows no progress
SECONDS_BETWEEN_LINES = 15

owns_process = False
"""True in a command's process, where Onward may change the global settings of libraries."""
log = logging.getLogger("onward")
terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Error: " if record.levelno >= logging.ERROR else "Warning: "
        text = prefix * (record.levelno >= logging.WARNING) + self.format(record)
        # Looked up each time: a live progress bar swaps the streams to keep lines above itself.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            print(printable(redact(text)), file=stream, flush=True)
        except OSError:  # a closed terminal or pipe must not end the training
            _discard(stream)


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))  # a log is read in a terminal too


@contextmanager
def printing() -> Iterator[TextIO]:
    """For a command's result. Once its reader has gone, as `head` does, the command ends."""
    try:
        yield sys.stdout
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise Stopped(SIGPIPE) from None
        raise UserError(
            f"The result cannot be printed: {error.strerror}.", "Send it to a disk with free space."
        ) from None


def show(text: str) -> None:
    with printing() as stream:
        print(printable(redact(text)), file=stream)


def aside(text: str) -> None:
    """For the user, and not for a program that reads the command's result."""
    with suppress(OSError):
        print(printable(redact(text)), file=sys.stderr, flush=True)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def start_console() -> None:
    global owns_process
    owns_process = True
    warnings.showwarning = log_warning
    _show_other_warnings()
    log.setLevel(logging.DEBUG)
    log.handlers = [ConsoleHandler(logging.INFO)]


def _show_other_warnings() -> None:
    handler = ConsoleHandler(logging.WARNING)
    handler.addFilter(OnceEach())
    logging.getLogger().handlers = [handler]


def quiet_libraries() -> None:
    """Take away the console handlers that these add for themselves when imported."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "torchmetrics"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True


def leave_talking_to_first_rank() -> None:
    _show_other_warnings()  # and no longer write to run.log
    log.setLevel(logging.ERROR)
    terminal.quiet = True


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    # The checkpoint writer reports a full disk, once.
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def silenced() -> Iterator[None]:
    """Log only errors and Python's warnings for a while, as when a trial repeats the start-up."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Pass `items` through. If that takes long, show a bar, or lines when not on a terminal."""
    total = len(items) if total is None and isinstance(items, Sized) else total
    remaining = iter(items)
    due = time.monotonic() + QUIET_SECONDS
    for done, item in enumerate(remaining, start=1):
        yield item
        if time.monotonic() < due:
            continue
        if terminal.is_terminal:
            yield from progress_bar(
                remaining, description, total, completed=done, console=terminal, transient=True
            )
        else:
            log.info("%s: %d%s", description, done, f" of {total}" if total else "")
            due = time.monotonic() + SECONDS_BETWEEN_LINES
