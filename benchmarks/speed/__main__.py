"""Runs Onward and each baseline in turn on the CPU, and prints their ratios.

    python -m benchmarks.speed [ROW ...] [options]

Keep the machine otherwise idle. docs/benchmarks.md says what each row measures.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.speed.figures import Ratio
from benchmarks.speed.options import Options
from onward.engine.hardware.cores import available_cores

ROWS = ("accuracy", "throughput", "overhead", "pipeline", "saving", "scale", "classes")


def existing(word: str) -> Path:
    if not Path(word).exists():
        raise argparse.ArgumentTypeError(f"{word} does not exist")
    return Path(word).absolute()  # not resolved: a virtual environment's Python is a link


def split_folder(word: str) -> Path:
    if not all((existing(word) / split).is_dir() for split in ("train", "val")):
        raise argparse.ArgumentTypeError(f"{word} needs class folders under train/ and val/")
    return existing(word)


def positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(word)


def parse(words: list[str]) -> dict:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("rows", nargs="*", default=ROWS, help=f"any of {', '.join(ROWS)}; all by default")
    add("--photos", type=split_folder, help="a folder of photos; the targets suit the flowers")
    add("--tiles", type=split_folder, help="a folder of small images; the target suits EuroSAT")
    add("--fashion-mnist", type=existing, help="the folder with its four .gz files")
    add("--timm-script", type=existing, help="timm's train.py")
    add("--fastai-python", type=existing, help="a Python that can import fastai and timm")
    add("--trials", type=positive, help=f"of each contender ({Options.trials})")
    add("--peer-trials", type=positive, help="fewer trials for timm and fastai")
    add("--peer-seconds", type=positive, help=f"when a peer is stopped ({Options.peer_seconds})")
    add("--peer-size", type=positive, help="their image size, in place of their recipes'")
    add("--peer-epochs", type=positive, help="their epochs, in place of their recipes'")
    add("--timm-args", type=shlex.split, help="in place of its recipe's flags: '--lr 3e-3'")
    add("--fastai-args", type=shlex.split, help="the same, for fastai_fine_tune.py")
    add("--steps", type=positive, help=f"timed in a trial of throughput ({Options.steps})")
    add("--json", type=Path, default=None, help="append each result to this file, one a line")
    chosen = vars(parser.parse_intermixed_args(words))
    if unknown := set(chosen["rows"]) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(ROWS)}")
    return chosen


def append(path: Path, ratio: Ratio, words: list[str]) -> None:
    record = asdict(ratio) | {
        "ratio": ratio.value,
        "verdict": ratio.verdict,
        "arguments": words,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "cores": available_cores(),
        "load": psutil.getloadavg()[0],
        "versions": {name: version(name) for name in ("torch", "lightning", "timm", "pillow")},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def main(words: list[str]) -> None:
    chosen = parse(words)
    rows, json_path = chosen.pop("rows"), chosen.pop("json")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{available_cores()} cores, at a load of {psutil.getloadavg()[0]:.1f}.")
    for row in rows:
        print(f"\n{row}", flush=True)
        with tempfile.TemporaryDirectory(prefix="onward-") as scratch:
            os.environ["ONWARD_CACHE"] = str(Path(scratch) / "cache")
            options = Options(Path(scratch), **chosen)
            for ratio in import_module(f"benchmarks.speed.{row}").measure(options):
                print(ratio, flush=True)
                if json_path:
                    append(json_path, ratio, words)


if __name__ == "__main__":
    main(sys.argv[1:])
