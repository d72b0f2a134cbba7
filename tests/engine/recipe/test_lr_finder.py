import math

import pytest
import yaml
from PIL import Image

from onward.engine.errors import UserError
from onward.engine.recipe.lr_finder import RATES, choose_rate, has_diverged
from tests.engine.hardware.tasks import NOISY, model, resume, strike
from tests.runs import TABULAR, assert_same_runs, summary


def rate_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"]


def test_the_rate_is_a_tenth_of_where_the_loss_turns():
    valley = [2 - math.exp(-(math.log10(rate / 0.01) ** 2)) for rate in RATES]
    assert choose_rate(valley) == 0.001


def test_a_loss_that_only_rises_turns_where_it_leaves_the_noise():
    losses = [1 + 0.05 * (-1) ** step + 50 * max(0, rate - 0.01) for step, rate in enumerate(RATES)]
    assert 0.0005 <= choose_rate(losses) <= 0.001
    assert not has_diverged(losses[:42]) and has_diverged(losses[:50])


def test_a_loss_that_is_never_finite_gives_no_rate():
    with pytest.raises(UserError, match="finite"):
        choose_rate([math.nan])


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_auto_is_stored_plotted_and_equal_to_typing_it(onward, tmp_path, devices):
    settings, run = (*NOISY, f"trainer.devices={devices}"), tmp_path / "auto"
    env = strike(0, 5, "SIGTERM")
    onward(*settings, "optimizer.lr=auto", "run_dir=auto", env=env, status=143)
    assert Image.open(run / "lr_range.png").format == "PNG"
    assert "range test" not in onward(*resume("auto", "optimizer.lr=auto")).output
    onward(*settings, f"optimizer.lr={rate_of(run):f}", "run_dir=typed")
    assert_same_runs(run, tmp_path / "typed")


@pytest.mark.slow
def test_the_chosen_rate_trains_well(onward, tmp_path):
    for run, rate in (("auto", "auto"), ("default", "0.001")):
        onward(*TABULAR, f"run_dir={run}", f"optimizer.lr={rate}")
    auto, default = (summary(tmp_path / run)["metrics"]["val/loss"] for run in ("auto", "default"))
    assert auto < default


def test_a_module_that_ignores_the_setting_is_refused(onward):
    result = onward(*NOISY, model("OwnOptimizer"), "optimizer.lr=auto", status=2)
    assert "makes its own optimizer" in result.output
