"""Runs every fine-tuning strategy on image folders and prints one Markdown table.

    python benchmarks/strategies.py FOLDER [FOLDER ...] [--seeds 0 1 2] [key=value ...]

Each run is the real command, timed from launch to exit with an empty cache of its own. A folder may
carry settings for itself alone: `photos::data.image_size=96,trainer.max_epochs=4`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml

STRATEGIES = ("probe", "partial", "gradual", "probe_then_full", "full", "lora")
GROUP_ROW = re.compile(r"^  \S+(?: to \S+)? +([\d,]+) +[\d,]+ +\S", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    accuracy: float
    seconds: float
    trainable: int
    settings: dict
    last_accuracy: float


def train(settings: list[str], metric: str = "val/acc") -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        command = [sys.executable, "-m", "onward", "train", *settings, f"run_dir={run}"]
        environment = os.environ | {"ONWARD_CACHE": str(Path(scratch) / "cache")}
        started = time.monotonic()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.monotonic() - started
        if done.returncode:
            raise SystemExit(f"{' '.join(settings)} failed:\n{done.stderr}")
        accuracy = json.loads((run / "summary.json").read_text())["metrics"][metric]
        stored = yaml.safe_load((run / "config.yaml").read_text())
    last_accuracy = float(re.findall(rf"step \d+ .*{metric} ([\d.]+)", done.stdout)[-1])
    last_table = done.stdout.rpartition("peak rate")[2]
    trainable = sum(int(count.replace(",", "")) for count in GROUP_ROW.findall(last_table))
    return Result(accuracy, seconds, trainable, stored, last_accuracy)


def row(name: str, strategy: str, seeds: list[int], results: list[Result]) -> str:
    accuracies = [result.accuracy for result in results]
    spread = f" ({min(accuracies):.3f} to {max(accuracies):.3f})" if len(results) > 1 else ""
    cells = (
        name,
        f"`{strategy}`",
        f"{statistics.mean(accuracies):.3f}{spread}",
        f"{statistics.mean(result.last_accuracy for result in results):.3f}",
        f"{statistics.median(result.seconds for result in results):.0f} s",
        f"{results[0].trainable:,}",
        ", ".join(map(str, seeds)),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="+", help="folders, and settings for all of them")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; add threads= to suit")
    options = parser.parse_intermixed_args()
    folders = [word for word in options.words if Path(word.partition("::")[0]).is_dir()]
    shared = [word for word in options.words if word not in folders]
    if not folders or not all("=" in word for word in shared):
        parser.error("give existing folders, and settings as key=value")

    print(
        "| data | strategy | val/acc | last epoch | time | trainable | seeds |\n"
        + "| --- " * 7
        + "|"
    )
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = []
        for folder, _, own in (word.partition("::") for word in folders):
            for strategy in options.strategies:
                settings = [f"data.root={folder}", f"finetune={strategy}", *shared]
                settings += filter(None, own.split(","))
                runs = [pool.submit(train, [*settings, f"seed={seed}"]) for seed in options.seeds]
                rows.append((Path(folder).name, strategy, runs))
        for name, strategy, runs in rows:
            print(row(name, strategy, options.seeds, [run.result() for run in runs]), flush=True)


if __name__ == "__main__":
    main()
