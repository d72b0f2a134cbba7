import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import onward
from onward.engine.errors import UserError
from onward.engine.files import digest
from onward.inference import onnx_program
from onward.inference.exporting import export
from tests.inference import own_code
from tests.inference.own_runs import CODE, CONF, best_net, rows, with_class, write_project

SLOW = pytest.mark.slow
PROGRAMS = ["torchscript", pytest.param("pt2", marks=SLOW), pytest.param("onnx", marks=SLOW)]


def export_as(run, name, format, folder):
    return export(with_class(run, name), format, folder, {f"{CODE}.{name}", "torch.nn.Tanh"})


def assert_no_paths(folder, *places):
    for file in folder.iterdir():
        content = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert not any(bytes(place) in content for place in (*places, Path(__file__).parent))


def test_weights_need_no_class_and_name_no_path(onward, run, tmp_path):
    onward("export", f"ckpt_path={run}", "output=out")
    assert_close(
        safetensors.torch.load_file(tmp_path / "out/model.safetensors"), best_net(run).state_dict()
    )
    assert_no_paths(tmp_path / "out", run.parent)
    about = json.loads((tmp_path / "out/model.safetensors.json").read_text())
    assert about["settings"]["data"]["notes"] == "notes.txt" and "data.notes" in about["shortened"]
    assert "needs the run's data module" in onward("predict", "ckpt_path=out", status=2).output


@SLOW
@pytest.mark.parametrize("format", ["state_dict", "torchscript", "onnx"])
def test_a_late_compiled_and_tied_model_is_exported(command, late_run, tmp_path, format):
    said = command("export", f"format={format}", "output=out", run=late_run)
    assert format == "state_dict" or "6 samples of the run's data" in said
    assert_no_paths(tmp_path / "out", late_run.parent)
    trained, exported = (
        onward.load(path, "cpu", config_dir=late_run.parent / "conf")
        for path in (late_run, tmp_path / "out")
    )
    with torch.no_grad():
        expected = trained(rows(7)) * 2
        assert_close(exported(x=rows(7), scale=torch.full((7, 1), 2.0)), expected)
    if format == "state_dict":
        plain = own_code.Late(nn.Tanh()).eval()
        plain.head, plain.module = nn.Linear(6, 2), nn.Linear(6, 2, bias=False)
        plain.load_state_dict(torch.load(tmp_path / "out/model.pth", weights_only=True))
        assert_close(plain(rows(7), 2), expected)


@pytest.mark.parametrize("format", PROGRAMS)
def test_a_program_takes_several_inputs_at_any_batch_size(run, tmp_path, format):
    export_as(run, "TwoInputs", format, tmp_path)
    inputs = rows(7), torch.arange(7)
    expected = best_net(run, own_code.TwoInputs)(*inputs)
    found = onward.load(tmp_path, "cpu")(*inputs)
    assert_close(found, tuple(expected.values()) if format == "onnx" else expected)
    (manifest,) = tmp_path.glob("*.json")
    assert json.loads(manifest.read_text())["signature"] == {
        "inputs": {
            "x": {"dtype": "float32", "shape": ["batch", 4]},
            "shift": {"dtype": "int64", "shape": ["batch"]},
        },
        "outputs": ["logits", "label"],
    }


@pytest.mark.parametrize("format", PROGRAMS[:2])
def test_a_model_without_a_batch_keeps_its_examples_shape(run, tmp_path, caplog, format):
    export_as(run, "OneSize", format, tmp_path)
    assert "takes no other batch size" in caplog.text
    assert_close(onward.load(tmp_path, "cpu")(rows(1)[0]), best_net(run)(rows(1)))


@pytest.mark.parametrize("format", PROGRAMS)
def test_a_branch_that_no_check_takes_is_refused_with_its_line(run, tmp_path, capfd, format):
    with pytest.raises(
        UserError, match=r"own_code.py:\d+, in forward: if x.max\(\) > 100:\n.*where"
    ):
        export_as(run, "Branching", format, tmp_path)
    assert not list(tmp_path.iterdir())
    assert "aten" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["Unfaithful", "Widened"])
def test_a_program_that_is_wrong_only_on_the_runs_data_is_not_kept(onward, run, tmp_path, name):
    write_project(tmp_path, name)
    torch.save(with_class(run, name).contents, tmp_path / "copy.ckpt")
    words = ("ckpt_path=copy.ckpt", "format=torchscript", "output=out")
    assert "a batch of 6 from the run's data" in onward("export", CONF, *words, status=1).output
    assert not (tmp_path / "out").exists()


def test_the_closing_line_says_what_a_program_was_compared_on(onward, run, tmp_path):
    write_project(tmp_path, "OneSize")
    contents = with_class(run, "OneSize").contents
    words = ("export", CONF, "ckpt_path=copy.ckpt", "format=torchscript")
    torch.save(contents, tmp_path / "copy.ckpt")
    assert "on 1 sample of the run's data" in onward(*words).output
    contents["onward"]["settings"]["data"]["_target_"] = f"{CODE}.Gone"
    torch.save(contents, tmp_path / "copy.ckpt")
    assert "not compared on the run's data: " in onward(*words).output


def test_a_program_needs_an_example(run, tmp_path):
    with pytest.raises(UserError, match=r"set self\.example_input_array"):
        export_as(run, "Net", "onnx", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_exported_weights_are_scored_on_their_runs_data(onward, command, run, tmp_path):
    onward("export", f"ckpt_path={run}", "output=out")
    command("eval", "output=run.json")
    words = (f"--config-dir={run.parent / 'conf'}", "ckpt_path=out", f"run_dir={run}")
    onward("eval", *words, "output=export.json")
    ours, theirs = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("export", "run"))
    assert ours["metrics"] == theirs["metrics"] and ours["checkpoint"] == "out/model.safetensors"
    assert f"{CODE}.Net" in onward("inspect", "ckpt_path=out").output
    assert "onnxruntime.quantization" in command("export", "quantize=int8", status=2)
    assert "not a classifier" in command("serve", "port=0", status=2)


@SLOW
def test_an_onnx_export_has_a_script_that_takes_arrays(run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_program, "MOST_IN_ONE_FILE", 0)
    monkeypatch.setattr(onnx_program, "LEAST_OUTSIDE", 12)
    export_as(run, "TwoInputs", "onnx", tmp_path)
    about = json.loads((tmp_path / "model.onnx.json").read_text())
    assert about["data_sha256"] == digest(tmp_path / "model.onnx.data")
    inputs = {"x.npy": rows(7), "shift.npy": torch.arange(7)}
    for name, tensor in inputs.items():
        np.save(tmp_path / name, tensor.numpy())
    printed = subprocess.check_output([sys.executable, "predict.py", *inputs], cwd=tmp_path)
    expected = best_net(run, own_code.TwoInputs)(*inputs.values())
    assert_close({key: torch.tensor(value) for key, value in json.loads(printed).items()}, expected)
