"""Calls to a tracker, made by a thread, so that an outage neither holds up nor ends training."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from onward.engine.errors import OnwardError
from onward.engine.resume.signals import stop_request

log = logging.getLogger(__name__)
Call = Callable[[], object]

RETRY_SECONDS = 15
STOP_SECONDS = 5  # a scheduler's SIGKILL follows its stop signal soon


class Outbox:
    """Makes the calls in order. After a failure it connects again, and repeats the failed one.

    The calls must not draw from `random`: they would take the training step's numbers.
    """

    def __init__(self, name: str, connect: Call, patience: float) -> None:
        """`patience` is how many seconds a call may take before it counts as an outage."""
        self.name, self.connect, self.patience = name, connect, patience
        self.error: Exception | None = None
        """Of the latest call."""
        self._calls = deque([connect])
        self._has_calls, self._retry_now = threading.Condition(), threading.Event()
        self._busy_since, self._failures, self._has_warned = math.inf, 0, False
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def put(self, call: Call) -> None:
        with self._has_calls:
            self._calls.append(call)
            self._has_calls.notify()

    def flush(self, seconds: float = math.inf) -> bool:
        """Wait for the calls while they succeed. Returns whether all were made."""
        started, failures = time.monotonic(), self._failures
        self._retry_now.set()
        while self._calls and self._failures == failures and not self._is_stuck():
            limit = STOP_SECONDS if stop_request.signal_number else seconds
            if time.monotonic() - started > limit:
                break
            time.sleep(0.01)
        return not self._calls

    def report(self) -> None:
        """Say, once each, when an outage has begun and when it is over."""
        if not self._has_warned and (self.error or self._is_stuck()):
            self._has_warned = True
            log.warning(
                "logger=%s is out of reach: %s\nTraining goes on, and it is tried again.",
                self.name,
                self.problem,
            )
        elif self._has_warned and not self._calls:
            self._has_warned = False
            log.info("logger=%s is back, and up to date.", self.name)

    @property
    def problem(self) -> str:
        cause = self.error.cause if isinstance(self.error, OnwardError) else self.error
        return str(cause or "it has not answered").partition("\n")[0] or repr(cause)

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._busy_since > self.patience

    def _work(self) -> None:
        while True:
            with self._has_calls:
                self._has_calls.wait_for(lambda: self._calls)
            if not self._make_next_call():
                self._retry_now.wait(RETRY_SECONDS)

    def _make_next_call(self) -> bool:
        self._busy_since = time.monotonic()
        try:
            self._calls[0]()
        except Exception as error:
            log.debug("logger=%s failed:", self.name, exc_info=not self.error)
            if self._calls[0] is not self.connect:  # the call may have arrived all the same
                self._calls.appendleft(self.connect)
            self._retry_now.clear()
            self.error, self._failures = error, self._failures + 1
        else:
            self.error = None
            self._calls.popleft()
        self._busy_since = math.inf
        return not self.error
