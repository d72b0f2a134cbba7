"""What is common to experiment trackers, which can be out of reach and cannot delete a point."""

import logging
import math
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.errors import OnwardError, UserError
from onward.engine.resume.signals import stop_request
from onward.engine.run import Run, read_metrics
from onward.engine.short_paths import shown

log = logging.getLogger(__name__)
Call = Callable[[], object]

RETRY_SECONDS = 15
STOP_SECONDS = 5  # a scheduler's SIGKILL follows its stop signal soon
START_SECONDS = 10  # for a server to refuse the settings, before training starts without it
PATIENCE = 20  # seconds for one call to a server
LOCAL_PATIENCE = 600  # a local store that is slow is still at work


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


class Tracker(Logger):
    """Sends each metric only for the steps after the last that the tracker holds of it.

    So the steps that a resume repeats are not sent twice. What a kill kept from arriving, or what
    a fork inherited, is sent from metrics.csv first. `connect` and `send` run in a thread.
    """

    is_local = False

    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.folder, self.run_id, self.settings = folder, run_id, shown(settings, folder)
        # A sweep's jobs are numbered, so they go by their sweep's name too.
        self.title = "/".join(folder.absolute().parts[-2 if folder.name.isdigit() else -1 :])
        self._last_steps: dict[str, int] = {}
        self._is_behind = False
        self.experiment: Any = DummyLogger().experiment  # until `connect` replaces it
        self._start()

    @abstractmethod
    def connect(self) -> dict[str, int]:
        """Find or make the tracker's run. Returns the last step that it holds of each metric.

        A UserError at the start refuses the run. Any other error is an outage.
        """

    @abstractmethod
    def send(self, metrics: dict[str, float], step: int) -> None: ...

    def label(self, metric: str) -> str:
        """What the tracker calls this metric. No two metrics may share a label."""
        return metric

    @property
    def version(self) -> str:
        return self.run_id

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._is_behind:
            self.outbox.report()
        self.outbox.put(partial(self._send_new, dict(metrics), step or 0))

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The settings were sent on connecting."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if not self._is_behind and self.outbox.flush():
            self.outbox.report()
        else:
            self.warn_of_unsent_rows(self.outbox.problem)

    def warn_of_unsent_rows(self, problem: str) -> None:
        if not self._is_behind:  # `finalize` comes after the fit, and again after the test
            self._is_behind = True
            log.warning(
                "logger=%s lacks rows of metrics.csv: %s\n"
                "`onward train` with ckpt_path=last sends them, even once the run is finished.",
                self.name,
                problem,
            )

    @rank_zero_only
    def _start(self) -> None:
        patience = LOCAL_PATIENCE if self.is_local else PATIENCE
        self.outbox = Outbox(str(self.name), self._connect, patience)
        self.outbox.flush(patience if self.is_local else START_SECONDS)
        if isinstance(self.outbox.error, UserError):
            raise self.outbox.error
        for row in map(numbers_in, read_metrics(Run(self.folder).metrics_file)):
            if (step := row.pop("step", math.nan)).is_integer():
                self.log_metrics(row, int(step))
        self.outbox.report()

    def _connect(self) -> None:
        self._last_steps = self.connect()

    def _send_new(self, metrics: dict[str, float], step: int) -> None:
        labelled = {self.label(name): value for name, value in metrics.items()}
        if new := {k: v for k, v in labelled.items() if step > self._last_steps.get(k, -1)}:
            self.send(new, step)
            self._last_steps |= dict.fromkeys(new, step)


def numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    """A module may log text, and a spreadsheet may add some."""
    numbers = {}
    for name, cell in row.items():
        with suppress(TypeError, ValueError):
            numbers[name] = float(cell)
    return numbers
