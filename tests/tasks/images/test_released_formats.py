"""What a release wrote must open in every later one. Never regenerate samples/.

The sample is a narrow small_cnn on the built-in digits, stopped at step 100 of 120.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from onward.tasks.images.data.sources import digits_folder
from tests.runs import summary

SAMPLES = sorted((Path(__file__).parent / "samples").glob("format-*"))


@pytest.fixture(params=SAMPLES, ids=lambda sample: sample.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_its_checkpoints_are_sound_and_score_as_they_did(onward, sample, tmp_path):
    facts = json.loads(onward("inspect", f"ckpt_path={sample}/run", "format=json").output)
    assert facts["sound"] and f"format-{facts['format_version']}" in [s.name for s in SAMPLES]
    onward("eval", f"ckpt_path={sample}/run", "output=scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["val/loss"] == pytest.approx(summary(sample / "run")["metrics"]["val/loss"], 1e-3)


def test_its_run_continues_to_the_end(onward, sample):
    # Another Pillow may encode the digits in other bytes.
    output = onward("train", f"ckpt_path={sample}/run", "allow_data_change=true").output
    assert "at step 100" in output
    finished = summary(sample / "run")
    assert (finished["status"], finished["global_step"]) == ("finished", 120)
    assert finished["metrics"]["val/acc"] > 0.92


def test_its_export_names_the_digits(onward, sample, tmp_path):
    onward("predict", f"ckpt_path={sample}/export", f"input={digits_folder()}", "output=labels.csv")
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig") as file:
        right = [Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(file)]
    assert len(right) == 1797 and sum(right) / len(right) > 0.9
