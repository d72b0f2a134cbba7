import json
import math

import pytest

from onward.config.request import Request
from onward.engine.errors import UserError
from onward.sweep.space import Grid, OptunaSearch, split_axes
from tests.runs import TABULAR, assert_same_runs

RATE = "optimizer.lr=tag(log,interval(1e-6,1))"


def axes(*words):
    return split_axes(Request("train", words))[0]


def search(*words, seed=0):
    sampler = {"_target_": "optuna.samplers.TPESampler", "n_startup_trials": 5}
    return OptunaSearch(axes(*words), 30, seed, sampler)


def trials(search, loss=lambda point: 0.0):
    earlier = []
    while len(earlier) < search.size:
        point = search.point(earlier)
        earlier.append((point, loss(point)))
    return [point for point, _ in earlier]


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("a=choice(x,'y,z')", ["x", r"y\,z"]),
        ("a=null,1", ["null", "1"]),
        ("+a=[1,2],[3]", ["[1,2]", "[3]"]),
        ("a=range(0.1,0.35,0.1)", ["0.1", "0.2", "0.3"]),
        ("optimizer=glob(*,exclude=adam*)", ["sgd"]),
    ],
)
def test_the_grid_reads_hydras_grammar(word, values):
    assert trials(Grid(axes(word))) == [{word.partition("=")[0]: value} for value in values]


def test_the_search_closes_in_on_the_lowest_loss():
    def distance(point):
        return abs(math.log10(float(point["optimizer.lr"])) + 5)

    late = sorted(map(distance, trials(search(RATE), distance)[15:]))
    assert late[7] < 1  # the median of random draws is 2


def test_the_seed_decides_the_trials():
    assert search(RATE).point([]) == search(RATE).point([]) != search(RATE, seed=1).point([])


def test_choices_ranges_and_whole_intervals_keep_their_values():
    words = ("optimizer=adam,sgd", "a=range(2,8,2)", "b=int(interval(1,2))")
    points = trials(search(*words), lambda point: None if point["a"] == "4" else 1.0)
    drawn = {key: {point[key] for point in points} for key in points[0]}
    assert drawn == {"optimizer": {"adam", "sgd"}, "a": {"2", "4", "6"}, "b": {"1", "2"}}


@pytest.mark.parametrize("words", [(), ("a=tag(log,interval(0,1))",), ("a=tag(lg,interval(1,2))",)])
def test_what_cannot_be_searched_is_refused(words):
    with pytest.raises(UserError):
        search(*words)


@pytest.mark.slow
def test_a_continued_search_equals_an_unbroken_one(onward, tmp_path):
    words = (*TABULAR, "-m", "trainer.max_epochs=1", "search=optuna", RATE)
    words += ("search.sampler.n_startup_trials=2",)
    onward(*words, "search.trials=3", "run_dir=whole")
    onward(*words, "search.trials=2", "run_dir=broken")
    output = onward("train", "-m", "run_dir=broken", "ckpt_path=last", "search.trials=3").output
    assert output.count("is finished already") == 2
    assert_same_runs(tmp_path / "whole" / "2", tmp_path / "broken" / "2")
    points = json.loads((tmp_path / "whole" / "sweep.json").read_text())["points"]
    assert len({point["optimizer.lr"] for point in points}) == 3
