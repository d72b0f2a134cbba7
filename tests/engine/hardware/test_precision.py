import math

import pytest
import torch
from lightning.pytorch import plugins

from onward.engine.hardware.precision import MixedPrecision, Scaling
from tests.engine.hardware.tasks import NOISY, model, resume, strike
from tests.runs import assert_same_runs, load, metric_rows, summary

FP16 = ("trainer.precision=16-mixed", "amp.force=true", "amp.init_scale=64")


def column(run, name):
    return [float(row[name]) for row in metric_rows(run) if row.get(name)]


def test_emulated_precision_falls_back_with_one_line(onward, tmp_path):
    result = onward(*NOISY, "run_dir=run", "trainer.precision=16-mixed", "trainer.max_steps=1")
    assert result.output.count("would only emulate 16-mixed") == 1
    assert summary(tmp_path / "run")["environment"]["precision"] == "32-true"
    assert "MixedPrecision" not in load(tmp_path / "run")
    assert "Rank 0 on " in (tmp_path / "run" / "run.log").read_text()


@pytest.mark.slow
def test_the_scale_grows_to_its_bound_and_resumes_exactly(onward, tmp_path):
    settings = (*NOISY, *FP16, "amp.growth_interval=3", "amp.growth_factor=3", "amp.max_scale=300")
    onward(*settings, "run_dir=whole")
    assert column(tmp_path / "whole", "loss_scale") == [64] * 3 + [192] * 3 + [300] * 6
    onward(*settings, "run_dir=cut", env=strike(0, 3, "SIGKILL"), status=-9)
    onward(*resume("cut"))
    assert_same_runs(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_overflow_is_skipped_and_leaves_batchnorm_alone(onward, tmp_path, accumulation):
    settings = (*NOISY, *FP16, model("Overflowing"), "amp.min_scale=48", "checkpoint.keep_last=-1")
    onward(*settings, "run_dir=run", f"trainer.accumulate_grad_batches={accumulation}")
    run = tmp_path / "run"
    before, after = (load(run, f"step-{step:08}")["state_dict"] for step in (4, 5))
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert column(run, "skipped_steps") == [0] * 5 + [1] * 7
    assert column(run, "loss_scale") == [64] * 5 + [48] * 7
    assert math.isfinite(summary(run)["metrics"]["val/loss"])


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_and_the_logged_norm_come_after_unscaling(onward, tmp_path, algorithm):
    clipped = ("trainer.gradient_clip_val=0.01", f"trainer.gradient_clip_algorithm={algorithm}")
    settings = (*NOISY, "optimizer=sgd", "optimizer.weight_decay=0", "trainer.max_steps=1")
    onward(*settings, *clipped, *FP16, "run_dir=run")
    states = load(tmp_path / "run")["optimizer_states"][0]["state"].values()
    gradient = torch.cat([state["momentum_buffer"].flatten() for state in states])
    size = gradient.norm() if algorithm == "norm" else gradient.abs().max()
    assert size.item() == pytest.approx(0.01, rel=1e-3)
    onward(*settings, "run_dir=plain")
    norms = [column(tmp_path / run, "grad_norm")[0] for run in ("run", "plain")]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


@pytest.mark.slow
def test_a_checkpoint_moves_between_precisions_and_obeys_typed_scaler_settings(onward, tmp_path):
    onward(*NOISY, "run_dir=run", env=strike(0, 2, "SIGTERM"), status=143)
    onward(*resume("run", *FP16), env=strike(0, 4, "SIGTERM"), status=143)
    onward(*resume("run", "amp.growth_interval=1"), env=strike(0, 6, "SIGTERM"), status=143)
    onward(*resume("run", "amp.init_scale=8"), env=strike(0, 8, "SIGTERM"), status=143)
    onward(*resume("run", "trainer.precision=bf16-mixed"), env=strike(0, 10, "SIGTERM"), status=143)
    result = onward(*resume("run", "trainer.precision=32-true"))
    assert "trainer.precision: bf16-mixed -> 32-true" in result.output
    assert column(tmp_path / "run", "loss_scale") == [64, 64, 64, 128, 8, 16]
    assert load(tmp_path / "run")["optimizer_states"][0]["state"][0]["step"] == 12


def test_stock_lightning_and_onward_read_each_other_s_scaler():
    ours = MixedPrecision("cpu", Scaling(init_scale=512))
    stock = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    assert type(ours).__qualname__ == type(stock).__qualname__
    saved = ours.state_dict()
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(saved)
    assert (ours.scaler.get_scale(), stock.scaler.get_scale()) == (4, 512)


@pytest.mark.parametrize(
    "setting", ["amp.growth_factor=1", "amp.backoff_factor=1", "amp.max_scale=0.5"]
)
def test_impossible_scaler_settings_are_refused(onward, setting):
    assert f"{setting} is not possible" in onward(*NOISY, setting, status=2).output


def test_bfloat16_clips_for_a_fused_optimizer(onward, tmp_path):
    settings = ("trainer.precision=bf16-mixed", "amp.force=true", "trainer.gradient_clip_val=0.01")
    onward(*NOISY, *settings, "trainer.max_steps=1", "run_dir=run")
    optimizer = load(tmp_path / "run")["optimizer_states"][0]
    moments = torch.cat([state["exp_avg"].flatten() for state in optimizer["state"].values()])
    assert optimizer["param_groups"][0]["fused"]
    assert moments.norm().item() == pytest.approx((1 - 0.9) * 0.01, rel=1e-3)
