"""Pictures a second when every layer trains, against loops with the same model and batch."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed import trainers
from benchmarks.speed.figures import Ratio, alternate
from benchmarks.speed.options import Options

SIZE = 160
WARM_UP_STEPS = 2
BASELINES = {
    "plain loop": (trainers.plain_loop, 1.2),
    "tuned loop": (trainers.tuned_loop, 0.97),
    "stock Lightning": (trainers.stock_lightning, None),
}


def measure(options: Options) -> Iterator[Ratio]:
    everyone = {"Onward": trainers.onward} | {name: pair[0] for name, pair in BASELINES.items()}
    contenders = {name: partial(rate, trainer, options) for name, trainer in everyone.items()}
    rates = alternate(contenders, options.trials)
    for name, (_, target) in BASELINES.items():
        yield Ratio(f"training, ours / {name}", "pictures/s", rates["Onward"], rates[name], target)


def rate(trainer: Callable[[trainers.Job, Path], None], options: Options) -> float:
    job = trainers.Job(SIZE, WARM_UP_STEPS + options.steps)
    ends = trainers.timed(trainer, job, options.scratch).step_ends
    return trainers.BATCH * options.steps / (ends[-1] - ends[WARM_UP_STEPS - 1])
