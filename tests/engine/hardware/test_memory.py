import shlex
import subprocess
import sys

import psutil
import pytest
import torch
import yaml

from onward.engine.hardware.allocator import GLIBC
from onward.engine.hardware.memory import is_out_of_memory, short_of_memory
from tests.engine.hardware.tasks import NOISY, model, resume, strike
from tests.runs import assert_same_runs, summary

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
HUNGRY = (*NOISY, model("Hungry"))
AUTO = "trainer.accumulate_grad_batches=auto"
ROOM = {"ROOM_MB": "1150"}  # 4 samples fit, 6 do not


def accumulation(run):
    return yaml.safe_load((run / "config.yaml").read_text())["trainer"]["accumulate_grad_batches"]


@pytest.mark.slow
def test_auto_fits_the_heaviest_phase_is_saved_and_leaves_no_trace(onward, tmp_path):
    first = onward(*HUNGRY, AUTO, "run_dir=auto", env=ROOM | strike(0, 6, "SIGTERM"), status=143)
    assert "Micro-batches of 6 do not fit" in first.output
    assert accumulation(tmp_path / "auto") == 3
    assert "Micro-batches" not in onward(*resume("auto", AUTO, model("Hungry")), env=ROOM).output
    onward(*HUNGRY, "trainer.accumulate_grad_batches=3", "run_dir=typed", env=ROOM)
    assert_same_runs(tmp_path / "auto", tmp_path / "typed")


@pytest.mark.slow
def test_auto_says_so_when_nothing_fits(onward):
    result = onward(*HUNGRY, AUTO, "model.width=8", env={"ROOM_MB": "150"}, status=2)
    assert "No micro-batch" in result.output


def test_running_out_later_prints_a_command_that_continues(onward, tmp_path):
    room = {"ROOM_MB": "1700"}
    output = onward(*HUNGRY, "run_dir=run", env=room, status=1).output
    assert "ran out of memory" in output and "Traceback" not in output
    (command,) = [line for line in output.splitlines() if "ckpt_path=last" in line]
    assert "at step 4" in onward(*shlex.split(command)[1:], env=room).output
    assert (summary(tmp_path / "run")["global_step"], accumulation(tmp_path / "run")) == (12, 2)


def test_a_memory_probe_gets_an_error_where_the_kernel_would_kill_it():
    size = psutil.virtual_memory().available // 2
    with pytest.raises(RuntimeError) as caught, short_of_memory(torch.device("cpu"), 4, 0):
        torch.empty(size, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert torch.empty(size, dtype=torch.uint8).numel() == size


@pytest.mark.slow
@pytest.mark.skipif(not GLIBC, reason="needs glibc")
def test_freed_memory_is_kept_for_the_next_layer_until_it_is_released():
    script = """
import psutil
from onward.engine import console
from onward.engine.hardware.allocator import reuse_freed_memory
from onward.engine.hardware.memory import release_memory
def megabytes():
    return psutil.Process().memory_info().rss / 2**20
console.owns_process = True
reuse_freed_memory()
layers = [bytearray(16 * 2**20) for _ in range(8)]
full = megabytes()
del layers
assert megabytes() > full - 16
release_memory()
assert megabytes() < full - 100
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_ranks_agree_on_what_fits_the_tightest_and_ask_again_on_other_devices(onward, tmp_path):
    env = ROOM | strike(0, 6, "SIGTERM")
    onward(*HUNGRY, AUTO, "run_dir=run", "trainer.devices=2", env=env, status=143)
    assert accumulation(tmp_path / "run") == 2
    onward(*resume("run", "trainer.devices=1", model("Hungry")), env=ROOM)
    assert accumulation(tmp_path / "run") == 3


@pytest.mark.slow
def test_another_rank_running_out_gives_the_command_too(onward):
    result = onward(*HUNGRY, "run_dir=run", "trainer.devices=2", env=ROOM, status=1)
    assert "ckpt_path=last trainer.accumulate_grad_batches=2" in result.output
