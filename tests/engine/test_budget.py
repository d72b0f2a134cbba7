import random
import time

import pytest
import yaml

from onward.config.compose import compose
from onward.config.request import Request
from onward.config.settings import Settings
from onward.engine.budget import Budget, OutOfTime, Trial, as_span
from onward.engine.errors import UserError
from onward.engine.run import Run
from tests.runs import NOISY, RESUME, assert_same_runs, load, metric_rows, sabotage, summary


def settings(*words):
    return Settings.parse(compose(Request.parse([*NOISY, *words])))


@pytest.mark.parametrize(
    ("span", "seconds"), [("90s", 90), ("10m", 600), ("2h", 7200), ("1.5h", 5400), ("1h30m", 5400)]
)
def test_both_time_limits_take_a_span(span, seconds):
    config = settings(f"budget={span}", f"trainer.max_time={span}")
    assert config.budget_seconds == config.trainer.max_seconds == seconds


@pytest.mark.parametrize("span", ["10", "m", "10min", "-5m", "1e3s", "00:00:10:00", "true"])
def test_a_budget_in_another_form_is_refused_with_the_forms(span):
    with pytest.raises(UserError, match=r"(?s)budget=.*90s, 10m or 2h"):
        settings(f"budget={span}")


def test_a_suggested_budget_can_be_typed_and_is_enough():
    draws, config = random.Random(0), settings()
    for seconds in (10 ** draws.uniform(-1, 6) for _ in range(100)):
        typed = config.updated({"budget": as_span(seconds)}).budget_seconds
        assert seconds <= typed <= 1.5 * seconds + 5


def attempt(budget, size, carry_out):
    return budget.attempt(Trial(settings={"size": size}, train=4, val=2, metric="m"), carry_out)


def scoring(score):
    return lambda trial: setattr(trial, "score", score)


def test_a_later_launch_has_the_trials_and_only_the_time_that_was_left(tmp_path):
    def late(trial):
        raise OutOfTime

    first = Budget(Run(tmp_path), 100, started=time.time() - 60)
    first.base_on("data")
    attempt(first, 1, scoring(0.5))
    attempt(first, 2, late)
    second = Budget(Run(tmp_path), 100, started=time.time())
    second.base_on("data")
    assert [attempt(second, size, scoring(0.9)).score for size in (1, 2, 3)] == [0.5, None, 0.9]
    assert second.left <= 40.1
    second.require(1000, "anything")  # a run that has begun is not refused
    second.base_on("other data")
    assert attempt(second, 1, scoring(0.7)).score == 0.7


def test_a_budget_that_starting_uses_up_is_refused_and_leaves_no_run(onward):
    output = onward(*NOISY, "run_dir=run", "budget=0.001s", status=2).output
    assert "too short" in output and "Give budget=" in output
    assert not (onward.cwd / "run").exists()


@pytest.mark.slow
def test_end_step_keeps_the_schedule_and_the_run_can_go_on_to_its_own_end(onward):
    onward(*NOISY, "run_dir=whole")
    onward(*NOISY, "run_dir=run", "end_step=6", "trainer.min_epochs=3")
    run, whole = onward.cwd / "run", onward.cwd / "whole"
    assert (summary(run)["status"], summary(run)["global_step"]) == ("finished", 6)
    assert 6 in load(run)["onward"]["validations"]
    rates = [[row["lr"] for row in metric_rows(r) if row["lr"]] for r in (run, whole)]
    assert rates[0] and rates[0] == rates[1][: len(rates[0])]
    assert "end_step=null" in onward(*RESUME, "run_dir=run").output
    onward(*RESUME, "run_dir=run", "end_step=null")
    assert summary(run)["global_step"] == 12


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_that_falls_behind_is_finished_early_at_a_step_that_can_be_typed(onward, devices):
    words = *NOISY, f"trainer.devices={devices}"
    pause = sabotage("on_train_batch_start 5 pause")
    command = onward.start(*words, "run_dir=run", "budget=15s", env=pause)
    command.wait_until(lambda: "paused" in command.output)
    time.sleep(13)
    (onward.cwd / "go").touch()
    assert "in place of budget=: end_step=6" in command.finish().output
    run = onward.cwd / "run"
    assert yaml.safe_load((run / "config.yaml").read_text())["end_step"] == 6
    assert "test/loss" in summary(run)["metrics"]
    onward(*words, "run_dir=typed", "end_step=6")
    assert_same_runs(run, onward.cwd / "typed")
