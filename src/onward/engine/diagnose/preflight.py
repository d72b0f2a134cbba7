"""The rungs that are cheap enough for every launch."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from onward.engine.diagnose.bench import Bench
from onward.engine.diagnose.findings import Finding
from onward.engine.diagnose.ladder import Rungs
from onward.engine.diagnose.machine_rungs import disk_space, environment
from onward.engine.errors import UserError

log = logging.getLogger(__name__)


class Preflight(Callback):
    """Checks the machine, then the first batch. Its rungs must only read: no layer is run."""

    def __init__(self, rungs: Rungs[Bench], checkpoints_kept: int) -> None:
        self.rungs, self.checkpoints_kept = rungs, checkpoints_kept
        self._checked = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            _heed(environment(trainer.strategy.root_device))
            _heed(disk_space(Path(trainer.default_root_dir), pl_module, self.checkpoints_kept))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._checked:
            self._checked = True
            for check in self.rungs.values():
                _heed(check(Bench(trainer, pl_module, batch)))


def _heed(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.severity == "error":
            raise UserError(finding.cause, finding.fix)
        if finding.severity == "warning":
            log.warning("%s %s", finding.cause, finding.fix)
