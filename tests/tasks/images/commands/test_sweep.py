import pytest

from tests.runs import summary


def test_impossible_folds_are_refused_before_any_job(onward, tmp_path):
    output = onward("train", "-m", "data.folds=3,1", status=2).output
    assert "data.folds=1 is not possible" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_folds_end_with_their_mean_and_spread(onward, tmp_path, images):
    words = ("model=small_cnn", "threads=1", "logger=csv", "trainer.max_epochs=1", "run_dir=folds")
    folds = ("data.folds=2", "data.fold=range(2)")
    output = onward("train", "-m", f"data.root={images}", *words, *folds).output
    a, b = (summary(tmp_path / "folds" / name)["metrics"]["val/loss"] for name in "01")
    assert f"{(a + b) / 2:.4f} ± {abs(a - b) / 2**0.5:.4f}" in output
