"""What the user sees: our own lines and every warning on the console, and more in run.log."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.segment import ControlType

from onward.engine import errors
from onward.engine.errors import UserError
from onward.engine.other_warnings import OnceEach, log_warning
from onward.engine.resume.signals import SIGPIPE, Stopped
from onward.engine.secrets import redact
from onward.engine.text import duration, printable

Item = TypeVar("Item")

QUIET_SECONDS = 2  # a job shorter than this shows no progress
SECONDS_BETWEEN_LINES = 15
SECONDS_BETWEEN_BARS = 0.25
BAR_WIDTH = 24

owns_process = False
"""True in a command's process, where Onward may change the global settings of libraries."""
log = logging.getLogger("onward")
terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Error: " if record.levelno >= logging.ERROR else "Warning: "
        text = prefix * (record.levelno >= logging.WARNING) + self.format(record)
        # Looked up each time: a progress bar swaps the streams, to make way for what is printed.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            _write_line(text, stream)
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
        _write_line(text, sys.stderr)


def _write_line(text: str, stream: TextIO) -> None:
    """In one write. Unbuffered, `print` makes two, and another rank's line may come in between."""
    stream.write(printable(redact(text)) + "\n")
    stream.flush()


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def start_console() -> None:
    global owns_process
    owns_process = errors.in_command = True
    warnings.showwarning = log_warning
    _show_other_warnings()
    log.setLevel(logging.DEBUG)
    log.handlers = [ConsoleHandler(logging.INFO)]


@contextmanager
def speaking(is_rank_zero: bool = True) -> Iterator[None]:
    """In a script: Onward's lines go to the console once, whatever the root logger does."""
    if any(isinstance(handler, ConsoleHandler) for handler in log.handlers):
        yield  # in a command, or within another such block
        return
    level, propagates = log.level, log.propagate
    handler = ConsoleHandler(max(level, logging.INFO if is_rank_zero else logging.ERROR))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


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
    """A script's root logger is left alone: with a handler, it would no longer print by itself."""
    source = logging.getLogger() if owns_process else log
    handler = logging.FileHandler(
        path, encoding="utf-8", errors="backslashreplace", delay=not owns_process
    )
    handler.setFormatter(LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    # The checkpoint writer reports a full disk, once.
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    source.addHandler(handler)
    try:
        yield
    finally:
        source.removeHandler(handler)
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


class Bar(ExitStack):
    """A progress bar that only `draw` paints, and that any other output takes away first.

    So it never covers a debugger's prompt, or what is typed there.
    """

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
        self._is_shown, self._due = False, 0.0
        self.enter_context(redirect_stdout(_Preceded(sys.stdout, self._erase)))
        self.enter_context(redirect_stderr(_Preceded(sys.stderr, self._erase)))
        self.callback(self._erase)

    def draw(self, share: float, text: str) -> None:
        if self._is_shown and time.monotonic() < self._due:
            return
        console, self._due = self._console, time.monotonic() + SECONDS_BETWEEN_BARS
        with console:  # as one write, so that it does not flicker
            self._erase()
            console.print(ProgressBar(1, share, BAR_WIDTH), end="")
            console.out(f" {text}"[: max(0, console.width - BAR_WIDTH - 1)], end="")
        self._is_shown = True

    def _erase(self) -> None:
        if self._is_shown:
            self._is_shown = False
            line = ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)
            self._console.control(Control(*line))


class _Preceded:
    """A stream that calls `first` before it is used."""

    def __init__(self, stream: TextIO, first: Callable[[], None]) -> None:
        self._stream, self._first = stream, first

    def __getattr__(self, name: str) -> Any:
        self._first()
        return getattr(self._stream, name)


def has_terminal() -> bool:
    return terminal.is_interactive and not terminal.quiet


class Tally(ExitStack):
    """The progress of a job, if it takes long: a bar, or lines when there is no terminal."""

    def __init__(self, description: str, total: int | None, unit: str = "") -> None:
        super().__init__()
        self.description, self.total, self.unit, self.done = description, total, unit, 0
        self._bar: Bar | None = None
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS

    def show(self, done: int) -> None:
        self.done, now = done, time.monotonic()
        if now < self._due:
            return
        share = done / self.total if self.total else 0
        count = f"{done} of {self.total}" if self.total else str(done)
        left = f", {duration((now - self._began) * (1 / share - 1))} left" if share else ""
        text = f"{self.description}: {count} {self.unit}".rstrip() + left
        if has_terminal():
            self._bar = bar = self._bar or self.enter_context(Bar())
            bar.draw(share, text)
        else:
            log.info("%s", text)
            self._due = now + SECONDS_BETWEEN_LINES


def track(
    items: Iterable[Item], description: str, total: int | None = None, unit: str = ""
) -> Iterator[Item]:
    """Pass `items` through a Tally."""
    total = len(items) if total is None and isinstance(items, Sized) else total
    with Tally(description, total, unit) as tally:
        for done, item in enumerate(items, start=1):
            yield item
            tally.show(done)
