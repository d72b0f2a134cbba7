import json
import re
import shutil

import pytest
import torch

from tests.runs import summary
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import save_model


def test_an_export_describes_itself_and_predicts_as_its_run(onward, trained, images, tmp_path):
    onward("export", f"ckpt_path={trained}")
    about = json.loads((tmp_path / "exports/safetensors/model.safetensors.json").read_text())
    assert about["classes"] == ["cat", "dog", "owl"]
    assert set(about["preprocessing"]) == {"size", "resize", "interpolation", "mean", "std"}
    from_run, from_export = (
        onward("predict", f"ckpt_path={model}", f"input={images / 'val'}").output.splitlines()
        for model in (trained, "exports/safetensors")
    )
    assert from_export[1:] == from_run[1:]
    assert from_export[0].startswith("Model: exports/safetensors/model.safetensors (exported at")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("format=onxx", "Did you mean onnx?"),
        ("output=taken", "Cannot write"),
        ("quantize=int4", "int8"),
        ("format=pt2 quantize=int8", "format=onnx"),
        ("data.root=nowhere", "does not exist"),
    ],
)
def test_mistakes_are_refused(onward, trained, tmp_path, word, said):
    (tmp_path / "taken").touch()
    assert said in onward("export", f"ckpt_path={trained}", *word.split(), status=2).output


def test_a_run_starts_from_another_runs_weights_and_epoch(onward, trained, images, tmp_path):
    old = trained / "checkpoints/last.ckpt"
    words = (f"data.root={images}", "model=small_cnn", "data.batch_size=8", "run_dir=new")
    start = (f"model.weights={old}", "model.carry_over=true", "trainer.max_epochs=5")
    output = onward("train", *words, *start).output
    assert "0 missing, 0 unexpected, 0 misshapen" in output
    assert re.search(r"moments carried for (\d+) of \1 tensors", output)
    new = torch.load(tmp_path / "new/checkpoints/last.ckpt")
    assert (torch.load(old)["global_step"], new["global_step"]) == (24, 30)
    assert list(new["onward"]["validations"]) == [30]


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
def test_an_export_does_not_name_the_folder_of_its_backbone(onward, images, tmp_path):
    save_model(folder := tmp_path / "private/tiny")
    train = ("train", f"data.root={images}", "trainer.max_epochs=1", "data.batch_size=8")
    onward(*train, f"model.name={folder}")
    onward("export", "output=out")
    shutil.rmtree(folder)
    assert not any(b"private" in file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert "0 missing" in onward(*train, "model.weights=out", env={"HF_HUB_OFFLINE": "1"}).output


def test_eval_and_inspect_take_an_export(onward, trained, images, tmp_path):
    onward("export", f"ckpt_path={trained}", "output=out")
    facts = json.loads(onward("inspect", "ckpt_path=out", "format=json").output)
    assert (facts["sound"], facts["format"], facts["classes"]) == (
        True,
        "safetensors",
        ["cat", "dog", "owl"],
    )
    assert "its run is not here" in onward("eval", "ckpt_path=out", status=2).output
    shutil.copytree(trained, tmp_path / "runs/moved")
    onward("eval", "ckpt_path=out", "output=own.json")
    scores = json.loads((tmp_path / "own.json").read_text())["metrics"]
    assert scores == pytest.approx(summary(trained)["metrics"], abs=1e-5)
    shutil.rmtree(tmp_path / "runs")
    write_images(tmp_path / "field", ("dog", "cat"), per_class=2)  # each has the other's colour
    files = ("predictions=rows.csv", "report=field.html")
    manifest = json.loads((file := tmp_path / "out/model.safetensors.json").read_text())
    del manifest["source"]["history"]  # as in an export of an earlier release
    file.write_text(json.dumps(manifest))
    assert (
        "not noticed"
        in onward("eval", "ckpt_path=out/model.safetensors", "data.root=field", *files).output
    )
    assert (tmp_path / "rows.csv").read_text().count(",false,val") == 4
    assert (tmp_path / "field.html").read_text().count('class="heat"') == 4
    for verb in ("train", "review", "export"):
        assert "is an export" in onward(verb, "ckpt_path=out", status=2).output


def test_without_its_data_an_export_is_written_and_says_that_it_is_not_scored(
    onward, images, tmp_path
):
    shutil.copytree(images, tmp_path / "photos")
    onward("train", "data.root=photos", "model=small_cnn", "trainer.max_epochs=1", "logger=csv")
    (tmp_path / "photos").rename(tmp_path / "moved")
    assert "not scored" in onward("export", "score=true").output
    unchecked = onward("export", "format=torchscript").output
    assert "It was not compared on the run's data: data.root" in unchecked
    assert "cannot be scored" in onward("export", "quantize=int8", status=2).output
    assert not (tmp_path / "exports/onnx-int8").exists()
    found = onward("export", "format=torchscript", "data.root=moved").output
    assert "the same 15 validation" in found and "samples of the run's data" in found
