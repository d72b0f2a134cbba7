import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from onward import load
from onward.engine.errors import UserError
from tests.engine.test_walk import nested


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_gets_sorted_rows_that_repeat_the_validation(onward, trained, pictures, tmp_path):
    onward("predict", f"ckpt_path={trained}", f"input={pictures / 'val'}", "output=out/a,b=c.csv")
    rows = read(tmp_path / "out/a,b=c.csv")
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == sorted(map(str, pictures.glob("val/*/*.png")))
    accuracy = np.mean([row["path"].split("/")[-2] == row["label"] for row in rows])
    scores = json.loads((trained / "summary.json").read_text())["metrics"]
    assert accuracy == pytest.approx(scores["val/acc"])
    assert accuracy > 0.9


def test_without_an_output_only_the_rows_are_printed(onward, trained, pictures):
    picture = pictures / "val/owl/000.png"
    result = onward("predict", f"run_dir={trained}", f"input={picture}", "top_k=3")
    (row,) = csv.DictReader(result.output.splitlines())
    assert (row["path"], row["label"]) == (str(picture), "owl")
    assert {row["label_2"], row["label_3"]} == {"cat", "dog"}
    chances = [float(row[key]) for key in ("confidence", "confidence_2", "confidence_3")]
    assert chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-3)


def test_odd_names_stay_text_and_bad_files_get_a_reason(onward, trained, pictures, tmp_path):
    folder, picture = tmp_path / "=new", pictures / "val/cat/000.png"
    (folder / "a").mkdir(parents=True)
    for name in ('a, "b"\r.jpg', "a/x", os.fsdecode(b"caf\xe9.png"), ".hidden.png"):
        shutil.copy(picture, folder / name)
    (folder / "cut.png").write_bytes(picture.read_bytes()[:200])
    (folder / "empty.png").touch()
    (folder / "out.csv").write_text("an earlier answer")
    words = ("input==new", "output==new/out.csv", "data.batch_size=1")
    assert "2 of the files" in onward("predict", f"ckpt_path={trained}", *words).output
    assert [(r["path"], r["label"], r["error"][:9]) for r in read(folder / "out.csv")] == [
        ('\'=new/a, "b"\r.jpg', "cat", ""),
        ("'=new/a/x", "cat", ""),
        ("'=new/caf\\udce9.png", "cat", ""),
        ("'=new/cut.png", "", "cut short"),
        ("'=new/empty.png", "", "empty fil"),
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "input=FILE"),
        (["input=fotos"], "Did you mean photos?"),
        (["input=empty"], "holds no files"),
        (["input=photos", "output=photos"], "is not a file"),
        (["input=photos/a.png", "output=photos/a.png"], "is an input"),
        (["input=photos", "output=photos/a.png/out.csv"], "Cannot write"),
        (["input=photos", "top_k=0"], "top_k=0"),
    ],
)
def test_mistakes_are_refused_and_lose_nothing(onward, trained, tmp_path, words, said):
    for name in ("photos", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "photos/a.png").write_text("mine")
    assert said in onward("predict", f"ckpt_path={trained}", *words, status=2).output
    assert (tmp_path / "photos/a.png").read_text() == "mine"


def test_another_task_is_refused(onward, pictures):
    onward("train", "experiment=tabular", "trainer.max_epochs=1")
    assert "not a classifier" in onward("predict", f"input={pictures}", status=2).output


def test_python_takes_pictures_in_any_form(trained, pictures):
    model, path = load(trained), pictures / "val/dog/001.png"
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.array(Image.open(path))]
    (expected,) = model.predict(path)
    assert expected.label == "dog"
    assert model.predict(iter(forms), batch_size=1) == [expected] * 5
    assert model.predict([]) == []
    with pytest.raises(UserError, match=r"nowhere\.png cannot be read"):
        model.predict([path, "nowhere.png"])


@pytest.mark.slow
def test_python_imports_torch_late_and_lightning_never(trained, pictures):
    script = (
        "import sys, onward; assert 'torch' not in sys.modules; import onward.commands.predict; "
        "print(onward.load(sys.argv[1]).predict(sys.argv[2])[0].label, 'lightning' in sys.modules)"
    )
    command = [sys.executable, "-c", script, trained, pictures / "val/dog/001.png"]
    assert subprocess.check_output(command, text=True) == "dog False\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["val", "val/cat/000.png"])
def test_any_number_of_processes_writes_the_same_rows(onward, trained, pictures, tmp_path, source):
    words = (f"ckpt_path={trained}", f"input={pictures / source}", "data.batch_size=4", "top_k=2")
    for size in (1, 2, 3):
        team = (f"trainer.devices={size}", "trainer.accelerator=cpu")
        onward("predict", *words, *team, f"output={size}.csv")
    assert len(read(tmp_path / "1.csv")) == (15 if source == "val" else 1)
    assert read(tmp_path / "1.csv") == read(tmp_path / "2.csv") == read(tmp_path / "3.csv")


def test_too_many_nested_folders_are_refused(onward, trained, tmp_path):
    (tmp_path / "deep").mkdir()
    with nested(tmp_path / "deep", 1100):
        output = onward("predict", f"ckpt_path={trained}", "input=deep", status=2).output
    assert "100 nested folders" in output
