"""Weights & Biases, with one run however often ours is resumed."""

import atexit
import json
import logging
import os
import re
import struct
from collections.abc import Iterator
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from onward.engine.errors import UserError, import_extra
from onward.engine.loggers.tracker import PATIENCE, Tracker

log = logging.getLogger(__name__)
STEP = "trainer/global_step"  # W&B's own step counts rows; this is what Lightning calls ours
BLOCK, HEADER = 32768, struct.Struct("<IHB")
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4
ENVIRONMENT = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_META": "true",  # or it sends the full paths of the program and its folder
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",  # or it takes the progress bar's stream
    # The process cannot exit while W&B is connecting or uploading.
    "WANDB_INIT_TIMEOUT": str(PATIENCE),
    "WANDB_FINISH_TIMEOUT": str(PATIENCE),
    "WANDB_FINISH_TIMEOUT_RAISES": "true",
}


class Wandb(Tracker):
    """On the first rank, `experiment` is what `wandb.init(**options)` returned."""

    name = "wandb"

    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any], **options: Any) -> None:
        self.options = options
        self.is_local = (options.get("mode") or os.environ.get("WANDB_MODE")) == "offline"
        for variable, value in ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        self.wandb = import_extra("wandb", "wandb", "logger=wandb")
        super().__init__(folder, run_id, settings)

    def connect(self) -> dict[str, int]:
        ours = {"id": self.run_id, "name": self.title, "dir": self.folder, "resume": "allow"}
        kept = list(offline_rows(self.folder))
        try:
            run = self.experiment = self.wandb.init(**ours | self.options)
        except (self.wandb.Error, TypeError, ValueError) as error:
            self.wandb.teardown()  # or the next attempt finds the run's id in use
            if re.search("deadline exceeded|timed out", str(error), re.IGNORECASE):
                raise  # an outage: W&B gives it the class of a refusal
            raise UserError(
                f"W&B cannot be used: {error}",
                "Check logger.wandb.*, and run `wandb login` or add logger.wandb.mode=offline.",
            ) from error
        atexit.register(self._finish)
        if parent_process():  # a sweep's job ends without atexit
            Finalize(None, self._finish, exitpriority=0)
        run.config.update(self.settings, allow_val_change=True)
        run.define_metric("*", step_metric=STEP)
        log.info("W&B: %s", self.folder / "wandb" if run.offline else run.url)
        if run.offline:
            return {name: row[STEP] for row in kept if STEP in row for name in row}
        # The server tells only the last step, whose validation may not have been sent yet.
        return dict.fromkeys(run.summary.keys(), run.summary.get(STEP, 0) - 1)

    def send(self, metrics: dict[str, float], step: int) -> None:
        self.experiment.log(metrics | {STEP: step})

    @rank_zero_only
    def finalize(self, status: str) -> None:
        super().finalize(status)
        if status != "success":  # after a success, the test scores are still to come
            self._finish(exit_code=1)

    def _finish(self, exit_code: int | None = None) -> None:
        try:
            self.experiment.finish(exit_code=exit_code)
        except (TimeoutError, self.wandb.Error) as error:
            self.warn_of_unsent_rows(str(error))


def offline_rows(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows that wait for `wandb sync`. W&B offers no reader, nor any resume when offline."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in _records(path.read_bytes()):
            if items := Record.FromString(record).history.item:
                yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def _records(content: bytes) -> Iterator[bytes]:
    """LevelDB's log format, after 7 bytes of W&B's own. A kill may have cut the end off."""
    at, record = 7, b""
    while True:
        if (room := -at % BLOCK) < HEADER.size:
            at += room
        if at + HEADER.size > len(content):
            return
        _, length, kind = HEADER.unpack_from(content, at)
        start, at = at + HEADER.size, at + HEADER.size + length
        record = (record if kind in (MIDDLE, LAST) else b"") + content[start:at]
        if kind in (WHOLE, LAST) and at <= len(content):
            yield record
