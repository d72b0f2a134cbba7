"""What submitit runs in each task of a SLURM job: one Onward command, saved before a requeue."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.engine.errors import import_extra
from onward.engine.files import write_text
from onward.engine.resume.signals import STOP_SIGNALS
from onward.engine.run import Run

SECONDS_FOR_REQUEUE = 10
SECRET_WORDS = "ONWARD_SECRET_WORDS"
"""The real form of each masked word, as JSON. A job inherits the variables of its sbatch."""


def import_submitit() -> ModuleType:
    return import_extra("submitit", "slurm", "launcher=slurm")


def status_file(folder: Path, job_id: str) -> Path:
    """Holds the exit status once the job has ended for good. submitit's result is a pickle."""
    return folder / f"{job_id}.status"


@dataclass
class SlurmTask:
    run_dir: Path
    start: list[str]
    resume: list[str]
    process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        job = import_submitit().JobEnvironment()
        requeue_signal = signal.Signals[f"SIG{job.USR_SIG}"]
        # Decided here, as SLURM may start the same job again without any warning.
        words = self.resume if Run(self.run_dir).exists() else self.start
        secrets = json.loads(os.environ.get(SECRET_WORDS, "{}"))
        self.process = process = subprocess.Popen(
            [sys.executable, "-m", "onward", *(secrets.get(word, word) for word in words)],
            # SLURM may send it to loader workers too, which would die of it.
            preexec_fn=lambda: signal.signal(requeue_signal, signal.SIG_IGN),
        )
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # pre-empted or cancelled
        status = process.wait()
        if status - 128 in STOP_SIGNALS or status == -signal.SIGTERM:
            time.sleep(SECONDS_FOR_REQUEUE)  # the signal for it may follow SIGTERM
        elif job.global_rank == 0:
            write_text(status_file(job.paths.folder, job.job_id), str(status))

    def checkpoint(self) -> Any:
        """submitit calls this in its signal handler, then requeues the job."""
        if self.process and self.process.returncode is None:
            self.process.terminate()
            with suppress(ChildProcessError):  # `wait` holds a lock in the interrupted frame
                os.waitpid(self.process.pid, 0)
        return import_submitit().helpers.DelayedSubmission(replace(self, process=None))
