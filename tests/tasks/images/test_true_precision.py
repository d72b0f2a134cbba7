import csv
import json

import pytest
import torch

from onward.tasks.images.model.layers import DOWN, UP, merge_adapters
from onward.tasks.images.model.metrics import MeanLoss, Scores
from tests.engine.hardware.tasks import NOISY, assert_resumes_exactly
from tests.runs import load, summary
from tests.tasks.images.model.hugging_face import save_model


@pytest.mark.slow
def test_images_train_in_bfloat16_resume_and_are_scored(onward, tmp_path, images):
    settings = ("train", f"data.root={images}", "model=small_cnn", "data.batch_size=12", NOISY[5])
    settings += ("trainer.max_epochs=3", "trainer.precision=bf16-true", "threads=1", "logger=csv")
    assert_resumes_exactly(onward, tmp_path, settings)
    assert load(tmp_path / "cut")["state_dict"]["network.head.weight"].dtype == torch.bfloat16
    onward("eval", "run_dir=cut", "output=scores.json", NOISY[5])
    loss = json.loads((tmp_path / "scores.json").read_text())["val/loss"]
    assert loss == summary(tmp_path / "cut")["metrics"]["val/loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "strategy"),
    [
        ("16-true", "probe"),
        ("16-true", "full"),
        ("bf16-true", "lora"),
    ],
)
def test_a_pretrained_backbone_goes_from_training_to_an_export(
    onward, tmp_path, images, precision, strategy
):
    save_model(tmp_path / "vit")
    words = (f"data.root={images}", "model.name=vit", "data.batch_size=12", "threads=1")
    words += (f"trainer.precision={precision}", f"finetune={strategy}", "optimizer.lr=0.02")
    onward("train", *words, "trainer.max_epochs=4", "logger=csv", "callbacks=ema", "run_dir=run")
    state, metrics = load(tmp_path / "run", "best"), summary(tmp_path / "run")["metrics"]
    assert state["current_model_state"]["network.head.weight"].itemsize == 2
    assert state["onward"]["task"]["architecture"]["taps"] and metrics["val/acc"] > 0.9
    assert "Confusion" in (tmp_path / "run/report.html").read_text()

    onward("eval", "run_dir=run", "output=scores.json", "predictions=scored.csv", "report=r.html")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["val/acc"] == metrics["val/acc"]
    onward("export", "run_dir=run", "format=safetensors", "output=export")
    rows = onward("predict", "ckpt_path=export", f"input={images / 'val'}").rows
    with (tmp_path / "scored.csv").open() as file:
        for row, scored in zip(rows, csv.DictReader(file), strict=True):
            assert float(row["confidence"]) == pytest.approx(float(scored["confidence"]), abs=0.03)


@pytest.mark.parametrize("metric", [Scores(["a", "b"]), MeanLoss()])
def test_a_batch_of_losses_is_summed_in_32_bits(metric):
    losses = torch.full([1024], 100.0, dtype=torch.float16)
    metric.update(torch.zeros(1024, 2), torch.zeros(1024, dtype=torch.long), losses)
    assert metric.compute()["loss"] == 100


def test_a_small_adapter_survives_merging():
    state = {"a.base_layer.weight": torch.ones(1, 1), f"a{DOWN}": torch.ones(1, 1)}
    state[f"a{UP}"] = torch.full([1, 1], 2**-10)
    merged = merge_adapters({name: t.bfloat16() for name, t in state.items()}, rank=1, alpha=1)
    assert merged["a.weight"].item() == 1 + 2**-10
