"""As much of sbatch, srun, squeue and scontrol as a sweep uses, with real processes.

The folder $SLURM_CONF holds, for each job, `N.script`, `N.queued` until it is over, `N.task` with
its task's process id, and `N.requeue` if it is to start again.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path


def install(folder):
    """Returns the environment in which the commands are found."""
    (folder / "bin").mkdir(parents=True)
    for name in ("sbatch", "srun", "squeue", "scontrol"):
        command = shlex.join([sys.executable, "-I", "-S", __file__, name])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return {
        "SLURM_CONF": str(folder),
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def file(job, kind):
    return Path(os.environ["SLURM_CONF"], f"{job}.{kind}")


def sbatch(script):
    text = Path(script).read_text()
    if "--partition=absent" in text:
        sys.exit("sbatch: error: invalid partition specified: absent")
    job = next(number for number in range(1, 100) if not file(number, "script").exists())
    file(job, "script").write_text(text)
    file(job, "queued").touch()
    with file(job, "log").open("w") as log:
        words = [sys.executable, "-I", "-S", __file__, "run_job", str(job)]
        subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
    print(f"Submitted batch job {job}")


def run_job(job):
    file(job, "requeue").touch()
    while file(job, "requeue").exists():
        file(job, "requeue").unlink()
        subprocess.run(["bash", file(job, "script")], env=os.environ | {"SLURM_JOB_ID": job})
    file(job, "queued").unlink()


def srun(_unbuffered, _flag, output, *command):
    job = os.environ["SLURM_JOB_ID"]
    with Path(output.replace("%j", job).replace("%t", "0")).open("a") as log:
        task = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)
    file(job, "task").write_text(str(task.pid))
    task.wait()
    file(job, "task").unlink()


def squeue(*_):
    for queued in Path(os.environ["SLURM_CONF"]).glob("*.queued"):
        print(queued.stem)


def scontrol(_requeue, job):
    file(job, "requeue").touch()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
