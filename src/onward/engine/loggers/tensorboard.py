"""TensorBoard, with one continuous curve however often the run is killed."""

import time
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only


class TensorBoard(TensorBoardLogger):
    def __init__(self, folder: Path, first_step: int) -> None:
        # `purge_step` hides what a killed launch logged after its last checkpoint.
        super().__init__(folder, "", "tensorboard", default_hp_metric=False, purge_step=first_step)
        # Event files are read in the order of their names, which hold the time in whole seconds.
        files = Path(self.log_dir).glob("events.out.tfevents.*")
        latest = max((int(file.name.split(".")[3]) for file in files), default=0)
        time.sleep(min(1, max(0, latest + 1 - time.time())))

    @rank_zero_only
    def save(self) -> None:
        """Lightning calls this after each row, so a kill loses none."""
        self.experiment.flush()
