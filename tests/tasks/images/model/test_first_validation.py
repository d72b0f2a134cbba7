"""The fitted head is a candidate for the best checkpoint."""

import pytest

from tests.runs import assert_same_runs, load, saved_steps, summary
from tests.tasks.images.model.hugging_face import save_model


@pytest.fixture(scope="module")
def ruinous(tmp_path_factory, images):
    save_model(folder := tmp_path_factory.mktemp("model"))
    usual = "threads=1", "logger=csv", "data.num_workers=0", "data.batch_size=16"
    recipe = "finetune=full", "optimizer.lr=3", "trainer.max_epochs=2"
    return "train", f"data.root={images}", f"model.name={folder}", *usual, *recipe


@pytest.mark.slow
@pytest.mark.parametrize("more", ["callbacks=none", "callbacks=ema"])
def test_a_fine_tune_that_does_harm_ends_with_its_fitted_head(onward, ruinous, more):
    onward(*ruinous, more, "run_dir=run")
    run = onward.cwd / "run"
    scores = load(run)["onward"]["validations"]
    assert summary(run)["best_step"] == 0
    assert summary(run)["metrics"]["val/acc"] == scores[0]["val/acc"] > scores[6]["val/acc"]
    assert f"{scores[0]['val/loss']:.4f}" in onward("eval", "ckpt_path=run").output
    assert "references" in load(run, "best")["onward"]["learnt"]


@pytest.mark.slow
@pytest.mark.parametrize("more", ["callbacks=ema", "trainer.devices=2"])
def test_a_resume_from_step_0_reaches_the_same_bits(onward, ruinous, more):
    words = *ruinous, "optimizer.lr=1e-3", more
    onward(*words, "run_dir=whole")
    onward(*words, "run_dir=run", "trainer.max_time=0.001s")
    assert saved_steps(onward.cwd / "run") == [0]
    onward("train", "run_dir=run", "ckpt_path=last", "trainer.max_time=null")
    assert_same_runs(onward.cwd / "whole", onward.cwd / "run")


def test_a_run_that_watches_a_training_metric_is_not_scored_before_it_has_one(onward, ruinous):
    onward(*ruinous, "checkpoint.monitor=train/loss", "trainer.max_epochs=1", "run_dir=run")
    assert list(load(onward.cwd / "run")["onward"]["validations"]) == [3]
