"""Reading run folders, and comparing them."""

import csv
import json
from pathlib import Path

import torch

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.compare import digests, row_differences, unequal

TABULAR = ("train", "experiment=tabular", "data.rows=300", "threads=1", "logger=csv")
"""5 steps an epoch."""
CONF = f"--config-dir={Path(__file__).parent / 'conf'}"
NOISY = ("train", CONF, "experiment=noisy")
"""4 steps an epoch and 12 in all, each one saved. See noisy_task.py."""
RESUME = ("train", CONF, "ckpt_path=last")
SELF_KILL = "+callbacks.kill={{_target_:onward.engine.resume.self_kill.SelfKill,steps:{}}}"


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
        named = filter(None, (one["onward"]["settings"].get("run_dir") for one in (a, b)))
        folders = *named, left, right  # a path counts from its run's folder
        different = unequal(digests(a, *folders), digests(b, *folders))
        assert not different, f"{name}: {different}"
    assert not list(row_differences(left / "metrics.csv", right / "metrics.csv"))
    assert summary(left)["metrics"] == summary(right)["metrics"]


def sabotage(order):
    """The environment in which the noisy task's Saboteur acts on "hook step action"."""
    return {"SABOTAGE": order}


def flip_bit(path, share=0.5):
    """In place, as a failing disk would: every hard link to the file sees it."""
    with Path(path).open("r+b") as file:
        file.seek(place := int(Path(path).stat().st_size * share))
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 0x10]))
