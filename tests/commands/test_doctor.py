import pytest

from tests.engine.diagnose import own_modules
from tests.engine.diagnose.faulty import ODD, task
from tests.engine.diagnose.verdicts import doctor

CHECKS = [
    *("environment", "disk space", "data set", "transform", "collate", "shapes", "value ranges"),
    *("target range", "loss", "gradients", "parameters", "eval mode", "overfit", "checkpoint"),
]


def test_a_sound_task_climbs_every_rung_and_leaves_no_run(onward):
    found, faults = doctor(onward, *task())
    assert (found["status"], faults) == ("ok", [])
    assert list(dict.fromkeys(finding["check"] for finding in found["findings"])) == CHECKS
    assert [path.name for path in onward.cwd.iterdir()] == ["found.json"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "candidate", "told"),
    [
        (task(data="empty"), "data set", "empty"),
        (task(data="missing"), "data set", f"square-{ODD}.png"),
        (task(data="bad_value"), "data set", f"square-{ODD}.png"),
        (task(data="to_tensor"), "transform", "ToTensor"),
        (task(data="blank"), "transform", "the same"),
        (task(data="size"), "collate", f"See square-{ODD}.png."),
        (task(data="grey"), "shapes", "3 channel(s) and was given 1"),
        (task(data="double"), "shapes", "dtypes"),
        (task(model="device"), "shapes", "devices"),
        (task(model="broadcast"), "shapes", "[8, 1]"),
        (task(data="target"), "target range", f"3 (square-{ODD}.png)"),
        (task(model="log"), "loss", "middle (Middle)"),
        (task(model="root"), "gradients", "SqrtBackward0, in middle"),
        (task(model="detach"), "gradients", "conv.weight"),
        (task(model="round"), "gradients", "zero"),
        (task(model="frozen"), "gradients", "no trainable parameter"),
        (task(model="left_out"), "parameters", "conv.weight"),
        (task(model="thawed"), "parameters", "norm.weight"),
        ([*task(), "optimizer.lr=1e-15"], "parameters", "unchanged"),
        (task(model="dropout"), "eval mode", "middle (Middle)"),
        (task(model="trains_in_eval"), "eval mode", "norm.running_mean"),
        (task(model="eval_grad"), "eval mode", "gradients"),
        (task(model="deaf"), "overfit", "not fitted"),
        ([*task(), "optimizer.lr=1e4"], "overfit", "not fitted"),
        (task(model="bad_load"), "checkpoint", "head.bias"),
        (task(model="pickles"), "checkpoint", "Linear"),
        (["experiment=tabular", "+model.hiden=8"], "data and model", "hiden"),
        ([*task(), "doctor.step=3"], "settings", "doctor.step"),
        (["replay=found.json"], "settings", "found.json"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_the_first_failed_check_is_named(onward, words, candidate, told):
    found, faults = doctor(onward, *words, status=2)
    assert found["first_broken"] == candidate
    assert faults[-1] == found["findings"][-1]
    assert told in faults[-1]["cause"]
    assert faults[-1]["fix"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "candidate", "told"),
    [
        (task(data="unscaled"), "value ranges", "too large"),
        (task(model="sure"), "loss", "ln(3) = 1.1"),
        (task(model="softmax"), "loss", "twice"),
        (task(model="steep"), "gradients", "norm"),
        (task(model="frozen_norm"), "parameters", "running statistics"),
        (task(model="unsaved"), "checkpoint", "middle.mean"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_warning_exits_with_zero(onward, words, candidate, told):
    found, faults = doctor(onward, *words)
    assert found["status"] == "warning"
    assert faults[0]["check"] == candidate
    assert told in faults[0]["cause"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "warned"),
    [("freezes=true", []), ("freezes=false", []), ("has_queue=false", ["overfit"])],
)
def test_a_contrastive_loss_with_a_momentum_encoder_is_no_error(onward, word, warned):
    found, faults = doctor(onward, *own_modules.words("MomentumContrast"), f"+model.{word}")
    assert [fault["check"] for fault in faults] == warned
    assert found["findings"][-1]["check"] == "checkpoint"


def test_a_run_is_examined_with_its_own_settings_and_weights(onward):
    onward("train", *task(), "run_dir=run")
    targets = [word for word in task() if "_target_" in word]
    found, faults = doctor(onward, "ckpt_path=run", *targets)
    assert faults == []
    assert any("starts out trained" in finding["cause"] for finding in found["findings"])
