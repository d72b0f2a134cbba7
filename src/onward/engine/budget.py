"""A run's time budget, and the record of what it tries before training."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ValidationError

from onward.engine.errors import UserError
from onward.engine.run import Run
from onward.engine.text import duration

log = logging.getLogger(__name__)
MARGIN = 1.2  # on a time that the user is told to allow


class OutOfTime(Exception):
    """Work was given up at its deadline."""


class Trial(BaseModel, defer_build=True):
    settings: dict[str, Any]
    train: int
    val: int
    """How many samples it learnt from, and was scored on."""
    metric: str
    score: float | None = None
    """None if it ran out of time."""
    is_forecast: bool = False
    """Whether it was given up early, so that `score` is only what it was heading for."""
    is_better: bool = False
    """Whether it took the lead."""
    seconds: float = 0


class Record(BaseModel, defer_build=True):
    """summary.json's `search`."""

    basis: str = ""
    """Stands for the data and the settings that the trials hold for."""
    trials: list[Trial] = []
    spent: float = 0
    chosen: list[str] | None = None
    reason: str = ""
    """Why, as the end of a sentence."""
    closing: float = 0
    """The seconds to keep for the test and the report."""


class Budget:
    """Each trial is on disk when it ends, so a launch after a kill goes on from there."""

    def __init__(self, run: Run, seconds: float, started: float) -> None:
        self.run, self.seconds = run, seconds
        try:
            self.record = Record.model_validate(run.summary.get("search", {}))
        except ValidationError:
            log.warning("The trials in %s are damaged, and are made again.", run.summary_file)
            self.record = Record()
        self.is_resumed = bool(self.record.trials)
        self.started = started - self.record.spent

    @property
    def is_set(self) -> bool:
        return self.seconds < math.inf

    @property
    def deadline(self) -> float:
        return self.started + self.seconds

    @property
    def left(self) -> float:
        return self.deadline - time.time()

    def require(self, seconds: float, what: str) -> None:
        """Refuse a budget that has not this much left. A run that has begun goes on."""
        if seconds > self.left and not self.is_resumed:
            raise UserError(
                f"The budget of {duration(self.seconds)} is too short: {what} takes about "
                f"{duration(time.time() - self.started + seconds)} on this machine.",
                f"Give budget={self.enough_for(seconds)} or more.",
            )

    def enough_for(self, seconds: float) -> str:
        """A budget that would have this much left by now."""
        return as_span(MARGIN * (time.time() - self.started + seconds))

    def base_on(self, basis: str) -> None:
        """Forget the trials that were made on other data or settings."""
        if basis != self.record.basis:
            self.record = Record(basis=basis)

    def attempt(self, trial: Trial, carry_out: Callable[[Trial], None]) -> Trial:
        """`carry_out` fills in the result, unless an earlier launch has it."""
        for done in self.record.trials:
            if done.settings == trial.settings:
                return done
        started = time.monotonic()
        try:
            carry_out(trial)
            result = f"{trial.metric} {trial.score:.4f}"
            if trial.is_forecast:
                result = f"given up, as it was heading for a {trial.metric} of {trial.score:.3g}"
        except OutOfTime:
            result = "given up, as it would not end in time"
        trial.seconds = round(time.monotonic() - started, 1)
        self.record.trials.append(trial)
        self.save()
        about = " ".join(as_words(trial.settings)), trial.train, trial.val, result
        log.info("Tried %s on %d + %d samples: %s.", *about)
        return trial

    def save(self) -> None:
        self.record.spent = round(time.time() - self.started, 1)
        self.run.update(search=self.record.model_dump())


def as_words(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def as_span(seconds: float) -> str:
    """Rounded up, as `budget=` takes it."""
    if seconds <= 120:
        return f"{5 * math.ceil(seconds / 5)}s"
    return f"{math.ceil(seconds / 60)}m" if seconds <= 3 * 3600 else f"{math.ceil(seconds / 3600)}h"
