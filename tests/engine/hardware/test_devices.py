import os

import pytest
import torch

from onward.config import hardware
from onward.config.settings import Settings
from onward.engine.errors import UserError
from onward.engine.hardware import cores
from onward.engine.hardware.devices import physical_id, require_devices
from onward.engine.hardware.world import World
from tests.config.typed import composed
from tests.engine.hardware.tasks import NOISY
from tests.runs import TABULAR, load


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, "1"), ("4, 2", "2"), ("GPU-a,GPU-b", "GPU-b")]
)
def test_physical_ids_follow_cuda_visible_devices(monkeypatch, visible, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert physical_id(1) == expected


def test_limits_are_read_from_every_cgroup_above_the_process(tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/step\n")
    for group, quota, memory in (("job", "250000", "4096"), ("job/step", "max", "max")):
        (tmp_path / group / "cpu.max").write_text(f"{quota} 100000\n")
        (tmp_path / group / "memory.max").write_text(f"{memory}\n")
    assert cores.cgroup_quotas(tmp_path, tmp_path / "membership") == [3]
    assert cores.cgroup_memory(tmp_path, tmp_path / "membership") == [4096]


def test_ranks_share_the_cores_unless_srun_gave_each_its_own(monkeypatch):
    monkeypatch.setattr(cores, "available_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", {})
    assert cores.cores_per_rank(4) == 2
    os.environ.update(SLURM_CPUS_PER_TASK="8", SLURM_STEP_NUM_TASKS="4")
    assert cores.cores_per_rank(4) == 8
    os.environ.update(RANK="0")  # each task is a torchrun agent
    assert cores.cores_per_rank(4) == 2


def test_only_srun_s_tasks_are_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert World.from_launcher() is None  # the batch script itself
    os.environ.update(SLURM_STEP_NUM_TASKS="8", SLURM_STEP_NUM_NODES="2")
    os.environ.update(SLURM_PROCID="5", SLURM_LOCALID="1")
    assert World.from_launcher() == World(rank=5, size=8, local_rank=1, local_size=4)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("trainer.devices=5", "data.batch_size=10 or data.batch_size=15"),
        ("trainer.devices=[0,0]", "names a device twice"),
        ("trainer.num_nodes=2", "torchrun or srun"),
        ("trainer.devices=5000", "trainer.devices=5000 is too many"),
        ("threads=1000000", "threads=1000000 is too many"),
        ("data.num_workers=5000", "data.num_workers=5000 is too many"),
    ],
)
def test_impossible_hardware_is_refused(onward, setting, words):
    assert words in onward(*NOISY, setting, status=2).output


def batch_on(*words, saved=None):
    config = saved or Settings.parse(composed(*TABULAR[1:], "data.batch_size=auto"))
    config = hardware.resolve_hardware(config.updated(dict(words)), saved)
    hardware.check_batch(config)
    return config


@pytest.mark.parametrize(
    ("ranks", "accumulation", "batch"),
    [(1, 1, 48), (4, 3, 48), (5, 1, 50), (7, "auto", 49), (2, 5, 50), (16, 8, 128)],
)
def test_an_auto_batch_fits_the_ranks_and_the_accumulation(ranks, accumulation, batch):
    words = ("trainer.devices", ranks), ("trainer.accumulate_grad_batches", accumulation)
    assert batch_on(*words).data.batch_size == batch


def test_an_auto_batch_fits_the_nodes(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 14, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert batch_on().data.batch_size == 42


@pytest.mark.parametrize(("ranks", "batch"), [(5, 50), (2, 50), (4, 48), (7, 49)])
def test_a_resume_keeps_an_auto_batch_where_it_can(ranks, batch):
    saved = batch_on(("trainer.devices", 5))
    assert batch_on(("trainer.devices", ranks), saved=saved).data.batch_size == batch


@pytest.mark.slow
def test_a_run_goes_on_with_the_batch_that_now_fits(onward, tmp_path):
    words = (*TABULAR, "trainer.max_epochs=2", "run_dir=run", "ckpt_path=last")
    words += ("data.batch_size=auto",)
    onward(*words, "trainer.accumulate_grad_batches=5", "end_step=3")
    output = onward(*words, "trainer.accumulate_grad_batches=7", "end_step=null").output
    assert "at step 3" in output and "data.batch_size: 50 -> 49" in output
    assert load(tmp_path / "run")["onward"]["position"] == {"epoch": 2, "samples": 0}


def test_a_large_machine_raises_the_limits(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with pytest.raises(UserError, match="the limit here is 32"):
        require_devices("cpu", 500)
    monkeypatch.setattr(os, "cpu_count", lambda: 500)
    require_devices("cpu", 500)


def test_a_sweep_is_refused_before_its_first_job(onward, tmp_path):
    assert "too many" in onward(*TABULAR, "-m", "threads=1,1000000", status=2).output
    assert not list(tmp_path.glob("runs/sweeps/*/0"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_gpu_is_not_passed_over(onward):
    assert "CUDA_VISIBLE_DEVICES" in onward(*TABULAR, "trainer.accelerator=cuda", status=2).output
