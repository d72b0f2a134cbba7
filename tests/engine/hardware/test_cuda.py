import shlex

import pytest
import torch

from tests.engine.hardware.tasks import NOISY, assert_resumes_exactly, model, resume, strike
from tests.runs import load

pytestmark = pytest.mark.cuda
ON_GPU = (*(word for word in NOISY if word != "trainer.accelerator=cpu"), "trainer.devices=1")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_resume_exactly(onward, tmp_path, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = (*ON_GPU[:-1], "trainer.devices=2", f"trainer.strategy={strategy}")
    assert_resumes_exactly(onward, tmp_path, (*settings, "checkpoint.sharded=true"))


def test_the_device_and_its_memory_are_logged(onward):
    output = onward(*ON_GPU, "trainer.max_steps=1").output
    assert "cuda:0 (physical " in output and torch.cuda.get_device_name(0) in output
    assert "GB allocated" in output


def test_a_run_moves_to_the_cpu_and_back(onward, tmp_path):
    onward(*ON_GPU, "run_dir=run", env=strike(0, 3, "SIGTERM"), status=143)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} | strike(0, 6, "SIGTERM")
    output = onward(*resume("run"), env=hidden, status=143).output
    assert "trainer.accelerator: cuda -> cpu" in output
    assert "trainer.accelerator: cpu -> cuda" in onward(*resume("run")).output
    assert load(tmp_path / "run")["optimizer_states"][0]["state"][0]["step"] > 6


def test_an_overflow_is_skipped(onward, tmp_path):
    settings = (model("Overflowing"), "trainer.precision=16-mixed", "amp.init_scale=64")
    onward(*ON_GPU, *settings, "run_dir=run")
    assert load(tmp_path / "run")["MixedPrecision"]["skipped_steps"] == 1


def test_running_out_of_memory_is_recovered_from_or_foreseen(onward):
    hungry, room = (*ON_GPU, model("Hungry")), {"ROOM_MB": "1900", "ON_CUDA": "1"}
    output = onward(*hungry, "run_dir=run", env=room, status=1).output
    (command,) = [line for line in output.splitlines() if "ckpt_path=last" in line]
    assert "Finished at step 12" in onward(*shlex.split(command)[1:], env=room).output
    output = onward(*hungry, "trainer.accumulate_grad_batches=auto", env=room).output
    assert "Micro-batches of 6 fit" in output
