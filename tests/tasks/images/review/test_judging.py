"""Suspects and outliers, on features whose truth is known."""

from functools import partial

import pytest
import torch

from onward.engine.errors import UserError
from onward.tasks.images.model.ridge import Ridge, as_values
from onward.tasks.images.review.features import Features
from onward.tasks.images.review.suspects import outliers, require_judgeable, suspects

COUNT = 1200  # more than a batch


@pytest.fixture
def noise():
    return partial(torch.randn, generator=torch.Generator().manual_seed(0))


def found(rows, labels, problem, originals=range(COUNT)):
    return {
        s.place: s.suggested
        for s in suspects(Features(rows, [rows.shape[1]]), labels, originals, problem)
    }


def test_a_left_out_prediction_is_that_of_a_fit_without_the_image(noise):
    rows, targets = noise(30, 8), noise(30, 1)
    ridge = Ridge([rows], targets, 1, 8)
    fit = ridge.best([0.5], [8], as_values)
    left_out = torch.cat([*ridge.out_of_sample(fit, rows.split(7))]) + targets.mean()
    design = torch.cat([(rows / ridge.scale).float(), torch.ones(30, 1)], dim=1)
    penalty = torch.cat([fit.penalties, torch.zeros(1)]).diag()
    for place in (0, 13, 29):
        others = design[rest := torch.arange(30) != place]
        weight = torch.linalg.solve(others.T @ others + penalty, others.T @ targets[rest])
        assert left_out[place].item() == pytest.approx((design[place] @ weight).item(), abs=1e-4)


def test_flipped_classes_are_found_and_a_rare_class_is_left_alone(noise):
    truth = torch.arange(COUNT) % 4
    rows, labels = noise(4, 32)[truth] + 0.7 * noise(COUNT, 32), list(map(str, truth.tolist()))
    assert found(rows, labels, "multiclass") == {}
    flipped = {place: labels[place] for place in range(1, COUNT, 11)}
    for place, label in flipped.items():
        labels[place] = str((int(label) + 1) % 4)
    labels[0] = "rare"
    assert found(rows, labels, "multiclass") == flipped


def test_a_copy_does_not_vouch_for_a_wrong_label(noise):
    truth = torch.arange(60) % 3
    rows, labels = noise(3, 400)[truth] + noise(60, 400), list(map(str, truth.tolist()))
    rows[:4], labels[:4] = rows[0].clone(), ["1"] * 4
    originals = [0] * 4 + list(range(4, 60))
    assert found(rows, labels, "multiclass", originals) == dict.fromkeys(range(4), "0")
    assert found(rows[4:8], labels[4:8], "multiclass", range(4)) == {}


def test_a_missing_and_an_extra_label_are_found(noise):
    has = noise(COUNT, 3) > 0
    has[5], has[1100] = torch.tensor([True, True, False]), torch.tensor([False, False, True])
    rows = has.float() @ noise(3, 32) + 0.3 * noise(COUNT, 32)
    labels = [";".join(n for n, yes in zip("abc", row, strict=True) if yes) for row in has]
    labels[5], labels[1100] = "a", "b;c"
    assert found(rows, labels, "multilabel") == {5: "a;b", 1100: "c"}


def test_a_value_in_the_wrong_unit_is_found(noise):
    rows = noise(COUNT, 8)
    values = (50 + 5 * rows[:, 0] + 0.3 * noise(COUNT).clamp(-3, 3)).tolist()
    labels = [repr(value / (2.54 if place == 7 else 1)) for place, value in enumerate(values)]
    listed = suspects(Features(rows, [8]), labels, range(COUNT), "regression")
    [(place, suggested, _)] = (s for s in listed if s.verdict("regression") == "likely")
    assert (place, float(suggested)) == (7, pytest.approx(values[7], abs=1))


def test_copies_of_an_outlier_do_not_vouch_for_each_other(noise):
    rows, originals = noise(32) + 0.3 * noise(COUNT, 32), list(range(COUNT))
    rows[1100:1110], originals[1100:1110] = noise(32), [1100] * 10
    places = [place for place, _ in outliers(Features(rows, [32]), originals)]
    assert sorted(places[:10]) == list(range(1100, 1110))
    assert len(places) < 0.04 * COUNT


@pytest.mark.parametrize("problem", ["multiclass", "multilabel", "regression"])
def test_doubtful_labels_follow_the_likely_ones_with_a_suggestion_too(noise, problem):
    truth = torch.arange(COUNT) % 2
    rows, labels = 2 * truth[:, None] + noise(COUNT, 4), list(map(str, truth.tolist()))
    listed = suspects(Features(rows, [4]), labels, range(COUNT), problem)
    verdicts = [suspect.verdict(problem) for suspect in listed]
    assert "doubtful" in verdicts and verdicts == sorted(verdicts, reverse=True)
    assert all(suspect.suggested != labels[suspect.place] for suspect in listed)
    assert len(listed) < 0.05 * COUNT


@pytest.mark.parametrize(
    ("labels", "problem", "cause"),
    [
        (["all"] * 9, "multiclass", "the same one, 'all'"),
        (["a"] * 9 + ["b"] * 2, "multiclass", "too few classes"),
        (list("abcdefgh"), "multiclass", "too few classes"),
        ([""] * 9, "multilabel", "there are none"),
        (["a", "b", "a;b", "", "", ""], "multilabel", "too few classes"),
        (["1.0", "2.0", "3.0"], "regression", "only 3 distinct images"),
    ],
)
def test_labels_that_cannot_be_judged_are_refused(labels, problem, cause):
    with pytest.raises(UserError, match=cause):
        require_judgeable(labels, problem)
