"""Pretend GPUs, which take the code for CUDA and MPS through its paces on a CPU.

Tensors stay in the host's memory and use its kernels. They report another device, and whatever that
device would refuse raises an error. So this finds misplaced tensors and wrong branches. It says
nothing of a GPU's kernels, memory or speed, nor of NCCL.

    onward("train", ..., on="cuda:2")  # also "cuda" and "mps"
    onward("train", ..., on=Machine("cuda", (Card(capability=(7, 5)), Card(gigabytes=80))))
    Machine.named("mps").call(function, *arguments)

Every process that the command starts with `multiprocessing` is on the same machine. A broken rule
fails the test even if the command catches the error. The test's own process is never changed.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import context, forkserver, reduction
from pathlib import Path

from onward import child


@dataclass(frozen=True)
class Card:
    name: str = "Pretend GPU"
    capability: tuple[int, int] = (8, 6)
    gigabytes: float = 8
    is_taken: bool = False
    """By someone else's job, so that no tensor fits on it."""


@dataclass(frozen=True)
class Machine:
    kind: str
    """`cuda` or `mps`."""
    cards: tuple[Card, ...] = (Card(),)
    built_for: tuple[str, ...] = ("sm_75", "sm_80", "sm_90")
    """The cards that torch has kernels for."""

    @classmethod
    def named(cls, name):
        """`cuda`, `mps`, or `cuda:N` for N cards."""
        kind, _, count = name.partition(":")
        return cls(kind, (Card(),) * int(count or 1))

    @property
    def environment(self):
        """The suite hides real GPUs with this variable, which pretend ones obey too."""
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(self.cards))))}

    @contextmanager
    def hosting(self, violations: Path):
        """Processes that are made meanwhile run on this machine, and note broken rules there."""
        # Each Process copies this dict, and a new one unpickles it before its target.
        inherited = multiprocessing.current_process()._config
        inherited["pretend_gpu"] = Boot(self, violations)
        try:
            yield
        finally:
            del inherited["pretend_gpu"]

    def call(self, function, *arguments):
        """`function(*arguments)`, in a process on this machine."""
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload(child.PRELOADED)
        with (
            tempfile.TemporaryDirectory() as folder,
            self.hosting(violations := Path(folder) / "violations.txt"),
            ProcessPoolExecutor(1, processes, _enter, [self.environment]) as pool,
        ):
            result = pool.submit(function, *arguments).result()
            assert_none_in(violations)
        return result


def assert_none_in(violations):
    assert not violations.exists(), f"a pretend GPU's rule was broken:\n{violations.read_text()}"


def _enter(environment):
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)


@dataclass
class Boot:
    """Unpickling it installs the machine, with what a spawned process would inherit."""

    machine: Machine
    violations: Path

    def __getstate__(self):
        streams = [reduction.DupFd(number) for number in (1, 2)]
        return vars(self) | {"environment": dict(os.environ), "streams": streams}

    def __setstate__(self, state):
        from tests.pretend_gpu import drivers

        os.environ.clear()
        os.environ.update(state.pop("environment"))
        for number, stream in enumerate(state.pop("streams"), start=1):
            os.dup2(received := stream.detach(), number)
            if received != number:
                os.close(received)
        vars(self).update(state)
        drivers.install(self.machine, self.violations)
        if forkserver._forkserver._forkserver_address:
            _spawn_from_the_fork_server()


def _spawn_from_the_fork_server():
    """A process from there has none of its parent's state either, but has made its imports."""
    forkserver._forkserver.ensure_running = lambda: None  # the one that this process came from
    context.SpawnProcess._Popen = staticmethod(context.ForkServerProcess._Popen)
    real_parent, pid = os.getppid, os.getpid()

    def parent():
        """To the kernel it is the server, which outlives the process that asked for this one."""
        asker = multiprocessing.parent_process()
        return asker.pid if os.getpid() == pid and asker.is_alive() else real_parent()

    os.getppid = parent
