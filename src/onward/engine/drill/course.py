"""What a drill and the Trainer tell each other: an order in one variable, and files."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from onward.engine.errors import UserError

VARIABLE = "ONWARD_DRILL"
# How the names of pieces of state begin.
BATCH, LOSS, GRADIENT, WEIGHT = "the batch", "the loss", "the gradient of ", "the weight "
BUFFER, ATTRIBUTE, CHECKPOINT = "the buffer ", "the variable ", "the last checkpoint's "
# What a fingerprint is of: a step's work, the state that it leaves, and the end of the run.
WORK, STATE, END = range(3)


class Order(BaseModel):
    """The first run ends itself after `steps`, once it is through `epochs` or its `seconds`.

    The others end at its `cut_at`, and are killed one batch after saving each of `kills`.
    """

    folder: Path = Path()
    steps: int
    epochs: int
    seconds: float | None = None
    cuts_epochs: bool = True
    kills: list[int] | None = None
    cut_at: int | None = None

    @classmethod
    def given(cls) -> "Order | None":
        return cls.model_validate_json(text) if (text := os.environ.get(VARIABLE)) else None

    @property
    def course_file(self) -> Path:
        """Written when the Trainer is ready to be killed."""
        return self.folder / "course.json"

    @property
    def fingerprints(self) -> Path:
        """Has a file for each step, phase and rank."""
        return self.folder / "fingerprints"

    def settings(self) -> list[str]:
        """For `onward train`, which opens its run before it has a Trainer."""
        off = ("budget", "trainer.max_time", "checkpoint.mirror")
        return [
            f"run_dir={self.folder}",
            "ckpt_path=last",
            "logger=csv",
            *(f"{k}=null" for k in off),
        ]


def refuse_stock_trainer() -> list[object]:
    """In a drill, every Trainer asks this for callbacks. A stock one would train the real run."""
    if "onward.trainer" not in sys.modules:
        raise UserError(
            "It builds Lightning's own Trainer, which cannot be drilled.",
            "Write onward.Trainer(...), or give LightningCLI trainer_class=onward.Trainer.",
        )
    return []


class Save(NamedTuple):
    """A checkpoint from which training went on."""

    global_step: int
    epoch: int
    at_epoch_start: bool


class Course(BaseModel):
    """What a run went through. A step is a batch that moved `global_step`, by however much."""

    run_epochs: int | None = None
    """Of the run as it is configured. None if it has no known end."""
    run_steps: int | None = None
    cut_epochs_to: int | None = None
    """None if the epochs kept their length."""
    callbacks: list[str] = []
    """Those that are not the engine's."""
    processes: int = 1
    validates: bool = False
    monitor: str = ""

    saves: list[Save] = []
    steps: int = 0
    epochs: int = 0
    """In which a step was taken."""
    cut_at: int | None = None
    """The `global_step` at which the drill ended the run, unless that ended by itself."""
    stopped_early: bool = False
    is_over: bool = False

    def kills(self, count: int) -> list[Save]:
        """Evenly spread, by turns within an epoch and between two.

        The last is as late as can be, since only a later kill shows what a callback forgets.
        """
        left, chosen = dict(enumerate(self.saves)), list[Save]()
        for turn in range(min(count, len(left))):
            aim = (count - turn) * len(self.saves) / count - 1
            fitting = [n for n, save in left.items() if save.at_epoch_start == turn % 2]
            chosen.append(
                left.pop(min(fitting if turn and fitting else left, key=lambda n: abs(n - aim)))
            )
        return sorted(chosen)
