"""A typed setting that nothing reads is an error."""

from dataclasses import replace

import pytest

from onward.config.checking import checked
from onward.config.compose import compose, overlay
from onward.config.request import Request
from onward.engine.errors import UserError
from tests.config.typed import own

pytestmark = pytest.mark.usefixtures("project")
PARTIAL = "+model.optimizer={_target_:torch.optim.SGD,_partial_:true,lr:0.1}"
OWN = (*own("OwnOptimizer"), PARTIAL)


def check(*words):
    request = Request.parse(words)
    return checked(compose(request), request)


@pytest.mark.parametrize(
    ("command", "word", "said"),
    [
        (OWN, "optimizer.lr=0.5", "Use model.optimizer.lr."),
        (OWN, "optimizer.lr=auto", "Use model.optimizer.lr."),
        (OWN, "optimizer=sgd", "Use model.optimizer._target_."),
        (OWN, "optimizer.weight_decay=0", "Use +model.optimizer.weight_decay."),
        (own(), "optimizer.lr=0.5", "Use +model.lr."),
        (own("OwnOptimizer"), "scheduler=step", "no `scheduler` argument"),
        (own(), "amp.init_scale=8", "trainer.precision=16-mixed"),
        (own(), "trainer.gradient_clip_algorithm=value", "trainer.gradient_clip_val"),
    ],
)
def test_it_is_refused_with_what_is_read(command, word, said):
    with pytest.raises(UserError, match=f"Nothing reads {word.partition('=')[0]}:") as refusal:
        check(*command, "trainer.accelerator=cpu", word)
    assert said in str(refusal.value)


def test_what_the_model_takes_or_an_interpolation_reads_is_accepted():
    assert check(*own("OwnOptimizer"), "optimizer.lr=0.5").optimizer.lr == 0.5
    assert check(*own(), "optimizer.lr=0.5", "+model.lr=${optimizer.lr}").model.lr == 0.5


def test_a_resume_may_repeat_a_stored_value_and_not_change_it():
    stored = check(*OWN).updated({"optimizer.lr": 0.5}).to_tree()  # as a stored run may have
    same, other = (Request("train", (f"optimizer.lr={rate}",)) for rate in (0.5, 0.1))
    checked(overlay(stored, same), same, stored)
    with pytest.raises(UserError, match=r"Nothing reads optimizer\.lr"):
        checked(overlay(stored, other), other, stored)


def test_a_job_may_ignore_what_another_job_of_its_sweep_reads(caplog):
    sweep = Request.parse([*own(), "amp.init_scale=8", "trainer.precision=16-mixed,32-true"])
    job = replace(sweep, overrides=sweep.overrides[:-1]).plus("trainer.precision=32-true")
    check(*job.words())
    assert "nothing reads amp.init_scale" in caplog.text


def test_a_sweep_fails_before_its_first_job(onward, project):
    output = onward(*OWN, "-m", "optimizer.lr=0.5,0.0001", status=2).output
    assert "Use model.optimizer.lr" in output and not (project / "runs").exists()
