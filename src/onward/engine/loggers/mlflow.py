"""MLflow, with one run however often ours is resumed."""

import logging
import os
import re
import sys
import time
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.errors import UserError, import_extra
from onward.engine.loggers.tracker import Tracker, numbers_in
from onward.engine.resume.signals import Stopped
from onward.engine.run import RUNS
from onward.engine.text import leaves

log = logging.getLogger(__name__)
ID_TAG = "onward.id"
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own seven take minutes, in silence
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",  # it would draw from `random`
}
OUTAGES = (408, 429)  # and the statuses from 500 up, which include a failed connection


class Mlflow(Tracker):
    """On the first rank, `experiment` is the MlflowClient and `mlflow_id` its id for this run."""

    name, mlflow_id = "mlflow", ""

    def __init__(
        self,
        folder: Path,
        run_id: str,
        settings: dict[str, Any],
        tracking_uri: str | None = None,
        experiment_name: str = "onward",
    ) -> None:
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.experiment_name = experiment_name
        self.is_local = urlsplit(self.uri or "sqlite:").scheme in ("sqlite", "file")
        for variable, value in ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        self.mlflow = import_extra("mlflow", "mlflow", "logger=mlflow")
        super().__init__(folder, run_id, settings)

    def connect(self) -> dict[str, int]:
        try:
            run = self._open_run()
        except self.mlflow.MlflowException as error:
            status = error.get_http_status_code()
            if not self.is_local and (status >= 500 or status in OUTAGES):
                raise
            raise UserError(
                f"MLflow cannot be used: {error.message}",
                "Check logger.mlflow.tracking_uri and logger.mlflow.experiment_name.",
            ) from error
        self.mlflow_id = run.info.run_id
        self.experiment.update_run(self.mlflow_id, status="RUNNING")
        self._send_settings(run.data.params)
        log.info("MLflow: run %s of the experiment %s.", self.mlflow_id, self.experiment_name)
        history = self.experiment.get_metric_history
        return {key: max(m.step for m in history(self.mlflow_id, key)) for key in run.data.metrics}

    def send(self, metrics: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        point = self.mlflow.entities.Metric
        points = [point(key, value, now, step) for key, value in numbers_in(metrics).items()]
        self.experiment.log_batch(self.mlflow_id, metrics=points)

    def label(self, metric: str) -> str:
        """A class name may hold anything; MLflow's names are paths of a few kinds of character."""
        parts = (re.sub(r"[^\w. -]|^\.+$", "_", part) or "_" for part in metric.split("/"))
        if (label := "/".join(parts)[:250]) == metric:
            return label
        checksum = zlib.crc32(metric.encode(errors="backslashreplace"))  # keeps C++ and C## apart
        return f"{label[:241]} {checksum:08x}"

    @rank_zero_only
    def finalize(self, status: str) -> None:
        failure = "KILLED" if isinstance(sys.exception(), Stopped) else "FAILED"
        ending = "FINISHED" if status == "success" else failure
        self.outbox.put(lambda: self.experiment.set_terminated(self.mlflow_id, ending))
        super().finalize(status)

    def _open_run(self) -> Any:
        if self.uri:
            return self._find_or_create(self.uri)
        RUNS.mkdir(exist_ok=True)
        with FileLock(RUNS / ".mlflow.lock"):  # two first runs would both set up the tables
            return self._find_or_create(f"sqlite:///{RUNS.absolute() / 'mlflow.db'}")

    def _find_or_create(self, uri: str) -> Any:
        client = self.experiment = self.mlflow.MlflowClient(uri)
        known = client.get_experiment_by_name(self.experiment_name)
        number = known.experiment_id if known else client.create_experiment(self.experiment_name)
        found = client.search_runs([number], f"tags.`{ID_TAG}` = '{self.run_id}'")
        if found:
            return found[0]
        return client.create_run(number, tags={ID_TAG: self.run_id}, run_name=self.title)

    def _send_settings(self, held: dict[str, str]) -> None:
        """A parameter can never change, so a changed setting becomes a tag."""
        entities = self.mlflow.entities
        now = {self.label(key): str(value) for key, value in leaves(self.settings).items()}
        changed = {key: value for key, value in now.items() if held.get(key, value) != value}
        self.experiment.log_batch(
            self.mlflow_id,
            params=[entities.Param(key, value) for key, value in now.items() if key not in held],
            tags=[entities.RunTag(f"changed.{key}", value) for key, value in changed.items()],
        )
