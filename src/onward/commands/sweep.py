"""`onward train -m`: one run for each job, one after the other, each a process of its own."""

import logging
import multiprocessing
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.config.request import Request
from onward.engine.errors import OnwardError, UserError
from onward.engine.hardware.world import World
from onward.engine.resume.signals import STOP_SIGNALS, Stopped
from onward.engine.run import Run
from onward.launch import child
from onward.sweep.comparison import RunRecord, describe
from onward.sweep.jobs import SWEEPS, Jobs, Sweep, find_sweep
from onward.sweep.space import words_of

log = logging.getLogger(__name__)


def run(request: Request) -> None:
    _refuse_misuse(request)
    sweep = find_sweep(request)
    jobs = Jobs(sweep, request)
    folder = sweep.folder = sweep.folder or _new_folder(request, jobs)
    again = request.command("train", "-m", f"run_dir={folder}", "ckpt_path=last")
    with _locked(folder):
        sweep.finished = False
        sweep.save()
        verb = "Continuing the" if sweep.points else "A"
        log.info("%s sweep of %d job(s) in %s.", verb, jobs.search.size, folder)
        try:
            statuses = [_run_job(sweep, jobs, number) for number in range(jobs.search.size)]
        except Stopped as stop:
            _stop_running_job()
            log.info("\nThe sweep was stopped by %s. To continue it:\n  %s", stop.reason, again)
            raise
        sweep.finished = all(_is_finished(sweep.job(n)) for n in range(jobs.search.size))
        sweep.save()
    _conclude(sweep, statuses, again)


def _run_job(sweep: Sweep, jobs: Jobs, number: int) -> int:
    """Returns the job's exit status."""
    if number == len(sweep.points):
        losses = [_loss(sweep.job(earlier)) for earlier in range(number)]
        sweep.points.append(jobs.search.point(list(zip(sweep.points, losses, strict=True))))
        sweep.save()
    if _is_finished(sweep.job(number)) and not jobs.changes:  # a change may give it more to do
        log.info("Job %s is finished already.", _title(sweep, number))
        return 0
    log.info("\nJob %s, %d of %d:", _title(sweep, number), number + 1, jobs.search.size)
    process = child.start_command(jobs.command(number), fork=True)
    process.join()
    status = process.exitcode or 0
    if status - 128 in STOP_SIGNALS:
        raise Stopped(status - 128)
    return status


def _stop_running_job() -> None:
    for process in multiprocessing.active_children():
        process.terminate()  # not SIGINT: after the terminal's own, that would mean "at once"
        assert process.pid
        os.kill(process.pid, signal.SIGCONT)  # a stopped job could not act on it
        process.join()


def _conclude(sweep: Sweep, statuses: list[int], again: str) -> None:
    runs = [sweep.job(number) for number in range(len(sweep.points))]
    if entries := [RunRecord.read(run) for run in runs if run.exists()]:
        log.info("\n%s", describe(entries))
    failures = [
        f"\n  {_title(sweep, number)}: {_cause(runs[number], status)}"
        for number, status in enumerate(statuses)
        if status
    ]
    if failures:
        all_refused = set(statuses) <= {0, UserError.exit_status}
        raise (UserError if all_refused else OnwardError)(
            f"{len(failures)} of {len(statuses)} jobs failed:{''.join(failures)}",
            f"Each one's message is above. To try them again: {again}",
        )
    if not sweep.finished:
        log.info("Some jobs ran out of time. To continue them:\n  %s", again)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """As a run's folder is, with a run.log that all jobs share."""
    run = Run(folder)
    with run.owned():
        with suppress(OSError):
            run.checkpoints.rmdir()
        yield


def _refuse_misuse(request: Request) -> None:
    if request.verb != "train":
        raise UserError(f"-m is for train, not for {request.verb}.", "Leave it out.")
    if World.from_launcher():
        raise UserError(
            "A sweep starts the processes of its jobs itself, so not under torchrun or srun.",
            "Start it once, with trainer.devices=N.",
        )


def _new_folder(request: Request, jobs: Jobs) -> Path:
    if run_dir := request.paths.get("run_dir"):
        return Path(run_dir)
    return Run.create(jobs.example.run_name, SWEEPS).folder


def _is_finished(job: Run) -> bool:
    return job.summary.get("status") == "finished"


def _loss(job: Run) -> float | None:
    return RunRecord.read(job).loss if job.exists() else None


def _title(sweep: Sweep, number: int) -> str:
    return f"{number} ({shlex.join(words_of(sweep.points[number]))})"


def _cause(job: Run, status: int) -> str:
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    return str(job.summary.get("error") or f"exit status {status}").partition("\n")[0]
