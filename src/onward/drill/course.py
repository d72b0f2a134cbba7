"""What the unbroken run went through. It decides the kills, and what the verdict leaves out."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from onward.engine.errors import UserError
from onward.engine.files import write_text

COURSE_FILE = "course.json"
"""Written when a run is over, which also tells its end from a kill."""


class Save(NamedTuple):
    """A checkpoint from which training went on."""

    global_step: int
    epoch: int
    at_epoch_start: bool


class Course(BaseModel):
    """A step is a batch that moved `global_step`, by however much."""

    run_epochs: int | None = None
    """Of the run as it is configured. None if it has no known end."""
    run_steps: int | None = None
    cut_epochs_to: int | None = None
    """None if the epochs kept their length."""
    callbacks: list[str] = []
    """Those that are not the engine's."""
    processes: int = 1

    saves: list[Save] = []
    steps: int = 0
    epochs: int = 0
    """In which a step was taken."""
    cut_at: int | None = None
    """The `global_step` at which the drill ended the run, unless that ended by itself."""
    stopped_early: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Course":
        if not (file := folder / COURSE_FILE).exists():
            raise UserError(
                "The run trained without the drill's callback, so it cannot be killed.",
                "Keep launch.callbacks() among the Trainer's callbacks in train.py.",
            )
        return cls.model_validate_json(file.read_bytes())

    def write(self, folder: Path) -> None:
        write_text(folder / COURSE_FILE, self.model_dump_json())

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
