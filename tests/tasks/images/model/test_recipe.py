import random

import pytest
import torch
from sklearn import metrics

from onward.tasks.images.data.augment import mix
from onward.tasks.images.model.building import balancing_weights
from onward.tasks.images.model.classifier import ImageClassifier
from onward.tasks.images.model.head_fit import fit_head
from onward.tasks.images.model.metrics import Scores
from tests.tasks.images.model.networks import make_network, make_plan, random_images

CLASSES = list("abcdefg")


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("batch", [1, 7, 100])
def test_scores_are_scikit_learn_s_at_any_batch_size(batch):
    torch.manual_seed(0)
    labels = torch.randint(5, (100,))  # f is only predicted, and g never occurs
    logits = torch.randn(100, 7) + 1.5 * torch.eye(7)[labels] - 99 * torch.eye(7)[6]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    scores = Scores(CLASSES, top_k=3)
    for part in torch.arange(100).split(batch):
        scores.update(logits[part], labels[part], losses[part])

    answers, every = logits.argmax(1), {"labels": range(7)}
    expected = {
        "loss": losses.mean().item(),
        "acc": metrics.accuracy_score(labels, answers),
        "balanced_acc": metrics.balanced_accuracy_score(labels, answers),
        "f1": metrics.f1_score(labels, answers, average="macro"),
        "top3_acc": metrics.top_k_accuracy_score(labels, logits, k=3, **every),
    }
    for kind, score in {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
    }.items():
        values = score(labels, answers, average=None, zero_division=0, **every)
        expected |= {f"{kind}/{name}": v for name, v in zip(CLASSES, values, strict=True)}
    assert {name: value.item() for name, value in scores.compute().items()} == pytest.approx(
        expected
    )


def test_top_k_needs_more_than_k_classes():
    scores = Scores(CLASSES[:5], top_k=5)
    scores.update(torch.eye(5), torch.arange(5), torch.zeros(5))
    assert not [name for name in scores.compute() if "top" in name]


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0.0), (0.0, 1.0), (0.4, 0.4)])
def test_the_reported_share_is_what_an_image_keeps(mixup, cutmix):
    random.seed(0)
    images = torch.stack([torch.ones(3, 20, 20), torch.zeros(3, 20, 20)])
    shares, blended = [], set()
    for _ in range(30):
        mixed, kept = mix(images, mixup, cutmix)
        assert mixed.mean((1, 2, 3)).tolist() == pytest.approx([kept, 1 - kept], abs=1e-5)
        shares.append(kept)
        blended.add(bool(((mixed > 0) & (mixed < 1)).any()))
    assert 0.5 <= min(shares) < 0.7
    assert (True in blended, False in blended) == (mixup > 0, cutmix > 0)


def test_balancing_weights_give_each_class_the_same_total():
    assert balancing_weights([90, 10]).tolist() == pytest.approx([50 / 90, 5])


@pytest.mark.parametrize("informative", [0, 1])
def test_the_head_fit_finds_the_features_that_matter_whatever_their_scale(informative):
    torch.manual_seed(0)
    labels, centres = torch.arange(600) % 4, torch.randn(4, 30)
    parts = [100 * torch.randn(600, 30) + 500, torch.randn(600, 30) * 20]
    parts[informative] = 40 * (centres[labels] + torch.randn(600, 30)) - 7
    features = torch.cat(parts, dim=1)
    fit = fit_head(features[:200].split(64), labels[:200], torch.zeros(4), widths=[30, 30])
    logits = features[200:] @ fit.weight.T + fit.bias
    assert (logits.argmax(1) == labels[200:]).float().mean() > 0.97
    assert torch.nn.functional.cross_entropy(logits, labels[200:]) < 0.1


def test_leave_one_out_is_not_fooled_by_features_that_only_memorise():
    torch.manual_seed(0)
    features, labels = torch.randn(90, 400), torch.arange(90) % 3
    fit = fit_head([features], labels, torch.zeros(3), widths=[400])
    assert torch.equal((features @ fit.weight.T + fit.bias).argmax(1), labels)
    assert fit.accuracy < 0.5


@pytest.mark.parametrize("labels", [[0], [0, 1], [0, 0, 0, 2]])
def test_the_head_fit_stays_finite_on_next_to_no_data(labels):
    fit = fit_head([torch.ones(len(labels), 8)], torch.tensor(labels), torch.zeros(3), [4, 4])
    assert fit.weight.isfinite().all() and fit.bias.isfinite().all()


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_smoothing_and_class_weights_shape_the_training_loss_only():
    network, weights = make_network().eval(), torch.tensor([1.0, 2.0, 3.0])
    recipe = {"label_smoothing": 0.3, "class_weights": weights}
    model = ImageClassifier(network, CLASSES[:3], make_plan(network, "full"), None, None, **recipe)
    batch = random_images(), torch.tensor([0, 2, 2, 1])
    surprise, targets = -network(batch[0]).log_softmax(1), torch.eye(3)[batch[1]]
    model.validation_step(batch, 0)

    expected = (surprise * weights * (0.7 * targets + 0.1)).sum(1).mean()
    torch.testing.assert_close(model.training_step(batch, 0), expected)
    torch.testing.assert_close(model.val_scores.compute()["loss"], (surprise * targets).sum() / 4)


def test_dropout_acts_in_training_only():
    network = make_network()
    make_plan(network, "probe").apply(network, 0)
    plain = network(random_images())
    network.dropout = 0.5
    assert not torch.equal(network(random_images()), plain)
    assert torch.equal(network.eval()(random_images()), plain)


def test_the_head_keeps_full_precision_under_autocast():
    network = make_network()
    with torch.autocast("cpu", torch.bfloat16):
        features, logits = network.features(random_images()), network(random_images())
    assert features.dtype == torch.bfloat16
    assert torch.equal(logits, network.head(features.float()))
