"""`onward train -m`: one run for each job, each a process of its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.child import last_error
from onward.config.request import Request
from onward.engine.errors import OnwardError, UserError
from onward.engine.hardware.world import World
from onward.engine.resume.signals import Stopped
from onward.engine.run import Run
from onward.sweep.comparison import RunRecord, describe
from onward.sweep.jobs import INERT_WORD, Jobs
from onward.sweep.launcher import Ending, Launcher, run_jobs
from onward.sweep.local import LocalLauncher
from onward.sweep.options import SlurmSettings, translated
from onward.sweep.record import SWEEPS, Sweep, find_sweep
from onward.sweep.slurm import SlurmLauncher

log = logging.getLogger(__name__)


def run(request: Request) -> None:
    _refuse_misuse(request)
    request = translated(request)
    sweep = find_sweep(request)
    jobs = Jobs(sweep, request)
    launcher = _launcher(jobs)
    folder = sweep.folder = sweep.folder or _new_folder(request, jobs)
    vouched = [word for word in sweep.launcher if not INERT_WORD.fullmatch(word)]
    again = request.command("train", "-m", f"run_dir={folder}", "ckpt_path=last", *vouched)
    with _locked(folder):
        sweep.finished = False
        sweep.save()
        _announce(jobs, launcher)
        try:
            endings = run_jobs(jobs, launcher)
        except Stopped as stop:
            launcher.stop()
            log.info("\nThe sweep was stopped by %s. To continue it:\n  %s", stop.reason, again)
            raise
        except Exception:
            launcher.stop()
            raise
        sweep.finished = all(map(sweep.is_finished, range(jobs.search.size)))
        sweep.save()
    _conclude(sweep, endings, again)


def _launcher(jobs: Jobs) -> Launcher:
    if isinstance(settings := jobs.options.launcher, SlurmSettings):
        return SlurmLauncher(jobs, settings)
    return LocalLauncher(jobs)


def _announce(jobs: Jobs, launcher: Launcher) -> None:
    verb = "Continuing the" if jobs.sweep.points else "A"
    log.info("%s sweep of %d job(s) in %s.", verb, jobs.search.size, jobs.sweep.folder)
    launcher.announce()
    if jobs.options.search and (jobs.parallel > 1 or jobs.options.launcher.jobs != 1):
        log.info(
            "search.parallel=%d: that many trials run at once at most, each drawn without the "
            "others' scores. Another number draws other trials.",
            jobs.parallel,
        )


def _conclude(sweep: Sweep, endings: dict[int, Ending], again: str) -> None:
    runs = [sweep.job(number) for number in range(len(sweep.points))]
    if entries := [RunRecord.read(run) for run in runs if run.exists()]:
        log.info("\n%s", describe(entries))
    if failed := {number: ending for number, ending in endings.items() if ending.status}:
        lines = [f"\n  {sweep.title(n)}: {_cause(runs[n], ending)}" for n, ending in failed.items()]
        all_refused = all(ending.status == UserError.exit_status for ending in failed.values())
        where = "in its file" if any(ending.output for ending in failed.values()) else "above"
        raise (UserError if all_refused else OnwardError)(
            f"{len(failed)} of {len(runs)} jobs failed:{''.join(lines)}",
            f"Each one's message is {where}. To try them again: {again}",
        )
    if not sweep.finished:
        log.info("Some jobs ran out of time. To continue them:\n  %s", again)


def _cause(job: Run, ending: Ending) -> str:
    said = last_error(ending.output) if ending.output and ending.status > 0 else None
    cause = ending.cause or job.summary.get("error") or (said and said.cause)
    line = str(cause or f"exit status {ending.status}").partition("\n")[0]
    return f"{line} ({ending.output})" if ending.output else line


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
    return Run.create(jobs.examples[-1].run_name, SWEEPS).folder
