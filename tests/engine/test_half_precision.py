"""Finite values whose sum or norm does not fit their own type, and steps too small for it."""

import math

import pytest
import torch
from lightning import LightningModule, Trainer
from torch import nn

from onward.engine.diagnose import step_checks
from onward.engine.diagnose.bench import Bench
from onward.engine.diagnose.guard import NonFiniteGuard
from onward.engine.hardware.precision import Scaling, precision_plugin
from onward.engine.hardware.world import World
from onward.engine.progress import Vitals
from onward.engine.recipe.ema import WeightEma

WIDTH, SLOPE = 10_000, 1000.0
NORM = SLOPE * math.sqrt(WIDTH)


class Steep(LightningModule):
    """The sum of its weights, that of its mask and its gradient's norm are beyond float16."""

    def __init__(self, rate=0.0, dtype=torch.float16):
        super().__init__()
        self.rate, self.weight = rate, nn.Parameter(torch.full([WIDTH], 8.0, dtype=dtype))
        self.register_buffer("mask", torch.full([4], torch.finfo(dtype).min, dtype=dtype))

    def training_step(self, batch):
        return ((self.weight - self.weight.detach()) * SLOPE).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class Alarm:
    def stop(self, trainer, incident):
        raise FloatingPointError(incident.fault)


def fit(module, *callbacks, steps=2, **options):
    names = {torch.float16: "16-true", torch.bfloat16: "bf16-true", torch.float32: "32-true"}
    trainer = Trainer(
        accelerator="cpu",
        plugins=precision_plugin(names[module.weight.dtype], "cpu", Scaling()),
        callbacks=list(callbacks),
        max_epochs=1,
        log_every_n_steps=1,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(steps)))
    return trainer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("every", [1, 50])
def test_the_guard_stops_only_at_a_value_that_is_not_finite(dtype, every):
    assert fit(Steep(0, dtype), NonFiniteGuard(every, World(), Alarm())).global_step == 2
    too_quick = Steep(torch.finfo(dtype).max / 10, dtype)
    with pytest.raises(FloatingPointError, match="'weight', 'weight'"):
        fit(too_quick, NonFiniteGuard(every, World(), Alarm()))


def test_the_logged_norm_and_the_doctors_are_the_true_one():
    trainer = fit(module := Steep(), Vitals())
    assert trainer.callback_metrics["grad_norm"].item() == pytest.approx(NORM, rel=1e-3)
    *_, finding = step_checks.gradients(Bench(trainer, module, None))
    assert f"its norm is {NORM:.3g}" in finding.cause


def test_clipping_scales_the_gradients_to_the_norm():
    fit(module := Steep(), gradient_clip_val=100)
    assert module.weight.grad.float().norm().item() == pytest.approx(100, rel=1e-2)


def test_the_average_follows_half_precision_weights():
    """They fall by 2 at step 100, and then stay. In bfloat16 it would stall on the way."""

    class Settling(Steep):
        def training_step(self, batch):
            return super().training_step(batch) * (self.global_step in (100, 101))

    ema = WeightEma(decay=0.99)
    fit(Settling(1 / SLOPE, torch.bfloat16), ema, steps=300)
    assert ema.average["weight"][0].item() == pytest.approx(6, abs=0.01)
