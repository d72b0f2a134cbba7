"""`recall=`, `eval by=`, `compare` and the verdict, through the real commands."""

import csv
import json
import re
from collections import Counter

import pytest
from scipy.stats import binomtest

from onward import load
from onward.tasks.images.comparison import p_value_of
from onward.tasks.images.data.listing import ImageRecord
from tests.engine.report.pages import Page
from tests.runs import summary
from tests.tasks.images.parts import SMALL, write_parts


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def folder(module_onward):
    """With the runs `plain` and `careful`, which have one split, and the console of each."""
    write_parts((cwd := module_onward.cwd) / "parts", 480, test=120)
    write_parts(cwd / "field", 200, seed=1)
    for name, words in {"plain": ["data.augment=none"], "careful": ["recall=defect:0.8"]}.items():
        output = module_onward("train", "data.root=parts", f"run_dir={name}", *SMALL, *words).output
        (cwd / f"{name}.txt").write_text(output)
    return cwd


def test_the_closing_lines_and_the_verdict_say_where_it_fails(folder):
    output, metrics = (folder / "plain.txt").read_text(), summary(folder / "plain")["metrics"]
    assert "highest val/balanced_acc" in output and "interval of val/balanced_acc" in output
    found = round(30 * metrics["test/recall/defect"])
    weakest = (
        f"would be right on 75.0%. The weakest class is defect, with a recall of {found / 30:.2f}"
    )
    assert weakest in output and "calibration error" in output
    page = Page(folder / "plain/report.html").text
    verdict = page.partition(" at step ")[0]
    assert "sorts images into 2 classes" in verdict and weakest in verdict
    assert f"right on {metrics['test/acc']:.1%} of 120 test images" in verdict
    assert all(title in page for title in ("ROC curve", "Precision-recall", "calibration error"))
    assert "Augmentation" not in page and "lora_rank" not in page
    assert "Augmentation" in Page(folder / "careful/report.html").text


def test_every_command_obeys_the_stored_recall_or_a_typed_one(module_onward, folder):
    def defects(*words):
        rows = module_onward("predict", "input=field", *words).rows
        return {row["path"] for row in rows if row["label"] == "defect"}

    trained = summary(folder / "careful")
    point = trained["operating_point"]["defect"]
    assert trained["metrics"]["val/recall/defect"] == pytest.approx(
        1 - point["missed"] / point["positives"]
    )
    assert f"false alarms on {point['false_alarms']} of" in (folder / "careful.txt").read_text()
    module_onward("eval", "ckpt_path=careful", "output=own.json")
    assert json.loads((folder / "own.json").read_text())["metrics"] == pytest.approx(
        trained["metrics"]
    )

    careful, bold = defects("ckpt_path=careful"), defects("ckpt_path=careful", "recall=defect:0.3")
    assert bold < careful and defects("ckpt_path=careful", "recall=false") < careful
    module_onward("export", "ckpt_path=careful", "recall=defect:0.3", "output=bold")
    assert defects("ckpt_path=bold") == bold
    again = load(folder / "bold").with_recall("defect:0.8").predict(folder / "field")
    assert {f"field/{a.path.rpartition('/')[2]}" for a in again if a.label == "defect"} == careful
    for model in ("careful", "bold"):
        words = (f"ckpt_path={model}", "data.root=field", "recall=defect:0.3", "predictions=f.csv")
        module_onward("eval", *words)
        assert Counter(row["predicted"] for row in rows_of(folder / "f.csv"))["defect"] == len(bold)


@pytest.mark.parametrize(
    "words",
    [
        ("train", "data.root=parts", "run_dir=refused", *SMALL),
        ("predict", "ckpt_path=plain", "input=field"),
        ("export", "ckpt_path=plain", "output=refused"),
    ],
)
def test_too_few_positives_are_refused_and_nothing_is_left(module_onward, folder, words):
    assert "needs 299 held-out" in module_onward(*words, "recall=defect:0.99", status=2).output
    assert not (folder / "refused").exists()


