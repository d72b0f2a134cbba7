"""Where a fork is not safe, a command gets an interpreter of its own."""

import os
import subprocess
import sys

import pytest

from onward.child import start_method
from tests.runs import TABULAR, summary

AS_ON_MACOS = """
import os, sys
import onward.cli, onward.commands.sweep
del os.fork
sys.platform = "darwin"
sys.exit(onward.cli.main())
"""


@pytest.mark.parametrize("fork", [False, True])
def test_nothing_is_forked_on_macos(monkeypatch, fork):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert start_method(fork) == "spawn"


@pytest.mark.slow
def test_a_sweep_runs_without_a_fork(tmp_path):
    words = (*TABULAR, "-m", "trainer.max_epochs=1", "seed=range(1)", "run_dir=sweep")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", AS_ON_MACOS, *words], cwd=tmp_path, env=env, check=True)
    assert summary(tmp_path / "sweep/0")["status"] == "finished"
