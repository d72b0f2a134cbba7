import threading

import pytest

from onward.inference.answers import Prediction
from onward.inference.batcher import Batcher


class Echo:
    """Names each input after itself, once it may."""

    def __init__(self):
        self.batches, self.has_begun, self.may_answer = [], threading.Event(), threading.Event()

    def classify(self, batches, top_k):
        (batch,) = batches
        self.batches.append(batch)
        self.has_begun.set()
        assert self.may_answer.wait(60)
        if "poison" in batch:
            raise RuntimeError("poisoned")
        yield batch, [Prediction(item, 1, [(item, 1)] * top_k) for item in batch]


def behind_a_busy_model(requests):
    batcher = Batcher(model := Echo(), batch_size=3)
    batcher.submit(["first"], 1)
    assert model.has_begun.wait(60)
    futures = [batcher.submit([item], top_k)[0] for item, top_k in requests]
    model.may_answer.set()
    return model, futures


def test_waiting_requests_share_a_batch_and_get_their_own_answers():
    requests = [("a", 1), ("b", 3), ("c", 2), ("d", 1)]
    model, futures = behind_a_busy_model(requests)
    answers = [future.result(60) for future in futures]
    assert [(answer.label, len(answer.top)) for answer in answers] == requests
    assert model.batches == [["first"], ["a", "b", "c"], ["d"]]


def test_an_input_that_breaks_the_model_fails_alone():
    _, (a, poison, b) = behind_a_busy_model([("a", 1), ("poison", 1), ("b", 1)])
    assert (a.result(60).label, b.result(60).label) == ("a", "b")
    with pytest.raises(RuntimeError, match="poisoned"):
        poison.result(60)
