import pytest

from tests.inference.own_runs import train, write_project
from tests.processes import Onward


def trained_project(tmp_path_factory, model, *words):
    with Onward(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("logs")) as onward:
        write_project(onward.cwd, model)
        train(onward, "run_dir=run", f"+data.notes={onward.cwd / 'private/notes.txt'}", *words)
    return onward.cwd / "run"


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Of Net with Tanh. Its project's conf/ lies beside it."""
    return trained_project(tmp_path_factory, "Net")


@pytest.fixture(scope="session")
def late_run(tmp_path_factory):
    return trained_project(tmp_path_factory, "Late")


@pytest.fixture
def command(onward, run):
    """A verb on `run`, from an empty folder."""

    def call(verb, *words, status=0, run=run):
        conf = f"--config-dir={run.parent / 'conf'}"
        return onward(verb, conf, f"ckpt_path={run}", *words, status=status).output

    return call
