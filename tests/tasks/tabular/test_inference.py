import pytest
import torch
from torch.testing import assert_close

from onward import load
from onward.tasks.tabular.model import Regressor
from tests.runs import TABULAR, summary


def test_the_example_predicts_its_test_split_and_is_exported(onward, tmp_path):
    onward(*TABULAR, "trainer.max_epochs=1", "run_dir=run")
    rows = onward("predict", "run_dir=run").rows
    errors = [(float(row["prediction"]) - float(row["target"])) ** 2 for row in rows]
    assert sum(errors) / 30 == pytest.approx(summary(tmp_path / "run")["metrics"]["test/loss"])
    onward("export", "run_dir=run", "format=torchscript", "output=out")
    module, program = (load(tmp_path / name, "cpu") for name in ("run", "out"))
    assert isinstance(module, Regressor)
    assert_close(program(x := torch.rand(5, 10)), module(x))
