"""Reading run folders, and comparing them."""

import csv
import json
from pathlib import Path

import torch

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.compare import checkpoint_differences, metric_difference

TABULAR = ("train", "experiment=tabular", "data.rows=300", "threads=1", "logger=csv")
"""5 steps an epoch."""


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def metric_rows(folder):
    with (Path(folder) / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def load(folder, name="last"):
    return torch.load(Path(folder) / "checkpoints" / f"{name}.ckpt", weights_only=True)


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in Path(folder).glob("checkpoints/step-*.ckpt"))


def assert_same_runs(left, right):
    """Bit for bit: the last and the best checkpoint, every logged row, and the closing metrics."""
    left, right = Path(left), Path(right)
    assert summary(left)["status"] == summary(right)["status"] == "finished"
    for name in ("last.ckpt", "best.ckpt"):
        a, b = (read_checkpoint(run / "checkpoints" / name).contents for run in (left, right))
        assert checkpoint_differences(a, b) == [], name
    assert metric_difference(left / "metrics.csv", right / "metrics.csv") is None
    assert summary(left)["metrics"] == summary(right)["metrics"]
