"""Images a second when every layer trains, against loops with the same model and batch."""

from collections.abc import Iterator
from statistics import mean

from benchmarks.speed import trainers
from benchmarks.speed.figures import Ratio, say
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
    job = trainers.Job(SIZE, WARM_UP_STEPS + options.steps)
    rates: dict[str, list[float]] = {name: [] for name in everyone}
    for trial in range(options.trials):
        for name, seconds in trainers.timed_in_turns(everyone, job, options.scratch).items():
            rates[name].append(trainers.BATCH / mean(seconds[WARM_UP_STEPS:]))
            say(trial, name, f"{rates[name][-1]:.4g}")
    for name, (_, target) in BASELINES.items():
        yield Ratio(f"training, ours / {name}", "images/s", rates["Onward"], rates[name], target)
