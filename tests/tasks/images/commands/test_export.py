import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from onward import load
from tests.tasks.images.model.hugging_face import save_model

MANUAL = Path(__file__).parents[4] / "docs/export.md"


def test_an_export_describes_itself_and_predicts_as_its_run(onward, trained, pictures, tmp_path):
    onward("export", f"ckpt_path={trained}")
    about = json.loads((tmp_path / "exports/safetensors/model.safetensors.json").read_text())
    assert about["classes"] == ["cat", "dog", "owl"]
    assert set(about["preprocessing"]) == {"size", "resize", "interpolation", "mean", "std"}
    from_run, from_export = (
        onward("predict", f"ckpt_path={model}", f"input={pictures / 'val'}").output
        for model in (trained, "exports/safetensors")
    )
    assert from_export == from_run


@pytest.mark.parametrize(
    ("word", "said"), [("format=onxx", "Did you mean onnx?"), ("output=taken", "Cannot write")]
)
def test_mistakes_are_refused(onward, trained, tmp_path, word, said):
    (tmp_path / "taken").touch()
    assert said in onward("export", f"ckpt_path={trained}", word, status=2).output


def test_a_run_starts_from_another_runs_weights_and_epoch(onward, trained, pictures, tmp_path):
    old = trained / "checkpoints/last.ckpt"
    words = (f"data.root={pictures}", "model=small_cnn", "data.batch_size=8", "run_dir=new")
    start = (f"model.weights={old}", "model.carry_over=true", "trainer.max_epochs=5")
    output = onward("train", *words, *start).output
    assert "0 missing, 0 unexpected, 0 misshapen" in output
    assert re.search(r"moments carried for (\d+) of \1 tensors", output)
    new = torch.load(tmp_path / "new/checkpoints/last.ckpt")
    assert (torch.load(old)["global_step"], new["global_step"]) == (24, 30)
    assert list(new["onward"]["validations"]) == [30]


@pytest.mark.slow
def test_the_manuals_python_runs(onward, trained, tmp_path, monkeypatch, capsys):
    onward("export", f"ckpt_path={trained}", "format=onnx")
    pixels = np.random.default_rng(0).integers(256, size=(23, 58, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    with_onward, onnx_alone = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    assert "onward" not in onnx_alone
    exec(onnx_alone, names := {})
    exec(with_onward, {})
    (expected,) = load(trained, "cpu").predict("photo.jpg")
    printed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in printed] == [expected.label] * 2
    model = load(trained, "cpu")
    logits = model.logits(model.preprocessing.load("photo.jpg")[None])[0]
    np.testing.assert_allclose(names["logits"], logits, atol=1e-4)


def test_only_replacing_another_model_is_said(onward, trained, tmp_path):
    first, second = sorted(trained.glob("checkpoints/step-*.ckpt"))[-2:]
    (tmp_path / "model.safetensors").write_text("a stranger's")
    said = [onward("export", f"ckpt_path={c}", "output=.").output for c in (first, first, second)]
    assert "kept as model.safetensors.old" in said[0]
    assert "Replacing" not in said[1]
    assert "Replacing an earlier, different output" in said[2]
    assert [path.read_text() for path in tmp_path.glob("*.old*")] == ["a stranger's"]
    (tmp_path / "model.safetensors").write_text("retrained by hand")
    onward("export", f"ckpt_path={second}", "output=.")
    assert (tmp_path / "model.safetensors.old1").read_text() == "retrained by hand"


def test_an_export_into_its_run_folder_can_be_repeated(onward, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    for _ in range(2):
        assert "Replacing" not in onward("export", "ckpt_path=run", "output=run").output


@pytest.mark.slow
def test_an_export_does_not_name_the_folder_of_its_backbone(onward, pictures, tmp_path):
    save_model(folder := tmp_path / "private/tiny")
    train = ("train", f"data.root={pictures}", "trainer.max_epochs=1", "data.batch_size=8")
    onward(*train, f"model.name={folder}")
    onward("export", "output=out")
    shutil.rmtree(folder)
    assert not any(b"private" in file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert "0 missing" in onward(*train, "model.weights=out", env={"HF_HUB_OFFLINE": "1"}).output
