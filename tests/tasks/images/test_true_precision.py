import json

import pytest
import torch

from tests.engine.hardware.tasks import NOISY, assert_resumes_exactly
from tests.runs import load, summary


@pytest.mark.slow
def test_pictures_train_in_bfloat16_resume_and_are_scored(onward, tmp_path, pictures):
    settings = ("train", f"data.root={pictures}", "model=small_cnn", "data.batch_size=12", NOISY[5])
    settings += ("trainer.max_epochs=3", "trainer.precision=bf16-true", "threads=1", "logger=csv")
    assert_resumes_exactly(onward, tmp_path, settings)
    assert load(tmp_path / "cut")["state_dict"]["network.head.weight"].dtype == torch.bfloat16
    onward("eval", "run_dir=cut", "output=scores.json", NOISY[5])
    loss = json.loads((tmp_path / "scores.json").read_text())["val/loss"]
    assert loss == summary(tmp_path / "cut")["metrics"]["val/loss"]
