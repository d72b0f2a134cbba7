"""torchdata's and litdata's own loaders resume exactly, and give the rows that they should."""

import subprocess
import sys
from functools import partial

import lightning as L
import pytest

from tests.engine.resume import stateful_loaders
from tests.engine.resume.stateful_loaders import LOADERS, ROWS, Reader, write_chunks
from tests.processes import PROJECT, TORCHRUN, importing
from tests.runs import assert_same_runs
from tests.script import QUIET, fit_with_crashes

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = ("torchdata, no workers", "litdata, no workers")
each_loader = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LOADERS],
)


@pytest.fixture(autouse=True)
def chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chunks("chunks")


@each_loader
def test_it_resumes_exactly(tmp_path, capsys, name):
    model = partial(Reader, name)
    whole = fit_with_crashes("whole", [], model=model)
    assert ("reads the epoch again" in capsys.readouterr().err) == ("no state" in name)
    resumed = fit_with_crashes("run", [(0, 2), (1, 0), (1, 3), (1, 8), (2, 1)], model=model)
    assert resumed.rows == whole.rows
    assert_same_runs("whole", "run")

    L.Trainer(max_epochs=3, enable_checkpointing=False, **QUIET).fit(stock := model())
    assert list(map(len, whole.rows)) == list(map(len, stock.rows))
    copies = 3 + 3 * ("combined" in name)
    assert sorted(row for batch in whole.rows for row in batch) == sorted([*range(ROWS)] * copies)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in LOADERS if name.endswith(" workers") and "no" not in name]
)
@pytest.mark.parametrize("limit", [1.0, 4])
def test_a_longer_run_goes_on_where_the_stream_was(name, limit):
    def fit(folder, epochs, crashes=()):
        arguments = {"max_epochs": epochs, "limit_train_batches": limit}
        return fit_with_crashes(folder, crashes, lambda: arguments, partial(Reader, name))

    fit("run", 1, [(0, 2)])
    assert fit("run", 3, [(2, 0)]).rows == fit("whole", 3).rows
    assert_same_runs("whole", "run")


def test_a_resume_does_not_read_the_epoch_again(monkeypatch):
    read, augmented = [], stateful_loaders.augmented
    monkeypatch.setattr(stateful_loaders, "augmented", lambda n: read.append(n) or augmented(n))
    for name in ("torchdata, no workers", "litdata, no workers"):
        read.clear()
        fit_with_crashes(name, [(0, 8)], lambda: {"max_epochs": 1}, partial(Reader, name))
        assert ROWS < len(read) < 1.5 * ROWS


@pytest.mark.slow
def test_two_ranks(tmp_path):
    names = ["torchdata, a table", "torchdata, persistent workers", "litdata, workers"]
    command = [sys.executable, *TORCHRUN, stateful_loaders.__file__, *names]
    done = subprocess.run(
        command, env=importing(PROJECT), capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0 and "\nWarning: " not in done.stderr, done.stderr
    for name in names:
        assert_same_runs(tmp_path / name / "whole", tmp_path / name / "run")
