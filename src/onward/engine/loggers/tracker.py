"""What is common to experiment trackers, which can be out of reach and cannot delete a point."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.errors import UserError
from onward.engine.loggers.outbox import Outbox
from onward.engine.run import Run, read_metrics
from onward.engine.short_paths import shown

log = logging.getLogger(__name__)

START_SECONDS = 10  # for a server to refuse the settings, before training starts without it
PATIENCE = 20  # seconds for one call to a server
LOCAL_PATIENCE = 600  # a local store that is slow is still at work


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
