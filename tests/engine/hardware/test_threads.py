import os
import subprocess
import sys

import pytest

from onward.engine.hardware.cores import threads_from_environment
from tests.runs import summary

ASK = "from onward.engine.hardware.cores import *; os.write(1, b'%a ' % threads_from_environment())"


def test_omp_num_threads_counts_unless_threads_is_typed_or_stored(onward):
    def threads(run, variable, *words):
        quick = ("experiment=tabular", "data.rows=300", "logger=csv", "trainer.max_steps=1")
        onward("train", *quick, f"run_dir={run}", *words, env={"OMP_NUM_THREADS": variable})
        return summary(onward.cwd / run)["environment"]["threads"]

    assert threads("a", "3") == 3
    assert threads("a", "1", "ckpt_path=last", "trainer.max_steps=2") == 3
    assert threads("b", "3", "threads=1") == 1


@pytest.mark.parametrize(("text", "count"), [("4,2", 4), ("0", None), ("", None), ("all", None)])
def test_odd_values(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert threads_from_environment() == count


@pytest.mark.slow
@pytest.mark.parametrize(("own", "count"), [({}, "None"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_the_value_that_torchrun_sets_is_not_the_users(own, count):
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | own
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", ASK]
    assert subprocess.check_output(command, env=env, text=True).split() == [count, count]
