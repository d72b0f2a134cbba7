"""Scoring together the inputs of requests that wait at the same time."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from onward.config.schema import Section
from onward.inference.answers import Prediction
from onward.inference.predictor import Outcome, Predictor

log = logging.getLogger(__name__)


class Limits(Section):
    """What a server takes on. conf/serve.yaml explains them."""

    body_mb: PositiveFloat
    megapixels: PositiveFloat
    queue: PositiveInt
    connections: PositiveInt
    upload_seconds: PositiveFloat


@dataclass(frozen=True)
class _Job:
    item: Any
    top_k: int
    outcome: Future[Outcome] = field(default_factory=Future)


class Batcher:
    """A batch is what came while the last one was scored, so a lone request waits for nothing."""

    def __init__(self, predictor: Predictor, batch_size: int) -> None:
        self.predictor, self.batch_size = predictor, batch_size
        self.batches = self.scored = 0
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "model")

    def submit(self, items: list[Any], top_k: int) -> list[Future[Outcome]]:
        jobs = [_Job(item, top_k) for item in items]
        self._waiting.extend(jobs)
        self._thread.submit(self._drain)
        return [job.outcome for job in jobs]

    def _drain(self) -> None:
        while count := min(len(self._waiting), self.batch_size):
            jobs = [self._waiting.popleft() for _ in range(count)]
            if wanted := [job for job in jobs if job.outcome.set_running_or_notify_cancel()]:
                self._score(wanted)

    def _score(self, jobs: list[_Job]) -> None:
        try:
            top_k = max(job.top_k for job in jobs)
            ((_, outcomes),) = self.predictor.classify([[job.item for job in jobs]], top_k)
        except Exception as error:  # whatever it is, only the input that causes it may fail
            if len(jobs) == 1:
                log.error("The model failed: %r", error)
                jobs[0].outcome.set_exception(error)
            for job in jobs if len(jobs) > 1 else ():
                self._score([job])
            return
        self.batches, self.scored = self.batches + 1, self.scored + len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Prediction):
                outcome = replace(outcome, top=outcome.top[: job.top_k])
            job.outcome.set_result(outcome)
