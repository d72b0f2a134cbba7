"""One epoch of experiment=fashion_mnist on a tenth of the data, and on all of it."""

import gzip
import math
import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.command import train
from benchmarks.speed.curves import logged
from benchmarks.speed.figures import Ratio, alternate
from benchmarks.speed.options import Options, leave_out

TIMES = 10
TRAINING_STARTS = re.compile(" INFO Run folder: ")
FIGURES = {
    "whole command": ("s", TIMES),
    "from the start of training": ("s", TIMES),
    "peak memory": ("MB", 1.2),
}


def measure(options: Options) -> Iterator[Ratio]:
    if options.fashion_mnist is None:
        leave_out("time and memory on Fashion-MNIST", "--fashion-mnist")
        return
    roots = {
        "a tenth": write_share(options.fashion_mnist, options.scratch / "tenth", TIMES),
        "all": options.fashion_mnist,
    }
    contenders = {name: partial(one_epoch, root, options) for name, root in roots.items()}
    tenth, whole = alternate(contenders, options.trials).values()
    for name, (unit, limit) in FIGURES.items():
        above, below = ([trial[name] for trial in trials] for trials in (whole, tenth))
        yield Ratio(f"Fashion-MNIST, {name}, all / a tenth", unit, above, below, at_most=limit)


def one_epoch(root: Path, options: Options) -> dict[str, float]:
    settings = ["experiment=fashion_mnist", f"data.root={root}", "trainer.max_epochs=1"]
    run = train(settings, options.scratch)
    started, _ = next(logged(TRAINING_STARTS, run.log, run.launched))
    figures = (run.seconds, run.seconds - started, run.peak_bytes / 1e6)
    return {name: round(figure, 1) for name, figure in zip(FIGURES, figures, strict=True)}


def write_share(source: Path, folder: Path, divisor: int) -> Path:
    """Copy the IDX archives, keeping the first of every `divisor` equal parts of each."""
    if not (archives := list(source.glob("*-idx?-ubyte.gz"))):
        raise SystemExit(f"{source} holds none of Fashion-MNIST's .gz files.")
    folder.mkdir()
    for archive in archives:
        data = gzip.decompress(archive.read_bytes())
        count, *sides = struct.unpack_from(f">{data[3]}I", data, 4)
        kept = count // divisor
        end = 4 + 4 * data[3] + kept * math.prod(sides)
        share = data[:4] + struct.pack(">I", kept) + data[8:end]
        (folder / archive.name).write_bytes(gzip.compress(share, compresslevel=1))
    return folder
