"""What the model answered for each validation picture."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from onward.engine.console import track
from onward.tasks.images.data.datamodule import ImageData

MOST_PICTURES = 2000
"""The most that are scored for the report alone, when no validation's answers are at hand."""


@dataclass(frozen=True)
class Answers:
    index: np.ndarray
    """Positions in the validation set."""
    label: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, batches: list[Tensor], index: Iterable[int] | None = None) -> "Answers":
        label, predicted, confidence = torch.cat(batches).cpu().numpy().T
        positions = np.arange(len(label)) if index is None else np.array(index)
        return cls(positions, label.astype(np.int32), predicted.astype(np.int32), confidence.copy())


class ValidationAnswers(Callback):
    """Remembers each validation by its step, which spares the report a pass of its own."""

    def __init__(self) -> None:
        self.by_step: dict[int, Answers] = {}
        self._batches: list[Tensor] = []

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # One of several ranks sees only its share.
        if trainer.world_size == 1 and not trainer.sanity_checking and isinstance(outputs, Tensor):
            self._batches.append(_rows(outputs, batch[1]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            self.by_step[trainer.global_step] = Answers.of(self._batches)
            self._batches = []


@torch.no_grad()
def score(model: LightningModule, data: ImageData, device: torch.device) -> Answers:
    """Runs the model over the validation set, or over a fixed random sample of a large one."""
    index = sorted(
        np.random.default_rng(0).permutation(len(data.picture_sets["val"]))[:MOST_PICTURES].tolist()
    )
    model.to(device).eval()
    batches = []
    for batch in track(
        DataLoader(data.datasets["val"], 32, sampler=index), "Scoring for the report"
    ):
        batch = data.on_after_batch_transfer(data.transfer_batch_to_device(batch, device, 0), 0)
        batches.append(_rows(model(batch[0]), batch[1]))
    return Answers.of(batches, index)


def _rows(logits: Tensor, labels: Tensor) -> Tensor:
    confidence, predicted = logits.detach().float().softmax(1).max(1)
    return torch.stack([labels.float(), predicted.float(), confidence.nan_to_num()], dim=1)
