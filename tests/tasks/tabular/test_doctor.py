from tests.engine.diagnose.verdicts import doctor
from tests.runs import TABULAR


def test_the_example_is_healthy(onward):
    assert doctor(onward, *TABULAR[1:], "trainer.devices=2", "optimizer=sgd")[1] == []
