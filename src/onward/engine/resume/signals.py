"""Stop requests: from a signal, or from the end of the time allowed."""

import math
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
ECHO_SECONDS = 0.1  # a launcher passes on the Ctrl-C that the terminal also sent to us


class Stopped(BaseException):
    """The run was asked to stop and can be continued. No signal number means: time is up."""

    def __init__(self, signal_number: int = 0) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number if signal_number else 0
        self.reason = signal.Signals(signal_number).name if signal_number else "trainer.max_time"


class StopRequest:
    """Turns signals into `Stopped`: at once, or at a safe point while there is work to save."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.waits_for_safe_point = False
        self._interrupted_at = math.inf

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._receive)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self.waits_for_safe_point = self.waits_for_safe_point, True
        try:
            yield
        finally:
            self.waits_for_safe_point = before

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if time.monotonic() - self._interrupted_at > ECHO_SECONDS:
                os._exit(128 + number)  # safe: every file is written so as to survive a kill
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
        _drop_closed_outputs()
        first, self.signal_number = not self.signal_number, self.signal_number or number
        if first and not self.waits_for_safe_point:
            raise Stopped(number)


stop_request = StopRequest()  # one for the process, as signal handlers are


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, lambda *_: _drop_closed_outputs())


def _drop_closed_outputs() -> None:
    """After a hang-up any `print` would fail, and end the run before its safe point."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def overhearing_stop_signals() -> Iterator[Callable[[], int]]:
    """Yields a way for a thread to ask for the stop signal so far, or 0.

    Handlers run on the main thread only, and not while it waits inside a library.
    """
    reader, writer = os.pipe()
    for descriptor in (reader, writer):
        os.set_blocking(descriptor, False)
    heard: list[int] = []

    def stop_signal() -> int:
        with suppress(BlockingIOError):
            heard.extend(number for number in os.read(reader, 4096) if number in STOP_SIGNALS)
        return heard[0] if heard else stop_request.signal_number

    with os.fdopen(reader), os.fdopen(writer, "w"), ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, before)
        yield stop_signal


def pending_stop_signal(pid: int) -> int:
    """One that a stopped process has yet to receive, or 0. Only Linux tells."""
    with suppress(OSError):
        for mask in re.findall(r"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text()):
            return next((n for n in STOP_SIGNALS if int(mask, 16) >> (n - 1) & 1), 0)
    return 0


def die_with_parent() -> None:
    """Leave no orphan when the process that started this one is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
