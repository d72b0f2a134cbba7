"""Sixteen one-step epochs on the same images, as 3 classes and as 1,000."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.command import train
from benchmarks.speed.curves import logged
from benchmarks.speed.figures import Ratio, alternate
from benchmarks.speed.options import Options
from benchmarks.speed.scale import TRAINING_STARTS

IMAGES = 1000
SETTINGS = ["model=small_cnn", "trainer.max_epochs=16", "trainer.limit_train_batches=1"]


def measure(options: Options) -> Iterator[Ratio]:
    contenders = {
        f"{count} classes": partial(seconds, write_classes(options.scratch, count), options)
        for count in (3, IMAGES)
    }
    few, many = alternate(contenders, options.trials).values()
    for name in few[0]:
        above, below = ([trial[name] for trial in trials] for trials in (many, few))
        yield Ratio(
            f"16 one-step epochs, {name}, 1,000 classes / 3", "s", above, below, at_most=1.5
        )


def seconds(root: Path, options: Options) -> dict[str, float]:
    run = train([f"data.root={root}", *SETTINGS], options.scratch)
    started, _ = next(logged(TRAINING_STARTS, run.log, run.launched))
    figures = {"whole command": run.seconds, "from the start of training": run.seconds - started}
    return {name: round(figure, 2) for name, figure in figures.items()}


def write_classes(scratch: Path, count: int) -> Path:
    root, noise = scratch / f"{count} classes", np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(IMAGES):
            (folder := root / split / str(number % count)).mkdir(parents=True, exist_ok=True)
            pixels = noise.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return root
