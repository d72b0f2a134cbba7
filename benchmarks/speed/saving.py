"""How long training waits for a checkpoint of ResNet-18 and AdamW, against stock Lightning."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.speed import trainers
from benchmarks.speed.figures import Ratio, alternate
from benchmarks.speed.options import Options

SAVES, STEPS_BETWEEN = 5, 6
JOB = trainers.Job(size=64, steps=SAVES * STEPS_BETWEEN, steps_between_saves=STEPS_BETWEEN)


def measure(options: Options) -> Iterator[Ratio]:
    everyone = {"Onward": trainers.onward, "stock Lightning": trainers.stock_lightning}
    contenders = {name: partial(blocked, trainer, options) for name, trainer in everyone.items()}
    ours, stock = alternate(contenders, options.trials).values()
    yield Ratio("blocked per save, stock Lightning / ours", "ms", stock, ours, at_least=10)


def blocked(trainer: Callable[[trainers.Job, Path], None], options: Options) -> float:
    return 1000 * median(trainers.timed_saves(trainer, JOB, options.scratch)[:SAVES])
