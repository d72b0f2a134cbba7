from types import SimpleNamespace

import pytest
import torch

from onward.engine.errors import UserError
from onward.engine.recipe.schedule import Cosine, OneCycle, Plateau, Schedule, Step


def make(kind, steps=8, **options):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in (1.0, 0.1)]
    trainer = SimpleNamespace(
        estimated_stepping_batches=steps,
        num_training_batches=4,
        accumulate_grad_batches=2,
        max_steps=-1,
        fit_loop=SimpleNamespace(setup_data=lambda: None),
    )
    return kind(torch.optim.SGD(groups), trainer, **options)


def rates(schedule, steps=8):
    seen = []
    for _ in range(steps):
        head, backbone = schedule.get_last_lr()
        assert backbone == pytest.approx(head / 10)
        seen.append(head)
        schedule.optimizer.step()
        schedule.step()
    return seen


def test_warm_up_rises_to_a_constant_rate():
    assert rates(make(Schedule, warmup=0.375)) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


def test_cosine_passes_through_the_middle_of_rate_and_floor():
    assert rates(make(Cosine, floor=0.2), 9)[::4] == pytest.approx([1, 0.6, 0.2])


def test_one_cycle_peaks_where_the_warm_up_ends():
    seen = rates(make(OneCycle, warmup=0.25))
    assert seen[0] < seen[1] < seen[2] == 1 and seen[2:] == sorted(seen[2:], reverse=True)


def test_step_counts_epochs_in_optimizer_steps():
    assert rates(make(Step, every_n_epochs=2, gamma=0.5)) == [1] * 4 + [0.5] * 4


def test_plateau_drops_after_its_patience_and_remembers_it():
    options = {"monitor": "val/acc", "mode": "max", "patience": 1, "gamma": 0.5}
    plateau, seen = make(Plateau, **options), []
    for score in (0.5, 0.6, 0.6, 0.4, 0.7):
        plateau.observe(score)
        seen.append(plateau.get_last_lr()[0])
    assert seen == [1, 1, 1, 0.5, 0.5]
    resumed = make(Plateau, **options)
    resumed.load_state_dict(plateau.state_dict())
    assert resumed.optimizer.param_groups[0]["lr"] == 0.5


def test_a_run_without_an_end_needs_a_schedule_without_one():
    assert rates(make(Schedule, steps=float("inf")), 2) == [1, 1]
    with pytest.raises(UserError, match="max_steps"):
        make(Cosine, steps=-1)
