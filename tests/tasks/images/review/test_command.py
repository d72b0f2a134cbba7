import csv
import os
import shutil
from types import SimpleNamespace

import pytest

from onward.commands import review
from onward.config.request import Request
from onward.engine.errors import UserError
from onward.task import Findings
from tests.tasks.images.image_folders import write_images


def test_duplicates_rare_classes_and_a_trained_backbone_are_told(onward, trained, tmp_path):
    root = write_images(tmp_path / "photos")
    write_images(root, ["<b id=injected>"], per_class=1, seed=1)
    shutil.copy(root / "cat" / "000.png", root / "dog" / "copy.png")
    words = ("review", f"ckpt_path={trained}", "data.root=photos")
    output = onward(*words).output
    assert "backbone was trained on" in output
    assert "may be the model's mistake" in output
    header = (tmp_path / "review" / "suspects.csv").read_text().splitlines()[0]
    assert header == "path,label,suggested,score,verdict"
    assert "not judged: <b id=injected>" in output
    assert "<b id=injected>" not in (tmp_path / "review" / "review.html").read_text()
    rows = csv.DictReader((tmp_path / "review" / "duplicates.csv").read_text().splitlines())
    assert [(row["label"], row["copy_set"]) for row in rows] == [("cat", "1"), ("dog", "1")]

    (tmp_path / "review" / "suspects.csv").write_text(edits := "path,label\ncat/001.png,dog\n")
    assert "output=review2" in onward(*words, status=2).output
    assert (tmp_path / "review" / "suspects.csv").read_text() == edits
    assert "inside the input" in onward(*words, "output=photos/review", status=2).output
    assert not (root / "review").exists()


def test_a_folder_without_labels_is_refused(onward, trained, tmp_path):
    write_images(tmp_path / "photos", ["unsorted"])
    for root, cause in (("photos", "No label can be checked"), ("photos/unsorted", "no class")):
        output = onward("review", f"ckpt_path={trained}", f"data.root={root}", status=2).output
        assert cause in output and output.count("Error:") == 1 and "Warning" not in output
    assert not (tmp_path / "review").exists()


@pytest.mark.parametrize("stop", ["a.csv", "b.csv", "review.html"])
def test_an_interrupted_review_blocks_the_next_only_if_it_was_edited(
    trained, tmp_path, monkeypatch, stop
):
    folder, replace = tmp_path / "review", os.replace

    def run(label, stop=None):
        def stopping(source, target):
            if target == folder / str(stop):
                raise KeyboardInterrupt
            replace(source, target)

        tables = {name: [["path", "label"], ["1.png", label]] for name in "ab"}
        findings = Findings({"template": "engine/report/base.html"}, tables)
        task = SimpleNamespace(review=lambda _: findings)
        monkeypatch.setattr(review, "bare_task", lambda *_: task)
        monkeypatch.setattr(os, "replace", stopping)
        review.run(Request.parse(["review", f"ckpt_path={trained}", f"output={folder}"]))

    run("first")
    with pytest.raises(KeyboardInterrupt):
        run("second", stop)
    run("third")
    assert "third" in (folder / "b.csv").read_text()
    with pytest.raises(KeyboardInterrupt):
        run("fourth", stop)
    (folder / "a.csv").write_text(edits := "path,label\n1.png,mine\n")
    os.utime(folder / "a.csv", (0, 0))  # its age says nothing
    with pytest.raises(UserError, match=r"a\.csv, which was edited"):
        run("fifth")
    assert (folder / "a.csv").read_text() == edits


def test_a_task_without_images_says_why_not(onward):
    onward("train", "experiment=tabular", "trainer.max_steps=2", "logger=csv", "threads=1")
    assert "ImageClassifier" in onward("review", status=2).output
    assert "knows its samples" in onward("eval", "report=page.html", status=2).output
    assert "Nothing reads reject=" in onward("predict", "reject=0.1", status=2).output
