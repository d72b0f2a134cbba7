import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from onward import load
from onward.engine.errors import UserError
from tests.engine.test_walk import nested


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_gets_sorted_rows_that_repeat_the_validation(onward, trained, images, tmp_path):
    onward("predict", f"ckpt_path={trained}", f"input={images / 'val'}", "output=out/a,b=c.csv")
    rows = read(tmp_path / "out/a,b=c.csv")
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == sorted(map(str, images.glob("val/*/*.png")))
    accuracy = np.mean([row["path"].split("/")[-2] == row["label"] for row in rows])
    scores = json.loads((trained / "summary.json").read_text())["metrics"]
    assert accuracy == pytest.approx(scores["val/acc"])
    assert accuracy > 0.9


def test_without_an_output_the_model_and_the_rows_are_printed(onward, trained, images):
    image = images / "val/owl/000.png"
    result = onward("predict", f"run_dir={trained}", f"input={image}", "top_k=3")
    model, *lines = result.output.splitlines()
    assert model.startswith(f"Model: {trained}/checkpoints/")
    (row,) = csv.DictReader(lines)
    assert (row["path"], row["label"]) == (str(image), "owl")
    assert {row["label_2"], row["label_3"]} == {"cat", "dog"}
    chances = [float(row[key]) for key in ("confidence", "confidence_2", "confidence_3")]
    assert chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-3)


def test_odd_names_stay_text_and_bad_files_get_a_reason(onward, trained, images, tmp_path):
    folder, image = tmp_path / "=new", images / "val/cat/000.png"
    (folder / "a").mkdir(parents=True)
    for name in ('a, "b"\r.jpg', "a/x", os.fsdecode(b"caf\xe9.png"), ".hidden.png"):
        shutil.copy(image, folder / name)
    (folder / "cut.png").write_bytes(image.read_bytes()[:200])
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
        (["input=photos", "threads=0"], "threads=0"),
        (["input=photos", "sort=photos/sorted"], "lies inside the input"),
        (["input=photos", "sort=."], "holds the input"),
    ],
)
def test_mistakes_are_refused_and_lose_nothing(onward, trained, tmp_path, words, said):
    for name in ("photos", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "photos/a.png").write_text("mine")
    assert said in onward("predict", f"ckpt_path={trained}", *words, status=2).output
    assert (tmp_path / "photos/a.png").read_text() == "mine"


def test_another_task_is_refused(onward, images):
    onward("train", "experiment=tabular", "trainer.max_epochs=1")
    assert "not a classifier" in onward("predict", f"input={images}", status=2).output


def test_python_takes_images_in_any_form(trained, images):
    model, path = load(trained), images / "val/dog/001.png"
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.array(Image.open(path))]
    (expected,) = model.predict(path)
    assert expected.label == "dog"
    assert model.predict(iter(forms), batch_size=1) == [expected] * 5
    assert model.predict([]) == []
    with pytest.raises(UserError, match=r"nowhere\.png cannot be read"):
        model.predict([path, "nowhere.png"])


def test_python_takes_a_folder_a_tensor_and_a_batch(trained, images):
    model, files = load(trained), sorted(images.glob("val/*/*.png"))
    expected = model.predict(files)
    assert [answer.path for answer in model.predict(images / "val")] == list(map(str, files))
    arrays = np.stack([Image.open(file) for file in files])
    batch = torch.from_numpy(arrays).movedim(-1, 1)
    for form in (images / "val", arrays, batch, batch / 255, list(batch)):
        assert model.predict(form) == expected
    assert [answer.label for answer in model.predict(batch[-1])] == ["owl"]
    with pytest.raises(UserError, match="Leave out Normalize"):
        model.predict(model.preprocessing.normalize(batch))


def test_sort_copies_each_image_to_its_label(onward, trained, images, tmp_path):
    words = (f"input={images / 'val'}", "sort=a,b", "threads=1", "output=rows.csv")
    onward("predict", f"ckpt_path={trained}", *words)
    copies = {(path.parent.name, path.read_bytes()) for path in tmp_path.glob("a,b/*/*")}
    rows = read(tmp_path / "rows.csv")
    assert copies == {(row["label"], Path(row["path"]).read_bytes()) for row in rows}
    assert len(copies) == len(list(images.glob("val/*/*"))) == 15


@pytest.mark.slow
def test_python_imports_torch_late_and_lightning_never(trained, images):
    script = (
        "import sys, onward; assert 'torch' not in sys.modules; import onward.commands.predict; "
        "print(onward.load(sys.argv[1]).predict(sys.argv[2])[0].label, 'lightning' in sys.modules)"
    )
    command = [sys.executable, "-c", script, trained, images / "val/dog/001.png"]
    assert subprocess.check_output(command, text=True) == "dog False\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["val", "val/cat/000.png"])
def test_any_number_of_processes_writes_the_same_rows(onward, trained, images, tmp_path, source):
    words = (f"ckpt_path={trained}", f"input={images / source}", "data.batch_size=4", "top_k=2")
    for size in (1, 2, 3):
        world = (f"trainer.devices={size}", "trainer.accelerator=cpu")
        onward("predict", *words, *world, f"output={size}.csv")
    assert len(read(tmp_path / "1.csv")) == (15 if source == "val" else 1)
    assert read(tmp_path / "1.csv") == read(tmp_path / "2.csv") == read(tmp_path / "3.csv")


def test_too_many_nested_folders_are_refused(onward, trained, tmp_path):
    (tmp_path / "deep").mkdir()
    with nested(tmp_path / "deep", 1100):
        output = onward("predict", f"ckpt_path={trained}", "input=deep", status=2).output
    assert "100 nested folders" in output
