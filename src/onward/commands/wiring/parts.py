"""What a task hands to the engine, and what it is told in return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule


@dataclass(frozen=True)
class Context:
    """The circumstances in which a task is built."""

    device: str = "cpu"
    """`cpu`, `cuda` or `mps`."""
    training: bool = True
    """False when a checkpoint is only scored: the data may then be other than it trained on."""
    folder: Path | None = None
    """The run folder to store files in. None on every rank but the first, and outside `train`."""
    origin: Path | None = None
    """The run folder to read stored files from, if there is one."""
    remembered: dict[str, Any] | None = None
    """`Parts.description` from the checkpoint whose weights are about to be loaded."""


@dataclass
class Parts:
    data: LightningDataModule
    model: LightningModule
    callbacks: list[Callback] = field(default_factory=list)
    description: dict[str, Any] = field(default_factory=dict)
    """Plain values stored in every checkpoint. `classes` and `counts` go to summary.json too."""
