"""Jobs on a SLURM cluster, through submitit. They outlive the process that submitted them."""

import json
import logging
import math
import os
import shutil
import subprocess
import time
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from onward.engine.errors import OnwardError, UserError, suggest
from onward.engine.files import write_json
from onward.engine.secrets import masked_word
from onward.sweep.jobs import Jobs
from onward.sweep.launcher import Ending
from onward.sweep.options import SlurmSettings
from onward.sweep.slurm_task import SECRET_WORDS, SlurmTask, import_submitit, status_file

log = logging.getLogger(__name__)
LONGEST_PAUSE = 30  # seconds between two questions to the controller
# submitit takes these as they are, and all others with `slurm_` in front.
PLAIN = ("name", "timeout_min", "mem_gb", "nodes", "tasks_per_node", "stderr_to_stdout")
# How sbatch finds its controller, and the user's own defaults for it.
SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


class SlurmLauncher:
    def __init__(self, jobs: Jobs, settings: SlurmSettings) -> None:
        self.jobs, self.settings, self.submitit = jobs, settings, import_submitit()
        self.width = jobs.settle_width(jobs.search.size)
        self.running: dict[int, str] = {}
        self._queue: set[str] | None = None
        self._gone: set[str] = set()
        self._began = self._looked_at = self._asked_at = time.monotonic()
        self._has_warned = False
        self._changes = list(map(masked_word, jobs.changes))
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise UserError(
                f"launcher=slurm needs SLURM's commands, and {missing[0]} is not on the PATH.",
                "Run this on the cluster's login node, or use launcher=local here.",
            )
        if settings.signal_delay_s >= 60 * settings.timeout_min:
            raise UserError(
                f"launcher.timeout_min={settings.timeout_min} leaves no time to train, as a job "
                f"stops launcher.signal_delay_s={settings.signal_delay_s} before its limit.",
                "Raise the first, or lower the second.",
            )
        self._executor(Path(), "check")

    def announce(self) -> None:
        asked = self.settings.to_dict()
        has_gpu = any(value and ("gpu" in key or key == "gres") for key, value in asked.items())
        note = "" if has_gpu else " They ask for no GPU; launcher.gpus_per_node=1 does."
        log.info("Up to %d job(s) at once go to SLURM.%s", self.width, note)

    def start(self, number: int, title: str) -> None:
        if job_id := self._still_queued(number):
            self.running[number] = job_id
            log.info("%s SLURM has it already, as %s", title, job_id)
        else:
            job_id = self._submit(number)
            log.info("%s SLURM job %s, output in %s", title, job_id, self._output(number))

    def poll(self) -> dict[int, Ending]:
        if time.monotonic() - self._looked_at < 1:  # spare the shared filesystem
            return {}
        self._looked_at = time.monotonic()
        gone, ended = self._left_the_queue(), {}
        for number, job_id in list(self.running.items()):
            output, status = self._output(number), self._status(number, job_id)
            if status == 0 and self._submitted_changes(number) != self._changes:
                self.start(number, f"Job {self.jobs.sweep.title(number)}, with the new settings:")
            elif status is not None:
                ended[number] = Ending(status, output)
            elif job_id in gone:
                cause = f"SLURM job {job_id} was cancelled, killed or requeued too often"
                ended[number] = Ending(1, output, cause)
        for number in ended:
            del self.running[number]
        return ended

    def stop(self) -> None:
        if ids := " ".join(self.running.values()):
            log.info("\nThe submitted jobs go on. To save and stop them:\n  scancel %s", ids)

    def _submit(self, number: int) -> str:
        job, folder = self.jobs.sweep.job(number).folder, self._folder(number)
        commands = [self.jobs.command(number, resuming) for resuming in (False, True)]
        start, resume = (list(map(masked_word, words)) for words in commands)
        task = SlurmTask(job, start, resume)  # submitit writes it to a file
        secrets = {masked_word(w): w for words in commands for w in words if masked_word(w) != w}
        executor = self._executor(folder, f"{job.absolute().parent.name}/{number}")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "changes.json", self._changes)
        errors = self.submitit.core.utils
        site = {name: value for name, value in os.environ.items() if name.startswith(SITE)}
        try:
            # The variables of an allocation around this process would pass for the job's own.
            with self.submitit.helpers.clean_env(), redirect_stderr(StringIO()):
                os.environ.update(site | {SECRET_WORDS: json.dumps(secrets)})
                self.running[number] = executor.submit(task).job_id
        except (errors.FailedJobError, errors.FailedSubmissionError) as error:
            raise UserError(
                f"SLURM refused job {number}: {error}",
                "Correct that launcher.* setting, or lower launcher.jobs if too many are queued. "
                "Then run the command again.",
            ) from None
        return self.running[number]

    def _executor(self, folder: Path, name: str) -> Any:
        asked = {"name": name, "stderr_to_stdout": True} | self.settings.to_dict()
        asked["additional_parameters"] = {"requeue": True} | self.settings.additional_parameters
        executor = self.submitit.AutoExecutor(
            folder, cluster="slurm", slurm_max_num_timeout=asked.pop("max_num_timeout")
        )
        for key, value in asked.items():
            if value is None or key in ("kind", "jobs"):
                continue
            try:
                executor.update_parameters(**{key if key in PLAIN else f"slurm_{key}": value})
            except (NameError, ValueError, TypeError, AssertionError):
                raise UserError(
                    f"submitit does not take launcher.{key}={value}.",
                    f"{suggest(key, self.settings.to_dict().keys() - {key})} Any option of sbatch "
                    "can be given as +launcher.additional_parameters.NAME=VALUE.",
                ) from None
        return executor

    def _still_queued(self, number: int) -> str | None:
        """From an earlier launch. A job trains only once submitit has given this file its id."""
        files = self._folder(number).glob("*_submitted.pkl*")
        ids = {file.name.partition("_")[0] for file in files}
        if not (unended := {job_id for job_id in ids if self._status(number, job_id) is None}):
            return None
        if self._queue is None:
            self._queue = queued_ids()
        return min(unended & self._queue, default=None)

    def _left_the_queue(self) -> set[str]:
        """As of the question before the last, so that a status file has had time to show."""
        now = time.monotonic()
        if now - self._asked_at < min(LONGEST_PAUSE, math.sqrt(now - self._began)):
            return set()
        self._asked_at, before = now, self._gone
        try:
            self._gone = set(self.running.values()) - queued_ids()
        except OnwardError as error:
            if not self._has_warned:
                log.warning("%s The sweep goes on waiting.", error.cause)
            self._has_warned = True
            return set()
        return before & self._gone

    def _status(self, number: int, job_id: str) -> int | None:
        with suppress(OSError, ValueError):
            return int(status_file(self._folder(number), job_id).read_text())
        return None

    def _submitted_changes(self, number: int) -> list[str] | None:
        with suppress(OSError, ValueError):
            return json.loads((self._folder(number) / "changes.json").read_bytes())
        return None

    def _folder(self, number: int) -> Path:
        return self.jobs.sweep.job(number).folder.parent / "slurm" / str(number)

    def _output(self, number: int) -> Path:
        return self._folder(number) / f"{self.running[number]}_0_log.out"


def queued_ids() -> set[str]:
    """Waiting, running or suspended. Unlike sacct, squeue needs no accounting database."""
    words = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(words, capture_output=True, text=True, env=env)
    if answer.returncode:
        raise OnwardError(
            f"squeue cannot say which jobs are still there: {answer.stderr.strip()}.",
            "Run the command again once SLURM answers.",
        )
    return set(answer.stdout.split())
