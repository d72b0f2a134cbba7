"""`onward train` as a user starts it: a new interpreter, and an empty cache."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Finished:
    launched: float
    seconds: float
    peak_bytes: int
    """Resident memory, without mapped files such as the image cache and the libraries."""
    log: str


def train(settings: list[str], scratch: Path) -> Finished:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        run, output = Path(name) / "run", Path(name) / "output.txt"
        command = [sys.executable, "-m", "onward", "train", "trainer.accelerator=cpu", *settings]
        environment = os.environ | {"ONWARD_CACHE": str(Path(name) / "cache")}
        launched = time.time()
        with output.open("wb") as file:
            process = psutil.Popen(
                [*command, f"run_dir={run}"], env=environment, stdout=file, stderr=subprocess.STDOUT
            )
            peak = _peak_until_exit(process)
        seconds = time.time() - launched
        if process.returncode:
            sys.exit(f"onward train {' '.join(settings)} failed:\n{output.read_text()}")
        return Finished(launched, seconds, peak, (run / "run.log").read_text())


def _peak_until_exit(process: psutil.Popen) -> int:
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(SECONDS_BETWEEN_LOOKS)
    return peak
