"""Precisions and strategies, as people type them for a stock Trainer."""

import json

import pytest
import torch

from onward.engine.errors import UserError
from tests.config.test_unread import check
from tests.config.typed import KILLED, composed, own
from tests.runs import assert_same_runs, load, summary

DDP = "trainer.strategy._target_=lightning.pytorch.strategies.DDPStrategy"
VIEW = "+trainer.strategy.gradient_as_bucket_view=true"
slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "dtype", "more"),
    [
        ("64", torch.float64, ["callbacks=ema"]),
        ("bf16-true", torch.bfloat16, ["callbacks=ema"]),
        ("16-true", torch.float16, ["+model._target_=own.OwnOptimizer"]),
        ("64-true", torch.float64, ["trainer.devices=2", "+data.batch_size=4"]),
    ],
)
def test_a_true_precision_resumes_exactly_and_is_scored(onward, project, precision, dtype, more):
    command = (*own(), f"trainer.precision={precision}", *more)
    onward(*command, "run_dir=whole")
    onward(*command, "run_dir=cut", **KILLED)
    assert "Changed" not in onward(*command, "run_dir=cut", "ckpt_path=last").output
    assert_same_runs(project / "whole", project / "cut")
    saved = load(project / "cut")
    assert saved.get("current_model_state", saved["state_dict"])["net.0.weight"].dtype == dtype
    if "callbacks=ema" in more:  # an average in half precision would stall
        assert saved["state_dict"]["net.0.weight"].dtype == torch.promote_types(dtype, torch.float)
    onward(
        "eval",
        *(word for word in command if "_target_" in word),
        "run_dir=cut",
        "output=scores.json",
    )
    scores = json.loads((project / "scores.json").read_text())["metrics"]
    assert scores == pytest.approx(summary(project / "cut")["metrics"], rel=1e-6)


@pytest.mark.parametrize(
    "word",
    [
        DDP,
        *(f"trainer.strategy=ddp_{name}" for name in ("spawn", "find_unused_parameters_true")),
        "trainer.strategy={find_unused_parameters:false,static_graph:true}",
    ],
)
def test_each_way_to_ask_for_ddp(word):
    trainer = composed(word, VIEW)["trainer"]
    assert trainer["strategy"] == "ddp"
    assert trainer["strategy_options"] == {"gradient_as_bucket_view": True}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["+trainer.strategy.bucket_cap=1"], "Did you mean bucket_cap_mb"),
        (["trainer.strategy=fsdp", VIEW], "FSDP takes no options"),
        ([DDP.replace("DDP", "DeepSpeed")], "trainer.strategy=ddp or fsdp"),
    ],
)
def test_another_strategy_or_option_is_refused(project, words, said):
    with pytest.raises(UserError, match=said):
        check(*own(), *words)


@slow
def test_ddp_gets_its_options_and_resumes_exactly(onward, project):
    command = (*own("SeesDDP"), "trainer.devices=2", "trainer.strategy=ddp_spawn", VIEW)
    command += ("+data.batch_size=4",)
    assert "Not used: the strategy's start_method" in onward(*command, "run_dir=whole").output
    assert (project / "ddp.txt").read_text() == "True"
    onward(*command, "run_dir=cut", **KILLED)
    assert "Changed" not in onward(*command, "run_dir=cut", "ckpt_path=last").output
    assert_same_runs(project / "whole", project / "cut")


def test_no_test_batches_skips_the_test_split(onward, project):
    onward(*own(), "trainer.limit_test_batches=0", "run_dir=run")
    assert summary(project / "run")["metrics"].keys() == {"val/loss"}
