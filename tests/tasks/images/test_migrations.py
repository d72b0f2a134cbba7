"""Image runs and exports of earlier versions. tests/samples/format-1/README.md describes them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import onward as package
from onward.tasks.images.data.sources import digits_folder
from tests.runs import summary
from tests.stored_runs import (
    OWN,
    assert_goes_on_as_it_did,
    assert_scores_as_it_did,
    close,
    unpack,
)
from tests.tasks.images.data.building import write_classes

SAMPLES = Path(__file__).parent / "samples/format-1"
PHOTOS = f"data.root={SAMPLES / 'photos'}"


def each(*patterns, marks=()):
    found = sorted(path for pattern in patterns for path in SAMPLES.glob(f"???????/{pattern}/"))
    return [pytest.param(path, id=f"{path.parent.name}-{path.name}", marks=marks) for path in found]


@pytest.mark.parametrize("sample", each("*"))
def test_a_run_or_an_export_answers_as_it_did(sample):
    then = json.loads((sample.parent / f"{sample.name.partition('-')[0]}.json").read_text())
    files = [SAMPLES / "photos" / name for name in then["answers"]]
    answers = package.load(sample, "cpu").predict(files, top_k=4)
    assert [dict(answer.top) for answer in answers] == list(map(close, then["answers"].values()))


@pytest.mark.parametrize("sample", [*each("cached"), *each("lora", marks=pytest.mark.slow)])
def test_a_killed_run_scores_and_goes_on_as_it_did(onward, sample):
    then, is_lora = unpack(sample, onward.cwd), sample.name == "lora"
    assert_scores_as_it_did(onward, sample.name, then, PHOTOS)
    # A scheduler types the groups again.
    again = ["finetune=lora", "finetune.lora_rank=2"] if is_lora else []
    assert_goes_on_as_it_did(onward, sample.name, then, PHOTOS, *again, has_same_inputs=is_lora)
    split = [folder / "split.jsonl" for folder in (sample, onward.cwd / sample.name)]
    was, now = ([json.loads(row)[:3] for row in f.read_text().splitlines()[1:]] for f in split)
    assert now == was


@pytest.mark.parametrize("sample", each("finished"))
def test_a_finished_run_scores_as_it_did_and_can_be_trained_on(onward, sample):
    assert_scores_as_it_did(onward, "finished", unpack(sample, onward.cwd), PHOTOS)
    facts = json.loads(onward("inspect", "ckpt_path=finished", "format=json").output)
    assert (facts["sound"], facts["format_version"]) == (True, 1)
    words = ("ckpt_path=finished", "model=small_cnn", "trainer.max_epochs=4", PHOTOS)
    assert "trainer.max_epochs: 3 -> 4" in onward("train", OWN, *words).output
    assert summary(onward.cwd / "finished")["global_step"] == 16


def test_a_run_on_the_digits_goes_on_and_its_export_names_them(onward):
    """It is a narrow small_cnn, stopped at step 100 of 120."""
    run = shutil.copytree(SAMPLES / "run", onward.cwd / "run")
    # Another Pillow may encode the digits in other bytes.
    assert "at step 100" in onward("train", "ckpt_path=run", "allow_data_change=true").output
    assert summary(run)["global_step"] == 120 and summary(run)["metrics"]["val/acc"] > 0.92
    files = sorted(digits_folder().glob("*/*.png"))[::20]
    answers = package.load(SAMPLES / "export", "cpu").predict(files)
    assert sum(a.label == f.parent.name for a, f in zip(answers, files, strict=True)) > 0.9 * 90


def test_a_run_keeps_the_labels_that_todays_rules_would_not_give(onward):
    """Numbered parts were classes. These settings are those that such a run stored."""
    write_classes(onward.cwd / "photos/zip", part1=6, part2=6)
    words = ("data.root=photos", "model=small_cnn", "data.image_size=8", "run_dir=run")
    onward("train", *words, "data.labels_from=folders", "trainer.max_epochs=1")
    config, split = onward.cwd / "run/config.yaml", (onward.cwd / "run/split.jsonl").read_text()
    stored = yaml.safe_load(config.read_text())
    del stored["data"]["groups"], stored["data"]["stored_labels"]
    stored["data"]["labels_from"] = None
    config.write_text(yaml.safe_dump(stored))
    again = ("train", "ckpt_path=last", "run_dir=run", "trainer.max_epochs=2")
    assert "numbered parts" in onward(*again, "data.stored_labels=false", status=2).output
    assert "keeps the labels and splits" in onward(*again).output
    assert (onward.cwd / "run/split.jsonl").read_text() == split
