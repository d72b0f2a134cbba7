"""Handing a sweep's jobs to a launcher, as many at once as it and the search allow."""

import logging
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from onward.sweep.comparison import RunRecord
from onward.sweep.jobs import Jobs

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05


class Ending(NamedTuple):
    status: int
    """As a process's: 0 is success."""
    output: Path | None = None
    """What the job printed, unless that went to the console."""
    cause: str | None = None
    """If the job had no chance to say."""


class Launcher(Protocol):
    width: int
    """The most jobs at once."""

    def announce(self) -> None: ...

    def start(self, number: int, title: str) -> None:
        """Also logs `title`, and where the job runs."""

    def poll(self) -> dict[int, Ending]:
        """The jobs that have ended since the last call."""

    def stop(self) -> None:
        """The sweep's own process is about to leave."""


def run_jobs(jobs: Jobs, launcher: Launcher) -> dict[int, Ending]:
    sweep, size = jobs.sweep, jobs.search.size
    running: set[int] = set()
    endings: dict[int, Ending] = {}

    def wait() -> None:
        while not (ended := launcher.poll()):
            time.sleep(POLL_SECONDS)
        endings.update(ended)
        running.difference_update(ended)
        for number, ending in ended.items():
            if ending.output:
                state = "failed" if ending.status else sweep.job(number).summary.get("status")
                log.info("Job %s: %s.", sweep.title(number), state)

    for number in range(size):
        # A trial waits for fixed earlier ones, not for the fastest, so timing cannot change it.
        scored = number + 1 - jobs.parallel if number == len(sweep.points) else 0
        while len(running) >= launcher.width or min(running, default=size) < scored:
            wait()
        if number == len(sweep.points):
            _draw_point(jobs, scored)
        if sweep.is_finished(number) and not jobs.changes:  # a change may give it more to do
            log.info("Job %s is finished already.", sweep.title(number))
            continue
        launcher.start(number, f"Job {sweep.title(number)}, {number + 1} of {size}:")
        running.add(number)
    while running:
        wait()
    return dict(sorted(endings.items()))


def _draw_point(jobs: Jobs, scored: int) -> None:
    """The next job's values, given the losses of the first `scored` jobs."""
    sweep, earlier = jobs.sweep, []
    for number, point in enumerate(sweep.points):
        job = sweep.job(number)
        earlier.append(
            (point, RunRecord.read(job).loss if number < scored and job.exists() else None)
        )
    sweep.points.append(jobs.search.point(earlier))
    sweep.save()
