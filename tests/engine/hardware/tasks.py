"""Variations on the noisy task, and a callback that lets a test reach any rank."""

import os
import resource
import signal
import time
from pathlib import Path

import psutil
import torch
from lightning import Callback
from torch import nn
from torch.utils.data import default_collate

from tests.noisy_task import NoisyData, NoisyModel
from tests.processes import PROJECT, importing
from tests.runs import assert_same_runs

NOISY = (
    *("train", "--config-dir", str(Path(__file__).parents[2] / "conf"), "experiment=noisy"),
    *("callbacks.nudge=null", "+callbacks.roll._target_=tests.engine.hardware.tasks.RollCall"),
    *("trainer.accelerator=cpu", "model.width=33"),  # 33 rows do not divide evenly into shards
)
"""4 steps of 12 samples an epoch, and 12 steps in all, each of them saved."""
ENV = {"PYTHONPATH": importing(PROJECT)["PYTHONPATH"], "GLOO_SOCKET_IFNAME": "lo"}


def resume(run, *settings):
    return (*NOISY[:3], NOISY[5], f"run_dir={run}", "ckpt_path=last", *settings)


def model(name):
    return f"model._target_=tests.engine.hardware.tasks.{name}"


def strike(rank, step, action):
    return {"STRIKE": f"{rank} {step} {action}"}


def pids(run):
    """The process of each rank, and its loader workers, in the latest launch."""
    files = sorted(Path(run).glob("rank-*.pids"))
    return [[int(pid) for pid in file.read_text().split()] for file in files]


def assert_resumes_exactly(onward, tmp_path, settings, *trusted):
    onward(*settings, "run_dir=whole")
    killed = strike(0, 5, "SIGKILL")
    onward(*settings, "run_dir=cut", env=killed, status=-9)
    onward(*resume("cut", *trusted))
    assert_same_runs(tmp_path / "whole", tmp_path / "cut")


def assert_all_gone(run):
    wait_for_the_end_of([pid for rank in pids(run) for pid in rank])


def wait_for_the_end_of(processes):
    deadline = time.monotonic() + 120
    while living := [pid for pid in processes if _is_alive(pid)]:
        assert time.monotonic() < deadline, f"orphans: {living}"
        time.sleep(0.05)


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class RollCall(Callback):
    """Notes each rank's processes and final weights. Acts once on STRIKE="rank step action"."""

    def on_train_batch_end(self, trainer, pl_module, *_):
        run, rank = Path(trainer.default_root_dir), trainer.global_rank
        workers = [child.pid for child in psutil.Process().children()]
        (run / f"pids-{rank}").write_text(" ".join(map(str, [os.getpid(), *workers])))
        (run / f"pids-{rank}").replace(run / f"rank-{rank}.pids")
        *target, action = os.environ.get("STRIKE", "none").split()
        mark = run / f"struck-{trainer.global_step}"
        if target == [str(rank), str(trainer.global_step)] and not mark.exists():
            trainer.checkpoint_callback.wait()
            mark.touch()
            while action == "pause" and not (run / "go").exists():
                time.sleep(0.01)
            if action != "pause":
                os.kill(os.getpid(), signal.Signals[action])

    def on_train_end(self, trainer, pl_module):
        sums = [float(p.detach().double().sum()) for p in pl_module.parameters()]
        (Path(trainer.default_root_dir) / f"weights-{trainer.global_rank}").write_text(str(sums))


class Unpicklable(NoisyData):
    """Only a forked worker can have its loaders."""

    def __init__(self, batch_size, num_workers):
        super().__init__(batch_size, num_workers)
        self.options["collate_fn"] = lambda samples: default_collate(samples)


class Overflowing(NoisyModel):
    """The batch at step 4 is too large for float16."""

    def training_step(self, batch):
        return super().training_step((batch[0] * (1e8 if self.global_step == 4 else 1), batch[1]))


class Hungry(NoisyModel):
    """Needs 200 MB a sample from epoch 1 on, where the last rank has room for ROOM_MB."""

    def __init__(self, width, optimizer, scheduler):
        super().__init__(width, optimizer, scheduler)
        distributed, room = torch.distributed, int(os.environ["ROOM_MB"]) * 10**6
        if distributed.is_initialized() and distributed.get_rank() == 0:
            return
        if os.environ.get("ON_CUDA"):
            torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        elif resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
            limit = psutil.Process().memory_info().data + room
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

    def training_step(self, batch):
        if self.current_epoch > 0:
            torch.empty(len(batch[0]), 200 * 10**6, dtype=torch.uint8, device=self.device)
        return super().training_step(batch)


class WithScalar(NoisyModel):
    def __init__(self, width, optimizer, scheduler):
        super().__init__(width, optimizer, scheduler)
        self.temperature = nn.Parameter(torch.tensor(1.0))


class OwnOptimizer(NoisyModel):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
