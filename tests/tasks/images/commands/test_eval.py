"""`eval report= predictions=`."""

import csv
import json
import re

import pytest

from tests.tasks.images.image_folders import write_images


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_image_gets_a_row_that_agrees_with_the_scores(onward, trained, tmp_path, devices):
    field = tmp_path / "field"
    write_images(field / "val", per_class=3)
    write_images(field / "test", ("dog", "cat"), per_class=2)  # so each has the other's colour
    (field / "val" / "cat" / "broken.png").write_text("no image")
    words = ("eval", f"ckpt_path={trained}", "data.root=field", f"trainer.devices={devices}")
    output = onward(*words, "output=s.json", "report=a, b.html", "predictions=rows.csv").output
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert sorted(tmp_path / row["path"] for row in rows) == sorted(field.rglob("*.png"))
    assert [row["path"].endswith("broken.png") for row in rows if row["error"]] == [True]
    scores = json.loads((tmp_path / "s.json").read_text())
    for split in ("val", "test"):
        right = [row["label"] == row["predicted"] for row in rows if row["split"] == split]
        assert sum(right) / len(right) == pytest.approx(scores[f"{split}/acc"])
    assert "interval of acc" in output and "interval of test/acc" in output
    assert not re.search(r"(?<!/)val/", output)
    page = (tmp_path / "a, b.html").read_text()
    assert "gets 4 of 4 test images wrong" in page
    assert page.count("Confusion matrix") == 2
    assert page.count('class="heat"') == sum(row["correct"] == "false" for row in rows)


def test_an_output_never_takes_the_place_of_another_file(onward, trained):
    words = ("eval", f"ckpt_path={trained}")
    assert "name one file" in onward(*words, "report=x", "predictions=x", status=2).output
    assert "belongs to a run" in onward(*words, f"report={trained}/report.html", status=2).output


def test_its_own_table_is_not_taken_for_the_labels(onward, trained, tmp_path):
    words = ("eval", f"ckpt_path={trained}", "data.root=field", "predictions=field/rows.csv")
    for count in (3, 4):
        write_images(tmp_path / "field", per_class=count)
        assert f"{3 * count} images are scored" in onward(*words).output
