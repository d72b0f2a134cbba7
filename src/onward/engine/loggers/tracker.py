"""What is common to experiment trackers, which cannot delete what they were sent."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.run import Run, read_metrics


class Tracker(Logger):
    """Sends each metric only for the steps after the last that the tracker holds of it.

    So the steps that a resume repeats are not sent twice. What a kill kept from arriving, or what
    a fork inherited, is sent from metrics.csv first.
    """

    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.folder, self.run_id, self.settings = folder, run_id, settings
        # A sweep's jobs are numbered, so they go by their sweep's name too.
        self.title = "/".join(folder.absolute().parts[-2 if folder.name.isdigit() else -1 :])
        self._last_steps: dict[str, int] = {}
        self._start()

    @abstractmethod
    def connect(self) -> dict[str, int]:
        """Find or make the tracker's run. Returns the last step that it holds of each metric."""

    @abstractmethod
    def send(self, metrics: dict[str, float], step: int) -> None: ...

    def label(self, metric: str) -> str:
        """What the tracker calls this metric."""
        return metric

    @property
    def version(self) -> str:
        return self.run_id

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step, labelled = step or 0, {self.label(name): value for name, value in metrics.items()}
        if new := {k: v for k, v in labelled.items() if step > self._last_steps.get(k, -1)}:
            self.send(new, step)
            self._last_steps |= dict.fromkeys(new, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The settings were sent on connecting."""

    @rank_zero_only
    def _start(self) -> None:
        self._last_steps = self.connect()
        for row in read_metrics(Run(self.folder).metrics_file):
            step = int(row.pop("step", 0))
            self.log_metrics({name: float(cell) for name, cell in row.items()}, step)
