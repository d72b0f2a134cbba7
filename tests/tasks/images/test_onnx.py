"""An ONNX export: its scores, its predict.py, and opening it without torch."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from onward import load
from onward.config.request import Request
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.inference import onnx_program
from onward.inference.export_checks import ExportData, ExportScores
from onward.inference.exporting import export
from onward.inference.loading import as_predictor, open_model
from tests.manual import blocks, section
from tests.runs import summary

pytestmark = pytest.mark.slow
SITE = Path(np.__file__).parents[1]


@pytest.fixture(scope="module")
def exported(module_onward, trained):
    output = module_onward("export", f"ckpt_path={trained}", "quantize=int8").output
    return module_onward.cwd / "exports/onnx-int8", output


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """It can import onnxruntime, NumPy and Pillow, and nothing else."""
    site = tmp_path_factory.mktemp("site")
    for name in ("onnxruntime", "numpy", "numpy.libs", "PIL", "pillow.libs"):
        (site / name).symlink_to(SITE / name)

    def run(*words, cwd=site):
        command, env = [sys.executable, "-S", *words], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)

    assert "No module named 'torch'" in run("-c", "import torch").stderr
    return run


@pytest.fixture(scope="module")
def odd_images(tmp_path_factory, images):
    folder, noise = tmp_path_factory.mktemp("odd"), np.random.default_rng(0)
    shutil.copytree(images / "val", folder / "usual")

    def blotches(width, height, mode="RGB"):
        coarse = noise.integers(256, size=(3, 3, len(mode)), dtype=np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)

    (exif := Image.Exif())[0x0112] = 6
    blotches(300, 130).save(folder / "rotated.jpg", exif=exif)
    blotches(40, 23, "RGBA").save(folder / "transparent.png")
    blotches(7, 400).save(folder / "strip.png")
    blotches(31, 20).convert("P").save(folder / "palette.gif")
    blotches(31, 20).convert("CMYK").save(folder / "print.jpg")
    deep = np.array(blotches(20, 33).convert("L")).astype(np.uint16) * 200
    Image.fromarray(deep).save(folder / "deep.png")
    return folder


def test_it_is_scored_beside_its_checkpoint(onward, exported, trained, tmp_path):
    folder, output = exported
    rows = re.findall(r"  (checkpoint|int8 static) +([\d.]+) MB +([\d.]+) +[\d.]+ ms", output)
    (_, size, accuracy), (_, small, kept) = ((name, *map(float, row)) for name, *row in rows)
    assert accuracy == pytest.approx(summary(trained)["metrics"]["val/acc"], abs=1e-4)
    assert small < size / 3 and "loses" not in output
    facts = json.loads(onward("inspect", f"ckpt_path={folder}", "format=json").output)
    assert facts["quantization"] == "int8 static"
    onward("eval", f"ckpt_path={folder}", f"run_dir={trained}", "output=scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["val/acc"] == facts["metrics"]["val/acc"] == pytest.approx(kept, abs=1e-4)
    assert scores["val/loss"] == facts["metrics"]["val/loss"]
    assert scores["val/loss"] != pytest.approx(summary(trained)["metrics"]["val/loss"], rel=1e-6)


def test_where_8_bits_lose_a_point_16_are_kept(onward, trained, tmp_path):
    """One huge weight on a dead channel costs nothing, until it sets the scale of the others."""
    saved = torch.load(trained / "checkpoints/best.ckpt")
    state = saved["state_dict"]
    *_, last = (key for key, value in state.items() if value.ndim == 4)
    *_, shift = (key for key in list(state)[: list(state).index(last)] if key.endswith(".bias"))
    state[shift][0], state[last][:, 0] = -1e4, 1e4
    torch.save(saved, tmp_path / "touchy.ckpt")
    output = onward("export", "ckpt_path=touchy.ckpt", "quantize=int8", "output=out").output
    about = json.loads((tmp_path / "out/model.onnx.json").read_text())
    assert about["scores"]["val/acc"] == pytest.approx(summary(trained)["metrics"]["val/acc"])
    assert about["quantization"] == "fp16 weights"
    assert "int8 static" in output and "int8 weights" in output
    assert "Warning: Every int8 method loses more than a point of val/acc" in output


def test_where_every_method_loses_a_point_nothing_is_kept(onward, trained, tmp_path):
    """The layer before makes up for the scale of weights that are too small for 16 bits."""
    saved = torch.load(trained / "checkpoints/best.ckpt")
    state = saved["state_dict"]
    *_, last = (key for key, value in state.items() if value.ndim == 4)
    first_norm = last.replace("conv2.weight", "norm1")
    for key, factor in ((f"{first_norm}.weight", 1e9), (f"{first_norm}.bias", 1e9), (last, 1e-9)):
        state[key] *= factor
    torch.save(saved, tmp_path / "tiny.ckpt")
    output = onward("export", "ckpt_path=tiny.ckpt", "quantize=fp16", status=1).output
    assert "nothing was kept" in output and "without quantize=" in output
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.ckpt"]


@pytest.mark.parametrize(
    ("preprocessing", "objective"),
    [
        ({"resize": 20}, None),
        (
            {"fit": "pad", "levels": [500, 40000]},
            {"problem": "multilabel", "thresholds": [0.2, 0.5, 0.9]},
        ),
        ({"fit": "squash", "interpolation": "bicubic"}, None),
    ],
)
def test_the_script_gives_onwards_answers_without_torch(
    exported, bare_python, odd_images, tmp_path, preprocessing, objective
):
    shutil.copytree(exported[0], folder := tmp_path / "export")
    about = json.loads((folder / "model.onnx.json").read_text())
    about["preprocessing"] |= preprocessing
    (folder / "model.onnx.json").write_text(json.dumps(about | {"objective": objective}))
    done = bare_python(folder / "predict.py", odd_images, "--reject", "0.2", "--top-k", "3")
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader(done.stdout.splitlines()))
    files = [row["path"] for row in rows]
    assert len(files) == 21 and {row["known"] for row in rows} == {"true", "false"}
    for model in (as_predictor(open_model(str(folder)), "cpu"), load(folder)):
        for row, answer in zip(rows, model.predict(files, 3, reject=0.2), strict=True):
            assert (row["label"], row["known"]) == (answer.label, str(answer.known).lower()), row
            assert float(row["confidence"]) == pytest.approx(answer.confidence, abs=1e-4), row


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_large_model_keeps_its_weights_in_a_second_file(
    onward, trained, images, bare_python, tmp_path, monkeypatch, quantize
):
    checkpoint, folder, owl = open_checkpoint(str(trained)), tmp_path / "out", images / "val/owl"
    scores = ExportScores(ExportData(checkpoint, Request("train")), quantize, score=True)
    folder.mkdir()
    (data := folder / "model.onnx.data").write_text("a stranger's")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_program, "MOST_IN_ONE_FILE", 1000)
        model, _ = export(checkpoint, "onnx", folder, finish=scores.finish)
    assert (folder / "model.onnx.data.old").read_text() == "a stranger's"
    assert 4 * model.stat().st_size < data.stat().st_size < scores.kept.size
    assert scores.kept.name == ("int8 static" if quantize else "onnx")

    expected = load(trained, "cpu").embed(owl)
    error = np.abs(load(folder).embed(owl) - expected).max()
    assert error < (0.1 if quantize else 1e-4) * np.abs(expected).max()
    assert bare_python(folder / "predict.py", owl, "--reject", "0.2").stdout.count(",owl,") == 5
    if quantize:
        return
    assert [row["label"] for row in onward("predict", "ckpt_path=out", f"input={owl}").rows] == [
        "owl"
    ] * 5
    whole = data.read_bytes()
    data.write_bytes(whole[:-4] + b"oops")
    with pytest.raises(UserError, match=r"model\.onnx\.data is damaged"):
        load(folder)
    data.unlink()
    assert "model.onnx.data is missing" in onward("inspect", "ckpt_path=out", status=2).output
    data.write_bytes(whole)
    export(checkpoint, "onnx", folder)
    assert not data.exists() and load(folder).predict(owl)[0].label == "owl"


def test_the_script_names_a_bad_file_and_goes_on(exported, bare_python, images, tmp_path):
    (tmp_path / "bad.png").write_text("no image")
    done = bare_python(exported[0] / "predict.py", tmp_path, images / "val/owl/000.png")
    assert done.returncode == 1 and "bad.png cannot be read" in done.stderr
    assert ",owl," in done.stdout


def test_load_imports_no_torch(exported, images):
    script = (
        "import sys, onward; model = onward.load(sys.argv[1]); model.embed(sys.argv[2]); "
        "print(model.predict(sys.argv[2], reject=0.2)[0].label, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, exported[0], images / "val/dog"]
    assert subprocess.check_output(command, text=True) == "dog False\n"


def test_the_manuals_python_runs(exported, bare_python, images, tmp_path, monkeypatch, capsys):
    shutil.copytree(exported[0], tmp_path / "exports/onnx")
    Image.open(images / "val/owl/000.png").save(tmp_path / "photo.jpg")
    titles = ("From Python", "With the ONNX files alone")
    with_onward, alone = (blocks(section("docs/export.md", title), "python")[0] for title in titles)
    monkeypatch.chdir(tmp_path)
    exec(with_onward, {})
    assert capsys.readouterr().out.startswith("owl ")
    assert bare_python("-c", alone, cwd=tmp_path).stdout.startswith("owl ")


def test_predict_answers_from_an_onnx_export_without_torch(onward, exported, trained, images):
    words = ["predict", f"input={images / 'val'}", "top_k=2"]
    script = "import sys, onward.cli; onward.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, *words, f"ckpt_path={exported[0]}"]
    rows = list(csv.DictReader(subprocess.check_output(command, text=True).splitlines()))
    expected = onward(*words, f"ckpt_path={trained}").rows
    assert [(row["path"], row["label"], list(row)) for row in rows] == [
        (row["path"], row["label"], list(row)) for row in expected
    ]


def test_a_recall_is_not_promised_of_a_quantized_model_that_is_not_scored(
    onward, trained, tmp_path
):
    words = "export", f"ckpt_path={trained}", "quantize=int8", "score=false", "recall=cat:0.5"
    assert "cannot be set again" in onward(*words, status=2).output
    assert not (tmp_path / "exports/onnx-int8/model.onnx").exists()
