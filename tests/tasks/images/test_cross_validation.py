"""`data.folds` with no `data.fold`, and the manual's way from a table to a served recall."""

import csv
import json
import shlex
import signal

import numpy as np
import pytest
from PIL import Image

from tests.engine.report.pages import Page
from tests.manual import blocks, section
from tests.processes import PROJECT, python
from tests.runs import assert_same_runs, summary
from tests.tasks.images.commands.test_serve import Server
from tests.tasks.images.model.hugging_face import save_model
from tests.tasks.images.parts import SMALL, write_parts

FOLDED = ("train", "data.root=parts", "data.folds=2", "recall=defect:0.8", *SMALL)
STRESSES = ("miner", "rust", "phoma")


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def splits_of(run):
    rows = map(json.loads, (run / "split.jsonl").read_text().splitlines()[1:])
    return {name: split for name, _, split, _ in rows}


@pytest.mark.slow
def test_all_folds_and_a_final_model_also_after_kills(onward, tmp_path):
    write_parts(tmp_path / "parts", 120, test=40)
    onward(*FOLDED, "run_dir=whole")
    whole, rows = tmp_path / "whole", rows_of(tmp_path / "whole/out_of_fold.csv")
    facts, folds = summary(whole), [splits_of(whole / "folds" / n) for n in "01"]
    held_out = [name for fold in folds for name, split in fold.items() if split == "val"]
    trained = [name for name, split in splits_of(whole).items() if split == "train"]
    assert sorted(held_out) == sorted(trained) == sorted(r["path"].rpartition("/")[2] for r in rows)
    assert (
        len(rows),
        facts["counts"]["test"],
        facts["operating_point"]["defect"]["positives"],
    ) == (120, 40, 30)
    assert facts["metrics"]["val/acc"] == pytest.approx(
        sum(r["correct"] == "true" for r in rows) / 120
    )
    losses = [summary(whole / "folds" / n)["metrics"]["val/loss"] for n in "01"]
    assert facts["metrics"]["val/loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)
    assert "of 120 out-of-fold images wrong" in Page(whole / "report.html").text

    labels = (table := tmp_path / "parts/labels.csv").read_text()
    broken, again = tmp_path / "broken", ("train", "run_dir=broken", "ckpt_path=last")
    for words, file in (
        ((*FOLDED, "run_dir=broken"), "folds/1/checkpoints/last.ckpt"),
        (again, "split.jsonl"),
    ):
        command = onward.start(*words)
        command.wait_until((broken / file).exists)
        command.send(signal.SIGKILL)
        command.finish(None)
        assert "cannot continue with this change" in onward(*again, "seed=5", status=2).output
        if not (broken / "checkpoints/last.ckpt").exists():
            table.write_text(labels.replace("4.png,defect", "4.png,ok"))
            assert "changed since" in onward(*again, status=2).output
            table.write_text(labels)
    assert "Fold 0" not in onward(*again).output
    assert_same_runs(whole, broken)
    assert (broken / "out_of_fold.csv").read_text() == (whole / "out_of_fold.csv").read_text()
    assert "nothing to do" in onward(*again).output

    fork = ("train", "ckpt_path=whole", "run_dir=fork", "trainer.max_epochs=3")
    assert "cannot continue with this change" in onward(*fork, status=2).output
    assert not (tmp_path / "fork").exists()
    (tmp_path / "fewer.csv").write_text("path,label\n0.png,\n")
    assert (
        "out-of-fold"
        in onward("eval", "ckpt_path=whole", "data.corrections=fewer.csv", "output=e.json").output
    )
    assert json.loads((tmp_path / "e.json").read_text())["effective_counts"]["val"] == 119
    rows = (tmp_path / "broken/split.jsonl").read_text().splitlines()
    (tmp_path / "broken/split.jsonl").write_text(
        "\n".join(row for row in rows if '"0.png' not in row)
    )
    assert "2 different validation sets" in onward("runs", "input=.").output


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("recall=defect:0.95", "needs 59 held-out images of that class, and there are 10"),
        ("callbacks=early_stopping", "callbacks.early_stopping watches a score"),
        ("debug=overfit", "scores too little"),
        ("budget=10m", "plans one training"),
        ("data.augment=unheard_of", "is not a valid choice"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_fold(onward, tmp_path, word, message):
    write_parts(tmp_path / "parts", 40)
    assert message in onward(*FOLDED, "recall=null", word, "run_dir=run", status=2).output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_doctor_examines_a_fold(onward, tmp_path):
    write_parts(tmp_path / "parts", 80)
    assert "No check fails" in onward("doctor", *FOLDED[1:]).output


def write_leaves(root, count=160):
    """Each stress tints one channel, and not always enough to see."""
    random, rows = np.random.default_rng(0), [",".join(["file", *STRESSES])]
    (root / "images").mkdir(parents=True)
    for number in range(count):
        has = np.array([number >> bit & 1 for bit in range(3)])
        pixels = random.normal(90 + 60 * has + random.normal(0, 20, 3), 15, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(root / f"images/{number}.jpg")
        rows.append(",".join([f"images/{number}.jpg", *map(str, has)]))
    (root / "labels.csv").write_text("\n".join(rows))


@pytest.mark.slow
def test_the_manual_goes_from_a_table_to_a_served_recall(onward, tmp_path):
    page = section("docs/evaluate.md", "From a table to a served model with a stated recall")
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    train, by, export, script, serve, curl = (shlex.split(line)[1:] for line in lines)
    write_leaves(tmp_path / "coffee")
    save_model(backbone := tmp_path / "backbone")
    output = onward(
        *train, f"model.name={backbone}", "finetune=probe", "threads=1", "logger=csv"
    ).output
    assert "set to find 95% of rust" in output
    assert output.count("output is cached") == 6
    assert "Caching features" not in output.partition("Fold 1,")[2]
    assert "weakest where miner is" in onward(*by).output
    assert "set to find 95% of rust" in onward(*export).output

    threshold = summary(tmp_path / "runs/leaves")["operating_point"]["rust"]["threshold"]
    rows = list(csv.DictReader(python(PROJECT, *script, "--top-k=3", cwd=tmp_path).splitlines()))
    for row in rows:
        (chance,) = (float(row[f"probability_{n}"]) for n in "123" if row[f"top_{n}"] == "rust")
        assert ("rust" in row["label"]) == (chance >= threshold)
    rusty = [row for row in rows if int(row["path"].rpartition("/")[2][:-4]) & 2]
    assert sum("rust" in row["label"] for row in rusty) >= 0.95 * 80

    server = Server(onward, serve[1].removeprefix("ckpt_path="), "reject=0.1")
    assert serve[0] == "serve" and "set to find 95% of rust" in server.command.output
    assert (tmp_path / curl[1].removeprefix("@")).is_file()
    for row in rows[:40]:
        _, answers = server.ask((tmp_path / row["path"]).read_bytes())
        assert answers["predictions"][0]["label"] == row["label"]