def test_a_promise_that_other_data_breaks_is_named(module_onward, folder):
    table = (folder / "field/labels.csv").read_text()
    (folder / "unseen.csv").write_text(table.replace("ok,milled", "defect,milled"))
    words = ("eval", "ckpt_path=careful", "data.root=field")
    assert "recall of defect is met" in module_onward(*words).output
    assert "recall of defect is NOT met" in module_onward(*words, "data.labels=unseen.csv").output
    assert "recall=95 is not possible" in module_onward(*words, "recall=95", status=2).output


def test_each_value_of_a_column_is_scored(module_onward, folder):
    files = ("output=by.json", "predictions=by.csv", "report=by.html")
    output = module_onward("eval", "ckpt_path=careful", "by=kind,label", *files).output
    by, rows = json.loads((folder / "by.json").read_text())["by"], rows_of(folder / "by.csv")
    assert all(
        row["remark"] == f"'=seen {re.search(r'([0-9]+).png', row['path'])[1]}" for row in rows
    )
    for kind, scores in by["kind"].items():
        own = [row for row in rows if (row["kind"], row["split"]) == (kind, "test")]
        assert scores["test/images"] == len(own) == 60
        assert scores["test/acc"] == pytest.approx(sum(r["correct"] == "true" for r in own) / 60)
        assert scores["test/acc_low"] < scores["test/acc"] <= scores["test/acc_high"] + 1e-6
        alarms = sum((r["label"], r["predicted"]) == ("ok", "defect") for r in own)
        assert scores["test/false_alarms/defect"] == pytest.approx(alarms / 45)
    assert "test/recall/defect" not in by["label"]["ok"]
    assert "weakest where kind is cast" in output
    assert "weakest where kind is cast" in Page(folder / "by.html").text.partition("Scored with")[0]
    assert (
        "Did you mean kind?"
        in module_onward("eval", "ckpt_path=plain", "by=kinds", status=2).output
    )


def test_compare_counts_what_was_fixed_and_broken(module_onward, folder):
    wrong = []
    for name in ("careful", "plain"):
        module_onward("eval", f"ckpt_path={name}", "data.root=field", f"predictions={name}.csv")
        wrong.append(
            {r["path"] for r in rows_of(folder / f"{name}.csv") if r["correct"] == "false"}
        )
    module_onward("export", "ckpt_path=plain", "output=tensors")
    module_onward("compare", "careful", "tensors", "data.root=field", "output=c.json")
    facts, page = json.loads((folder / "c.json").read_text()), Page(folder / "compare.html")
    fixed, broken = wrong[0] - wrong[1], wrong[1] - wrong[0]
    assert (facts["images"], facts["fixed"], facts["broken"]) == (200, len(fixed), len(broken))
    assert set(facts["fixed_images"]) == fixed and set(facts["broken_images"]) == broken
    assert facts["p_value"] == pytest.approx(binomtest(len(fixed), len(fixed | broken)).pvalue)
    assert len(page.find("img")) == min(len(fixed), 60) + len(broken) > 0


def test_compare_leaves_out_what_either_model_has_trained_on(module_onward, folder):
    module_onward(
        "train", "data.root=parts", "run_dir=other", *SMALL, "seed=1", "trainer.max_epochs=1"
    )
    module_onward("compare", "plain", "other", "output=d.json")
    splits = [
        (folder / run / "split.jsonl").read_text().splitlines()[1:] for run in ("plain", "other")
    ]
    unseen = [
        {name for name, _, split, _ in map(json.loads, rows) if split != "train"} for rows in splits
    ]
    assert json.loads((folder / "d.json").read_text())["images"] == len(unseen[0] & unseen[1])
    assert "needs two models" in module_onward("compare", "plain", status=2).output


def test_the_images_of_a_group_have_one_vote():
    alone = [ImageRecord(str(n), "", digest=n + 1) for n in range(20)]
    grouped = [image._replace(group=str(image.digest % 2)) for image in alone]
    assert (
        p_value_of(alone, [1] * 20, False)[0] < 1e-5
        and p_value_of(grouped, [1] * 20, False)[0] == 0.5
    )
    p_value, lead = p_value_of(alone, [-n - 1 for n in range(20)], True)
    assert p_value < 1e-5 and lead < 0
