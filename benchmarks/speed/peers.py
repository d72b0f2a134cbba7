"""timm's train.py and fastai's fine_tune: their settings, and watching them train."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.curves import Curve

MODEL = "resnet18.a1_in1k"
TIMM_SCORE = re.compile(r"Test: \[ *(\d+)/\1\].*Acc@1: +[\d.]+ \( *(?P<percent>[\d.]+)\)")
FASTAI_SCORE = re.compile(r"^accuracy (?P<percent>[\d.]+)%")


@dataclass(frozen=True)
class Recipe:
    size: int
    epochs: int
    flags: str


# The best that were found.
RECIPES = {
    ("timm", "photos"): Recipe(
        size=192,
        epochs=3,
        flags="--batch-size 16 --lr 5e-3 --layer-decay 0.7 --layer-decay-no-opt-scale 0.3 "
        "--head-init-scale 0 --crop-pct 1",
    ),
    ("timm", "tiles"): Recipe(
        size=64,
        epochs=3,
        flags="--batch-size 16 --lr 8e-3 --layer-decay 0.75 --layer-decay-no-opt-scale 0.2 "
        "--vflip 0.5 --scale 0.8 1 --crop-pct 1",
    ),
    ("fastai", "photos"): Recipe(
        size=160, epochs=4, flags="--batch 16 --lr 8e-3 --lr-mult 3 --plain-head --still-batchnorm"
    ),
    ("fastai", "tiles"): Recipe(
        size=64,
        epochs=4,
        flags="--min-scale 0.8 --lr 1e-2 --lr-mult 2 --plain-head --still-batchnorm",
    ),
}


@dataclass(frozen=True)
class Peer:
    command: list[str]
    """Without the seed, which goes last."""
    score: re.Pattern[str]

    def run(self, seed: int, target: float, cap: float, cwd: Path) -> Curve:
        """Train until `target` is reached, `cap` seconds have passed, or the schedule ends."""
        launched = time.monotonic()
        process = subprocess.Popen(
            [*self.command, str(seed)],
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # so that its loader workers can be stopped with it
        )
        timer = threading.Timer(cap, _stop, [process])
        points, output = [], []
        with process:
            timer.start()
            try:
                for line in process.stdout or []:
                    output.append(line)
                    if match := self.score.search(line):
                        points.append((time.monotonic() - launched, float(match["percent"]) / 100))
                        if points[-1][1] >= target:
                            break
                else:
                    process.wait()
            finally:
                timer.cancel()
                _stop(process)
        seconds = time.monotonic() - launched
        succeeded = points and (process.returncode == 0 or points[-1][1] >= target)
        if seconds < cap and not succeeded:
            sys.exit(f"{' '.join(self.command)} failed:\n{''.join(output[-30:])}")
        return Curve(points, seconds)


def _stop(process: subprocess.Popen) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def timm(script: Path, folder: Path, size: int, epochs: int, flags: Sequence[str] = ()) -> Peer:
    classes = sum(path.is_dir() for path in (folder / "train").iterdir())
    settings = (
        f"--model {MODEL} --pretrained --num-classes {classes} --img-size {size} --val-split val "
        "--device cpu --channels-last --no-prefetcher --workers 1 --batch-size 32 "
        "--opt adamw --opt-kwargs fused=True --lr 1e-3 --weight-decay 0.05 "
        f"--sched cosine --sched-on-updates --warmup-epochs 0 --epochs {epochs} "
        "--scale 0.5 1 --color-jitter 0 --checkpoint-hist 1"
    )
    command = [sys.executable, str(script), "--data-dir", str(folder), *settings.split()]
    return Peer([*command, *flags, "--seed"], TIMM_SCORE)


def fastai(python: Path, folder: Path, size: int, epochs: int, flags: Sequence[str] = ()) -> Peer:
    script = Path(__file__).with_name("fastai_fine_tune.py")
    return Peer([*map(str, (python, script, *flags, folder, MODEL, size, epochs))], FASTAI_SCORE)
