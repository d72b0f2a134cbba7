"""Stop requests: from a signal, or from the end of the time allowed."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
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
        first, self.signal_number = not self.signal_number, self.signal_number or number
        if first and not self.waits_for_safe_point:
            raise Stopped(number)


stop_request = StopRequest()  # one for the process, as signal handlers are


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def die_with_parent() -> None:
    """Leave no orphan when the process that started this one is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
