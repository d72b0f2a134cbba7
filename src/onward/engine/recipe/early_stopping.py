"""Early stopping whose patience can be changed on a resume."""

import logging
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks

from onward.engine.errors import require_logged

log = logging.getLogger(__name__)


class EarlyStopping(callbacks.EarlyStopping):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            require_logged("Early stopping's monitor", self.monitor, trainer.callback_metrics)
        super().on_validation_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop and self.stopping_reason_message:
            log.info("Stopped early. %s", self.stopping_reason_message)
