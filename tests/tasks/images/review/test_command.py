import csv
import shutil

from tests.tasks.images.image_folders import write_images


def test_duplicates_rare_classes_and_a_trained_backbone_are_told(onward, trained, tmp_path):
    root = write_images(tmp_path / "photos")
    write_images(root, ["<b id=injected>"], per_class=1, seed=1)
    shutil.copy(root / "cat" / "000.png", root / "dog" / "copy.png")
    words = ("review", f"ckpt_path={trained}", "data.root=photos")
    output = onward(*words).output
    assert "backbone was trained on" in output
    assert "not judged: <b id=injected>" in output
    assert "<b id=injected>" not in (tmp_path / "review" / "review.html").read_text()
    rows = csv.DictReader((tmp_path / "review" / "duplicates.csv").read_text().splitlines())
    assert [(row["label"], row["copy_set"]) for row in rows] == [("cat", "1"), ("dog", "1")]

    (tmp_path / "review" / "suspects.csv").write_text(edits := "path,label\ncat/001.png,dog\n")
    assert "output=review2" in onward(*words, status=2).output
    assert (tmp_path / "review" / "suspects.csv").read_text() == edits
    assert "inside the input" in onward(*words, "output=photos/review", status=2).output
    assert not (root / "review").exists()


def test_a_task_without_images_says_why_not(onward):
    onward("train", "experiment=tabular", "trainer.max_steps=2", "logger=csv", "threads=1")
    assert "ImageClassifier" in onward("review", status=2).output
    assert "knows its samples" in onward("eval", "report=page.html", status=2).output
    assert "Nothing reads reject=" in onward("predict", "reject=0.1", status=2).output
