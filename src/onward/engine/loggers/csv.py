"""metrics.csv. The stock CSVLogger deletes its file when a run is resumed."""

import csv
import io
import logging
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.files import set_aside, sync, write_text
from onward.engine.run import read_metrics

log = logging.getLogger(__name__)


class MetricsCsv(Logger):
    """Keeps the first `rows` rows: those up to the checkpoint. Later ones are logged again."""

    name, version = "csv", ""

    def __init__(self, path: Path, rows: int = 0) -> None:
        super().__init__()
        self.path = path
        self.experiment = DummyLogger().experiment  # for code that sends an image to every logger
        self._columns = ["step", "epoch"]
        self._rows = self._size = 0
        self._rewind(rows)

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    @rank_zero_only
    def _rewind(self, rows: int) -> None:
        kept = list(islice(read_metrics(self.path, is_finished=True), rows))
        if missing := rows - len(kept):
            log.warning("%s lacks %d of the rows up to the checkpoint.", self.path, missing)
            if self.path.is_file() and self.path.stat().st_size:
                log.warning("It is kept as it was, in %s.", set_aside(self.path, "damaged").name)
        self._rewrite(kept)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {**metrics, "step": step}
        # A spreadsheet that saves the file meanwhile may change its delimiter.
        is_as_left = self.path.is_file() and self.path.stat().st_size == self._size
        if not (self._rows and is_as_left and row.keys() <= set(self._columns)):
            self._rewrite([*islice(read_metrics(self.path, is_finished=True), self._rows), row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self._rows, self._size = self._rows + 1, self.path.stat().st_size

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def synced_rows(self) -> int:
        """How many rows there are, after syncing them to disk."""
        if self._rows:
            sync(self.path)
        return self._rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        names = {name for row in rows for name in row} - {"step", "epoch"}
        self._columns, self._rows = ["step", "epoch", *sorted(names)], len(rows)
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
        self._size = self.path.stat().st_size
