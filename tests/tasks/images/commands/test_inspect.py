import json

import pytest
import torch

from tests.runs import load


def test_it_shows_the_classes_and_the_best_accuracy(onward, trained):
    facts = json.loads(
        onward("inspect", f"run_dir={trained}", "format=json", "tensors=true").output
    )
    assert facts["sound"] and facts["classes"] == ["cat", "dog", "owl"]
    assert facts["best"]["val/acc"] == load(trained, "best")["onward"]["metrics"]["val/acc"]
    assert facts["tensors"].keys() == load(trained)["state_dict"].keys()
    assert "cat, dog, owl" in onward("inspect", f"ckpt_path={trained}").output


@pytest.mark.parametrize(
    ("bias", "said"), [(torch.zeros(9), "do not fit"), (torch.full([3], torch.nan), "NaN")]
)
def test_an_unsound_head_exits_2(onward, trained, tmp_path, bias, said):
    saved = load(trained)
    saved["state_dict"]["network.head.bias"] = bias
    torch.save(saved, tmp_path / "spoilt.ckpt")
    assert said in onward("inspect", "ckpt_path=spoilt.ckpt", status=2).output
