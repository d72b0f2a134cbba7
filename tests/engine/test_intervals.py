import pytest
from scipy.stats import binomtest

from onward.engine.intervals import intervals_of, wilson


@pytest.mark.parametrize(("right", "count"), [(0, 5), (79, 94), (300, 300), (1, 1)])
def test_wilsons_interval_is_scipys(right, count):
    low, _, high = wilson(right / count, count)
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert (low, high) == pytest.approx(expected, abs=1e-4)


def test_the_same_lead_is_noise_on_few_images_and_not_on_many():
    assert wilson(0.84, 94).is_within_noise_of(wilson(0.88, 94))
    assert not wilson(0.88, 2000).is_within_noise_of(wilson(0.84, 2000))


def test_only_a_score_of_known_size_has_an_interval():
    summary = {
        "metrics": {"val/acc": 0.5, "val/loss": 0.5, "val/mae": 3.0, "test/acc": 0.5},
        "counts": {"val": 100},
        "standard_errors": {"val/mae": 0.5},
    }
    intervals = intervals_of(summary, {"trainer": {"limit_val_batches": 1.0}})
    assert {name: str(interval) for name, interval in intervals.items()} == {
        "val/acc": "0.4038 to 0.5962",
        "val/mae": "2.02 to 3.98",
    }
    assert intervals_of(summary, {"trainer": {"limit_val_batches": 1}}) == {}
