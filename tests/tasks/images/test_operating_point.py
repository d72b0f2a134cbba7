"""The statistics behind `recall=`, calibration and the ranking scores, on simulated outputs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binom, norm
from sklearn.metrics import average_precision_score, roc_auc_score

from onward import UserError
from onward.tasks.images import standalone
from onward.tasks.images.objectives import Multiclass, Multilabel
from onward.tasks.images.operating_point import (
    CONFIDENCE,
    Curve,
    misses_allowed,
    operating_points,
    positives_needed,
    wanted,
)

DRAWS = 1000
CLASSES = ["a", "b", "c"]


def true_recalls(recall, groups, size=1, counted=None):
    """From many validation sets, in which a positive scores N(2, 1) and a negative N(0, 1)."""
    random, recalls = np.random.default_rng(0), []
    for _ in range(DRAWS):
        positives = np.repeat(random.normal(2, 1, groups), size)
        scores = np.concatenate([positives, random.normal(0, 1, 2000)])
        curve = Curve.of(expit(scores), np.arange(len(scores)) < len(positives), counted)
        threshold = curve.thresholds[curve.corner(recall)]
        recalls.append(norm.sf(np.log(threshold / (1 - threshold)), 2))
    return np.array(recalls)


@pytest.mark.parametrize(("recall", "count"), [(0.95, 59), (0.95, 400), (0.8, 30), (0.99, 700)])
def test_the_recall_holds_as_often_as_claimed_and_little_more_often(recall, count):
    noise = 3 * (CONFIDENCE * (1 - CONFIDENCE) / DRAWS) ** 0.5
    assert CONFIDENCE - noise <= (true_recalls(recall, count) >= recall).mean() <= 0.99


@pytest.mark.parametrize("count", [299, 1000, 100_000])
def test_the_margin_is_scipys(count):
    for recall in (0.1, 0.8, 0.95, 0.99):
        assert misses_allowed(count, recall) == binom.ppf(1 - CONFIDENCE, count, 1 - recall) - 1


def test_images_of_one_group_count_as_one():
    assert (true_recalls(0.9, 40, size=5, counted=40) >= 0.9).mean() >= CONFIDENCE
    assert (true_recalls(0.9, 40, size=5) >= 0.9).mean() < 0.85


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 1e-320, 0.2, 0.5, 0.7, 1]), st.booleans())))
def test_a_corner_counts_what_its_threshold_does_also_with_ties(rows):
    chances, actual = np.array([r[0] for r in rows], float), np.array([r[1] for r in rows], bool)
    curve = Curve.of(chances, actual)
    assert curve.missed[:1] == [0] * int(actual.any())
    for threshold, missed, alarms in zip(*curve[3:], strict=True):
        is_given = chances >= threshold
        assert (missed, alarms) == ((actual & ~is_given).sum(), (is_given & ~actual).sum())


def test_classes_that_are_far_apart_lose_no_recall():
    curve = Curve.of(np.repeat([0.01, 0.99], 500), np.arange(1000) >= 500)
    assert curve.thresholds[curve.corner(0.5)] == pytest.approx(0.5)


def simulated(kind, count=3000, overconfidence=3.0):
    """Outputs whose true probabilities are those at a temperature of `overconfidence`."""
    generator, objective = torch.Generator().manual_seed(count), kind(CLASSES)
    logits = 2 * torch.randn(count, 3, generator=generator)
    if kind is Multilabel:
        targets = torch.bernoulli(logits.sigmoid(), generator=generator)
    else:
        targets = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return objective, overconfidence * logits, targets


both = pytest.mark.parametrize("kind", [Multiclass, Multilabel])


@both
def test_calibration_finds_the_temperature_and_holds_on_new_outputs(kind):
    objective, outputs, targets = simulated(kind)
    objective.learn(outputs, targets)
    before, after = objective.decision["calibration_error"]
    assert objective.temperature == pytest.approx(3, rel=0.1)
    assert before > 0.1 and after < 0.03
    _, outputs, targets = simulated(kind, 5000)
    sure, right = objective.claims(objective.chances(outputs), targets)
    assert abs(right[sure > 0.8].double().mean() - sure[sure > 0.8].mean()) < 0.02


def test_a_few_right_answers_do_not_make_it_certain():
    objective, targets = Multiclass(CLASSES), torch.arange(12) % 3
    objective.learn(outputs := torch.eye(3)[targets], targets)
    assert 0.85 < objective.decode(outputs)[0].confidence < 0.95


def test_calibration_never_raises_the_error():
    random = torch.Generator().manual_seed(0)
    for _ in range(30):
        objective, targets = Multiclass(CLASSES), torch.arange(30) % 3
        objective.learn(torch.randn(30, 3, generator=random) + torch.eye(3)[targets], targets)
        before, after = objective.decision["calibration_error"]
        assert after <= before


@both
def test_auroc_and_average_precision_are_scikit_learns(kind):
    objective, outputs, targets = simulated(kind, 300, overconfidence=10)
    scores, actual = objective.score(outputs.round(), targets, None), objective.actual(targets)
    ranks = outputs.round().double() if kind is Multilabel else outputs.round().double().softmax(1)
    assert scores["auroc"] == pytest.approx(roc_auc_score(actual, ranks))
    assert scores["ap"] == pytest.approx(average_precision_score(actual, ranks))


@pytest.mark.parametrize(
    ("kind", "recall"), [(Multiclass, "b:0.9"), (Multiclass, "c:0.2"), (Multilabel, 0.9)]
)
def test_scores_answers_and_the_export_script_obey_one_threshold(kind, recall):
    objective, outputs, targets = simulated(kind, 600)
    objective.aim_at(recall)
    objective.learn(outputs, targets)
    scores, answers = objective.score(outputs, targets, None), objective.decode(outputs, 2)
    for name, point in operating_points(objective.decision).items():
        assert scores[f"recall/{name}"] == pytest.approx(1 - point["missed"] / point["positives"])
        assert point["recall"] < scores[f"recall/{name}"] < point["recall"] + 0.1
        claimed = sum(name in objective.classes_in(answer.label) for answer in answers)
        assert claimed == point["positives"] - point["missed"] + point["false_alarms"]
    about = objective.description() | {"classes": CLASSES, "decision": objective.decision}
    for output, answer in zip(outputs.numpy(), answers, strict=True):
        theirs = standalone.answer(output, about, 2)
        assert (theirs["label"], [c for c, _ in theirs["top"]]) == (
            answer.label,
            [c for c, _ in answer.top],
        )
        assert theirs["confidence"] == pytest.approx(answer.confidence)


def test_too_few_positives_are_refused_with_the_number_needed():
    objective, outputs, targets = simulated(Multiclass, 90)
    objective.learn(outputs, targets)
    objective.aim_at("a:0.95")
    with pytest.raises(UserError, match=f"needs 59 held-out images .* are {(targets == 0).sum()}"):
        objective.decide(objective.decision)
    assert [positives_needed(recall) for recall in (0.8, 0.9, 0.99)] == [14, 29, 299]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(min_size=1), st.floats(0.01, 0.99))
def test_any_class_name_can_be_given_in_each_form(name, share):
    for recall in (f"{name}:{share}", [f"{name}:{share}"], {name: share}):
        assert wanted(recall, [name, "other"], "multiclass") == {name: share}


@pytest.mark.parametrize(
    ("recall", "problem", "message"),
    [
        (0.9, "multiclass", "of which class"),
        ("a", "multiclass", "between 0 and 1"),
        ("a:95", "multilabel", "between 0 and 1"),
        ("a:1", "multiclass", "between 0 and 1"),
        ("a:nan", "multiclass", "between 0 and 1"),
        ("d:0.9", "multiclass", "no class"),
        (["a:0.9", "b:0.9"], "multiclass", "only one"),
        ("a:0.9", "regression", "has none"),
    ],
)
def test_a_recall_that_cannot_be_meant_is_refused(recall, problem, message):
    with pytest.raises(UserError, match=message):
        wanted(recall, CLASSES, problem)
