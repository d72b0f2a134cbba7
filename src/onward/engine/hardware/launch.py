"""Starting the ranks of a run, letting them find each other, and ending them together."""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from onward.engine.console import leave_talking_to_first_rank, start_console
from onward.engine.errors import OnwardError
from onward.engine.hardware.world import World
from onward.engine.resume.signals import Stopped, die_with_parent, stop_request

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Result = TypeVar("Result")

PATIENCE = timedelta(hours=12)  # the others wait while the first rank fills its caches
GRACE_SECONDS = 20
LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
POLL_SECONDS = 0.02


def run_together(work: Callable[[World, Job], Result], job: Job, size: int = 1) -> Result:
    """Call `work(team, job)` on every rank, with the first rank's `job`.

    Under torchrun or srun the ranks exist already. Otherwise this process is the first of `size`.
    """
    if team := World.from_launcher():
        with _leaving_in_order(team), _joined(team, launcher_store(team, PATIENCE)):
            return work(team, team.broadcast(job))
    if size == 1:
        return work(World(), job)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        meeting = str(Path(folder) / "store")
        team = World(0, size, 0, size)
        with _other_ranks(work, size, meeting), _joined(team, dist.FileStore(meeting, size)):
            return work(team, team.broadcast(job))


@contextmanager
def _joined(team: World, store: dist.Store) -> Iterator[None]:
    rank_zero_only.rank = team.rank  # type: ignore[attr-defined]
    if not team.is_rank_zero:
        leave_talking_to_first_rank()
        stop_request.waits_for_safe_point = True
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(
        backend, store=store, rank=team.rank, world_size=team.size, timeout=PATIENCE
    )
    yield
    dist.destroy_process_group()  # not after a failure: it would wait for ranks that are gone


@contextmanager
def _leaving_in_order(team: World) -> Iterator[None]:
    """Under a launcher, which ends every rank as soon as one has left."""
    try:
        yield
    except Stopped:
        if not team.is_rank_zero and dist.is_initialized():
            with suppress(RuntimeError):
                team.barrier()  # fails once the first rank has closed the run and gone
        raise
    except RuntimeError as error:
        if not _is_lost_connection(error):
            raise
        raise OnwardError(
            f"Rank {team.rank} lost its connection to another rank, which failed or was killed.",
            "Look for that rank's own message. torchrun --max-restarts=N restarts by itself.",
        ) from error


@contextmanager
def _other_ranks(work: Callable[[World, Any], Any], size: int, meeting: str) -> Iterator[None]:
    # Forking spares each rank the imports. It is safe here, as nothing has been computed yet.
    forks = sys.platform == "linux" and not torch.cuda.is_available()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    failures, finished = context.SimpleQueue(), threading.Event()
    worlds = [World(rank, size, rank, size) for rank in range(1, size)]
    ranks = [context.Process(target=_follow, args=(work, w, meeting, failures)) for w in worlds]
    for process in ranks:
        process.start()
    threading.Thread(target=_watch, args=(ranks, failures, finished), daemon=True).start()
    try:
        yield
        for process in ranks:
            process.join(GRACE_SECONDS)
    except OnwardError:
        raise
    except Exception as error:
        # An error from gloo only says that another rank has gone. Report that rank's error.
        wait([process.sentinel for process in ranks], timeout=1)
        if failure := _failure(ranks, failures):
            raise failure from error
        raise
    finally:
        finished.set()
        for process in ranks:
            process.kill()
            process.join()


def _follow(work: Callable[[World, Any], Any], team: World, meeting: str, failures: Any) -> None:
    die_with_parent()
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():
        os._exit(1)  # it was killed while this process was starting
    start_console()
    stop_request.listen()
    try:
        with _joined(team, dist.FileStore(meeting, team.size)):
            work(team, team.broadcast(None))
    except Stopped:
        pass
    except Exception as error:
        if _is_lost_connection(error):
            os._exit(0)  # a bystander: the rank that has gone is the one to report
        unexplained = OnwardError(
            f"Rank {team.rank} failed:\n{traceback.format_exc(limit=-8)}",
            "Try trainer.devices=1, which is easier to debug.",
        )
        failures.put(error if isinstance(error, OnwardError) else unexplained)
        os._exit(1)


def _is_lost_connection(error: Exception) -> bool:
    text = str(error)
    return "gloo" in text and any(words in text for words in LOST_CONNECTION)


def _failure(ranks: list[Any], failures: Any) -> OnwardError | None:
    if not failures.empty():
        return failures.get()
    for rank, process in enumerate(ranks, start=1):
        if wait([process.sentinel], timeout=0):
            process.join()
        if process.exitcode:
            return OnwardError(
                f"Rank {rank} was killed (exit code {process.exitcode}).",
                "If nobody killed it, memory ran out: raise trainer.accumulate_grad_batches.",
            )
    return None


def _watch(ranks: list[Any], failures: Any, finished: threading.Event) -> None:
    """NCCL waits for a dead rank for ever, so do not count on an error to end the first rank."""
    while not finished.wait(1):
        if any(process.exitcode for process in ranks) and not finished.wait(GRACE_SECONDS):
            log.error("%s", _failure(ranks, failures))
            os._exit(1)


def launcher_store(team: World, patience: timedelta) -> dist.Store:
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.setdefault("MASTER_ADDR", slurm.main_address)
        os.environ.setdefault("MASTER_PORT", str(slurm.main_port))
    store, _, _ = next(dist.rendezvous("env://", team.rank, team.size))
    return dist.PrefixStore(name_attempt(store, team, patience), store)


def name_attempt(store: dist.Store, team: World, patience: timedelta) -> str:
    """A name that the living ranks agree on, and that no earlier attempt had.

    torchrun keeps its store across restarts, and with it the addresses of the dead. Its restart
    count is no name, as each node counts for itself. So every rank calls out a random word, and the
    first rank answers each word that it sees, stale or not, until all ranks have heard.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    calls = [f"call/{rank}" for rank in range(team.size)]
    store.set(calls[team.rank], word)
    awaited = [f"heard/{word}/{rank}" for rank in range(1, team.size)]
    # Polling, because a blocking wait would be deaf to signals.
    while not store.check(awaited if team.is_rank_zero else [f"answer/{word}"]):
        for call in calls[1:] if team.is_rank_zero and store.check(calls) else []:
            store.set(f"answer/{store.get(call).decode()}", word)
        if time.monotonic() > deadline:
            raise OnwardError(
                f"Rank {team.rank} waited {patience} for the other ranks.",
                "Check that every node was started, with the same address and port.",
            )
        time.sleep(POLL_SECONDS)
    name = word if team.is_rank_zero else store.get(f"answer/{word}").decode()
    store.set(f"heard/{name}/{team.rank}", "")
    return name
