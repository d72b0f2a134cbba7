"""Checks a promised recall on images that played no part in setting it.

    python benchmarks/recall.py TABLE --recall 0.9 --draws 10 [key=value ...]

TABLE has a column of files, and one of 0 and 1 for each label. Each draw sets a random half of its
images aside as the test split, and trains on the rest, with a validation split and with folds.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WAYS = {"validation": ["data.val_fraction=0.4"], "5 folds": ["data.folds=5"]}


def with_test_split(table: Path, seed: int, copy: Path) -> None:
    header, *rows = csv.reader(table.read_text(encoding="utf-8").splitlines())
    random.Random(seed).shuffle(rows)
    with copy.open("w", encoding="utf-8", newline="") as file:
        split = ([*row, "test" if place % 2 else "train"] for place, row in enumerate(rows))
        csv.writer(file).writerows([[*header, "split"], *split])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("words", nargs="*", help="settings for every run")
    parser.add_argument("--recall", type=float, default=0.9)
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_intermixed_args()
    print("| held out | promises | kept on the test split | mean recall | lowest | false alarms |")
    print("| --- " * 6 + "|")
    for way, settings in WAYS.items():
        recalls, alarms = [], []
        for seed in range(options.draws):
            with tempfile.TemporaryDirectory() as folder:
                with_test_split(options.table, seed, table := Path(folder, "labels.csv"))
                words = [f"data.root={options.table.parent}", f"data.labels={table}"]
                words += [f"run_dir={folder}/run", f"recall={options.recall}", "logger=csv"]
                command = [sys.executable, "-m", "onward", "train", *words, *settings]
                done = subprocess.run([*command, *options.words], capture_output=True, text=True)
                if done.returncode:
                    print(f"Draw {seed}: {done.stderr.strip()}", file=sys.stderr)
                    continue
                summary = json.loads(Path(folder, "run/summary.json").read_bytes())
            for name, point in summary["operating_point"].items():
                recalls.append(summary["metrics"][f"test/recall/{name}"])
                alarms.append(point["false_alarms"] / point["negatives"])
        kept = sum(recall >= options.recall for recall in recalls)
        figures = statistics.mean(recalls), min(recalls), statistics.mean(alarms)
        cells = way, len(recalls), kept, *(f"{figure:.3f}" for figure in figures)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
