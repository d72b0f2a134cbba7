import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from onward.engine.console import ConsoleHandler
from tests.noisy_task import NoisyData, NoisyModel, Rows
from tests.runs import NOISY

WARNS = (f"model._target_={__name__}.Warns", f"data._target_={__name__}.WarnsInWorkers")


class WarningRows(Rows):
    def __getitem__(self, index):
        warnings.warn("MINE from a worker", stacklevel=1)
        return super().__getitem__(index)


class WarnsInWorkers(NoisyData):
    def train_dataloader(self):
        return DataLoader(WarningRows(24), **self.options)


class Warns(NoisyModel):
    def loss(self, batch):
        logging.getLogger(__name__).error("MINE logged")
        if self.global_rank == self.trainer.world_size - 1:
            warnings.warn("MINE from the last rank", stacklevel=1)
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        warnings.warn("MINE from validation", stacklevel=1)  # first in the search for a monitor
        super().validation_step(batch)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_warning_is_shown_once_and_known_noise_is_not(onward, ranks):
    words = (f"trainer.devices={ranks}", "data.num_workers=2", "trainer.log_every_n_steps=50")
    lines = onward(*NOISY, *WARNS, *words).output.splitlines()
    shown = sorted(line.partition(" (")[0] for line in lines if line.startswith(("Warn", "Error")))
    assert shown == [
        "Error: MINE logged",
        "Warning: MINE from a worker",
        "Warning: MINE from the last rank",
        "Warning: MINE from validation",
        "Warning: Using a target size",
    ]


def test_a_line_is_written_in_one_piece(monkeypatch):
    writes = []
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=writes.append, flush=lambda: None))
    ConsoleHandler().emit(logging.makeLogRecord({"msg": "Mind", "levelno": logging.WARNING}))
    assert writes == ["Warning: Mind\n"]
