"""Holding a stored run against what its own version did with it. See samples/format-1/."""

import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from tests.runs import metric_rows, summary

SAMPLES = Path(__file__).parent / "samples/format-1"
OWN = "--config-dir=conf"


def unpack(sample, folder):
    """Copy the run into `folder`, with the code that it names. Returns what its version did."""
    shutil.copy(SAMPLES / "own.py", folder)
    shutil.copytree(SAMPLES / "conf", folder / "conf")
    shutil.copytree(sample, folder / sample.name)
    record = sample.with_suffix(".json")
    return json.loads(record.read_text()) if record.exists() else None


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-6)


def assert_scores_as_it_did(onward, name, then, *words):
    onward("eval", OWN, f"ckpt_path={name}", "output=scores.json", *words)
    now = json.loads((onward.cwd / "scores.json").read_text())
    added = tuple(f"{split}/{name}" for split in ("val", "test") for name in ("ap", "auroc"))
    old = {name: value for name, value in now["metrics"].items() if not name.startswith(added)}
    assert old == close(then["scores"]["metrics"])
    assert now["global_step"] == then["scores"]["global_step"]


def assert_goes_on_as_it_did(onward, name, then, *words, has_same_inputs=True):
    """Without the same inputs, as where augmentation draws, only the start can be compared."""
    (witness := onward.cwd / "witness").mkdir()
    resume = ("train", OWN, f"run_dir={name}", "ckpt_path=last", *words)
    output = onward(*resume, env={"WITNESS": str(witness)}).output
    assert "Changed" not in output and "Warning: The saved" not in output, output
    seen = {f.stem: list(map(json.loads, f.read_text().splitlines())) for f in witness.iterdir()}
    now, before = _steps(seen), _steps(then["batches"])
    assert now.keys() == before.keys()
    for key, step in before.items():
        assert sorted(now[key]["targets"]) == close(sorted(step["targets"])), key
        assert now[key]["sizes"] == step["sizes"], key
        for part in ("lr", "weights", "moments") if has_same_inputs or key == min(before) else ():
            assert sum(now[key][part]) == close(sum(step[part])), (key, part)
    for job, lines in then["metrics"].items():
        folder = onward.cwd / name / ("" if job == name else job)
        assert summary(folder)["status"] == "finished"
        losses, earlier = _losses(metric_rows(folder)), _losses(csv.DictReader(lines))
        assert losses.keys() == earlier.keys()
        kept = [step for step in earlier if has_same_inputs or step < min(before)[1]]
        assert kept and [losses[step] for step in kept] == close([earlier[step] for step in kept])


def _steps(batches):
    """By run and optimizer step, over all ranks."""
    steps = defaultdict(lambda: defaultdict(list))
    for name, rank in batches.items():
        for batch in rank:
            step = steps[name.partition("-")[0], batch["step"]]
            step["targets"] += batch["targets"]
            step["sizes"].append(len(batch["targets"]))
            for part in ("lr", "weights", "moments"):
                step[part].append(batch[part])
    return steps


def _losses(rows):
    return {int(row["step"]): float(row["val/loss"]) for row in rows if row["val/loss"]}
