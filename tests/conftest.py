import compileall
import gc
import os
import signal

import pytest

from tests.processes import PROJECT, STARTUP, Onward

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run side by side
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # as the command does, before torch loads
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the commands would ignore it too


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["ONWARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def onward(tmp_path, tmp_path_factory):
    with Onward(tmp_path, tmp_path_factory.mktemp("logs")) as commands:
        yield commands


@pytest.fixture(scope="module")
def module_onward(tmp_path_factory):
    """For runs that several tests share. Its working folder is `.cwd`."""
    with Onward(tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("logs")) as commands:
        yield commands


def pytest_configure(config):
    """Only `-m cuda` sees a GPU. The other tests check a CPU's defaults and bits, anywhere."""
    if not hasattr(config, "workerinput"):  # under PYTHONDONTWRITEBYTECODE, each command would
        compileall.compile_dir(PROJECT / "src", quiet=2)
    if "cuda" not in config.option.markexpr.replace("not cuda", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or each later garbage collection would take half a second over the imports


def pytest_runtest_logreport(report):
    """At once, as the time on a borrowed GPU may end before the tests do."""
    if report.failed and "cuda" in report.keywords:
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message if crash else str(report.longrepr)
        print(f"\nFAILED {report.nodeid}: {cause[-1500:]}", flush=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `make test-cuda`")
