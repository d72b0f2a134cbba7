import pytest
import yaml

from tests.runs import assert_same_runs


@pytest.mark.slow
def test_both_trials_work_through_an_unfreeze(onward, tmp_path, images):
    settings = ("train", f"data.root={images}", "model=small_cnn", "finetune=probe_then_full")
    settings += ("data.batch_size=12", "trainer.max_epochs=2", "threads=1", "logger=csv")
    onward(*settings, "optimizer.lr=auto", "trainer.accumulate_grad_batches=auto", "run_dir=auto")
    rate = yaml.safe_load((tmp_path / "auto/config.yaml").read_text())["optimizer"]["lr"]
    onward(*settings, f"optimizer.lr={rate:.9f}", "run_dir=typed")
    assert_same_runs(tmp_path / "auto", tmp_path / "typed")
