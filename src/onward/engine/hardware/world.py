"""The processes of one run, whether we started them or torchrun or SLURM did."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psutil

from onward.engine.hardware import slurm

Value = TypeVar("Value")


@dataclass(frozen=True)
class ProcessId:
    """With its start time, as a process's number is used again."""

    host: str
    pid: int
    started: float

    @classmethod
    def own(cls) -> "ProcessId":
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def is_here(self) -> bool:
        """Containers can share a host's name, and have process ids of their own."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = self.host == socket.gethostname() and process.status() != psutil.STATUS_ZOMBIE
            return is_same and abs(process.create_time() - self.started) < 2
        return False


@dataclass(frozen=True)
class World:
    """Collectives use gloo on the CPU, so they never wait for a GPU."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this node. Other nodes may have another number."""
    node_rank: int | None = None
    """Where the launcher says it. Ranks need not be dealt to the nodes in blocks."""

    @classmethod
    def from_launcher(cls) -> "World | None":
        """This process's ranks, if a launcher started it.

        Where that names no nodes, each rank counts as alone on its own until `located` is called.
        """
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return cls(rank, size, *local, _number("GROUP_RANK"))
        if (size := slurm.step_size()) > 1:
            local = int(env["SLURM_LOCALID"]), slurm.tasks_on_node()
            return cls(int(env["SLURM_PROCID"]), size, *local, _number("SLURM_NODEID"))
        return None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def located(self) -> "World":
        """With the ranks that share this node. Every rank calls it, once they are connected."""
        if not nodes_are_unnamed():
            return self
        here = [
            rank
            for rank, process in enumerate(self.all_gather(ProcessId.own()))
            if rank == self.rank or (process.is_here() and process.pid != os.getpid())
        ]
        local_rank = int(os.environ.get("LOCAL_RANK", here.index(self.rank)))
        node_rank = sorted(set(self.all_gather(here[0]))).index(here[0])
        return replace(self, local_rank=local_rank, local_size=len(here), node_rank=node_rank)

    def broadcast(self, value: Value) -> Value:
        """The first rank's `value`, on every rank."""
        box = [value]
        if self.size > 1:
            _distributed().broadcast_object_list(box, src=0, device="cpu")
        return box[0]

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            _distributed().all_gather_object(values, value)
        return values

    def all_max(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks."""
        if self.size == 1:
            return [int(number) for number in numbers]
        import torch

        tensor = torch.tensor(numbers, dtype=torch.int64)
        _distributed().all_reduce(tensor, _distributed().ReduceOp.MAX)
        return tensor.tolist()

    def barrier(self) -> None:
        self.all_max(0)


def nodes_are_unnamed() -> bool:
    """A Kubernetes job, or a loop in a shell, sets only RANK and WORLD_SIZE."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() and "LOCAL_WORLD_SIZE" not in os.environ


def _number(variable: str) -> int | None:
    return int(os.environ[variable]) if variable in os.environ else None


def _distributed() -> Any:
    import torch.distributed  # deferred: a run's folder is made before torch's slow import

    return torch.distributed
