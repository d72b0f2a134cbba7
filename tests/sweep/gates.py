"""A callback that holds a sweep's jobs where a test wants them."""

import json
import os
import time
from pathlib import Path

from lightning import Callback

from onward.engine.resume.signals import stop_request

GATE = "+callbacks.gate._target_=tests.sweep.gates.Gate"


class Gate(Callback):
    """Job n waits after step 7 while there is a file `hold-n`, and describes itself in `held-n`."""

    def on_train_batch_end(self, trainer, *_):
        job = Path(trainer.default_root_dir).name
        if trainer.global_step != 7 or not Path(f"hold-{job}").exists():
            return
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        Path(f"new-{job}").write_text(json.dumps({"pid": os.getpid(), "cpus": cpus}))
        Path(f"new-{job}").replace(f"held-{job}")
        while Path(f"hold-{job}").exists() and not stop_request.signal_number:
            time.sleep(0.01)


def hold(folder, *jobs):
    for job in jobs:
        (folder / f"hold-{job}").touch()


def held(command, folder, *jobs):
    """Waits until all of them are at the gate together."""
    files = [folder / f"held-{job}" for job in jobs]
    command.wait_until(lambda: all(file.exists() for file in files))
    return [json.loads(file.read_text()) for file in files]


def release(folder):
    for file in folder.glob("hold-*"):
        file.unlink()
