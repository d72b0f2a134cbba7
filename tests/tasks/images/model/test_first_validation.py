"""The fitted head is a candidate for the best checkpoint."""

import pytest

from tests.runs import assert_same_runs, load, saved_steps, summary
from tests.tasks.images.model.hugging_face import new_task, save_model


@pytest.fixture(scope="module")
def ruinous(tmp_path_factory, images):
    save_model(folder := tmp_path_factory.mktemp("model"))
    usual = "threads=1", "logger=csv", "data.num_workers=0", "data.batch_size=16"
    recipe = (
        "finetune=full",
        "optimizer.lr=3",
        "finetune.backbone_lr=0.2",
        "model.label_smoothing=0",
        "trainer.max_epochs=2",
    )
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


def test_the_backbones_rate_follows_the_size_of_its_weights(images, tmp_path):
    model = save_model(tmp_path / "small")
    save_model(tmp_path / "large")
    for parameter in model.parameters():
        parameter.data *= 10
    model.save_pretrained(tmp_path / "large")
    small, large = (
        new_task(images, f"model.name={tmp_path / name}", "finetune=full").config
        for name in ("small", "large")
    )
    assert large.finetune.backbone_lr == pytest.approx(10 * small.finetune.backbone_lr, rel=0.01)
    assert small.model.label_smoothing == 0.1


@pytest.mark.slow
def test_under_live_batchnorm_the_fitted_head_is_scored_and_then_reset(onward, images, tmp_path):
    save_model(
        tmp_path / "convnet", {"model_type": "resnet", "hidden_sizes": [8, 16], "depths": [1, 1]}
    )
    words = "train", f"data.root={images}", "model.name=convnet", "finetune=full", "threads=1"
    words += ("logger=csv", "optimizer.lr=1e-6", "trainer.max_epochs=1", "data.image_size=32")
    onward(*words, "run_dir=whole")
    best, last = (load(tmp_path / "whole", name)["state_dict"] for name in ("best", "last"))
    assert summary(tmp_path / "whole")["best_step"] == 0
    assert summary(tmp_path / "whole")["global_step"] == 2  # of 24 images each
    assert last["network.head.weight"].abs().max() < 1e-4 < best["network.head.weight"].abs().max()
    assert all(not last[key].equal(best[key]) for key in last if key.endswith("running_mean"))
    onward(*words, "run_dir=run", "trainer.max_time=0.001s")
    assert saved_steps(tmp_path / "run") == [0]
    onward("train", "run_dir=run", "ckpt_path=last", "trainer.max_time=null")
    assert_same_runs(tmp_path / "whole", tmp_path / "run")
