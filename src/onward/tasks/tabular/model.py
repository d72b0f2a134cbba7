"""An ordinary LightningModule. It has no code for saving, resuming or many devices."""

from collections.abc import Callable

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanSquaredError


class Regressor(LightningModule):
    def __init__(
        self, features: int, hidden: int, dropout: float, optimizer: Callable, scheduler: Callable
    ) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.layers = nn.Sequential(
            *(nn.Linear(features, hidden), nn.GELU(), nn.Dropout(dropout)),
            *(nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, 1)),
        )
        self.example_input_array = torch.zeros(1, features)  # to export a program with
        self.train_error, self.val_error, self.test_error = (MeanSquaredError() for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self._step(batch, "train/loss", self.train_error)

    def validation_step(self, batch: list[Tensor]) -> None:
        self._step(batch, "val/loss", self.val_error)

    def test_step(self, batch: list[Tensor]) -> None:
        self._step(batch, "test/loss", self.test_error)

    def predict_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        x, y = batch
        return {"prediction": self(x), "target": y}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer(self.parameters())
        scheduler = self.make_scheduler(optimizer, self.trainer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _step(self, batch: list[Tensor], name: str, error: MeanSquaredError) -> Tensor:
        x, y = batch
        prediction = self(x).float()
        error.update(prediction.detach(), y)
        self.log(name, error, on_step=False, on_epoch=True)
        return nn.functional.mse_loss(prediction, y)
