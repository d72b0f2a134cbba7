import json
import shutil

import pytest
import torch

from tests.runs import TABULAR, flip_bit, load


@pytest.fixture(scope="module")
def run(module_onward):
    half = ("trainer.precision=16-mixed", "amp.force=true")
    module_onward(*TABULAR, *half, "trainer.max_epochs=2", "run_dir=run")
    return module_onward.cwd / "run"


def test_it_shows_what_the_checkpoint_holds(onward, run):
    facts = json.loads(onward("inspect", f"run_dir={run}", "format=json", "tensors=true").output)
    saved = load(run)
    assert facts["sound"] is True
    assert (facts["format_version"], facts["global_step"], facts["epoch"]) == (2, 10, 2)
    assert facts["best"]["val/loss"] == load(run, "best")["onward"]["metrics"]["val/loss"]
    assert facts["scaler"]["scale"] == saved["MixedPrecision"]["scale"]
    assert facts["sizes"]["file_bytes"] == (run / "checkpoints/last.ckpt").stat().st_size
    assert facts["tensors"].keys() == saved["state_dict"].keys()
    assert facts["environment"]["torch"] == torch.__version__.partition("+")[0]
    assert "Regressor" in onward("inspect", f"ckpt_path={run}").output


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda saved: saved["onward"].update(format_version=3), "Upgrade Onward"),
        (lambda saved: saved.pop("optimizer_states"), "lacks optimizer_states"),
        (lambda saved: saved.pop("onward"), "model.weights"),
        (
            lambda saved: saved["state_dict"].update({"layers.0.bias": torch.zeros(9)}),
            "do not fit",
        ),
        (lambda saved: saved["state_dict"]["layers.0.bias"].fill_(torch.nan), "NaN"),
        (lambda saved: saved["state_dict"].pop("layers.0.bias"), "layers.0.bias"),
    ],
)
def test_unsound_contents_exit_2(onward, run, tmp_path, spoil, said):
    saved = load(run)
    spoil(saved)
    torch.save(saved, tmp_path / "spoilt.ckpt")
    assert said in onward("inspect", "ckpt_path=spoilt.ckpt", status=2).output


def test_damaged_bytes_exit_2(onward, run, tmp_path):
    flip_bit(shutil.copy(run / "checkpoints/last.ckpt", tmp_path))
    assert "checksum" in onward("inspect", "ckpt_path=last.ckpt", status=2).output
