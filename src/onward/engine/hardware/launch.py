"""Starting the ranks of a run, letting them find each other, and ending them together."""

import atexit
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only
from torch.multiprocessing import ProcessExitedException

from onward.engine.console import leave_talking_to_first_rank, start_console
from onward.engine.errors import OnwardError
from onward.engine.hardware.devices import can_fork
from onward.engine.hardware.rendezvous import connect, launcher_store, name_attempt
from onward.engine.hardware.watchdog import watching
from onward.engine.hardware.world import World
from onward.engine.lightning_alias import alias_pytorch_lightning
from onward.engine.resume.lightning_internals import signal_forked_ranks
from onward.engine.resume.signals import Stopped, die_with_parent, stop_request

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Result = TypeVar("Result")

PATIENCE = timedelta(hours=12)  # the others wait while the first rank fills its caches
ARRIVAL = timedelta(minutes=30)  # it may be fetching the run from a mirror
GRACE_SECONDS = 20
LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_script_store: dist.Store | None = None


def run_together(work: Callable[[World, Job], Result], job: Job, size: int = 1) -> Result:
    """Call `work(world, job)` on every rank, with the first rank's `job`.

    Under torchrun or srun the ranks exist already. Otherwise this process is the first of `size`.
    """
    if world := World.from_launcher():
        store = launcher_store(world, ARRIVAL)
        with _explaining_lost_ranks(world), _process_group(world, store), _leaving_in_order(world):
            return work(world.located(), world.broadcast(job))
    if size == 1:
        return work(World(), job)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        store_file = str(Path(folder) / "store")
        world = World(0, size, 0, size)
        with (
            _other_ranks(work, size, store_file),
            _process_group(world, _own_store(world, store_file)),
        ):
            return work(world, world.broadcast(job))


@contextmanager
def joining(strategy: Any) -> Iterator[None]:
    """Connect the ranks of a script, which Lightning, torchrun or srun has started.

    As under a stock Trainer, they stay connected for later calls.
    """
    global _script_store
    if (world := strategy.world).size > 1 and not dist.is_initialized():
        cluster = strategy.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        are_coming = not cluster.creates_processes_externally and strategy.num_nodes == 1
        _script_store = launcher_store(world, ARRIVAL, are_coming)
        connect(world, _script_store, PATIENCE)
        atexit.register(_disconnect)
    if world.size == 1 or _script_store is None:  # a command watches its own ranks
        yield
        return
    is_child = world.broadcast(os.getpid()) == os.getppid() or multiprocessing.parent_process()
    with ExitStack() as undo, _explaining_lost_ranks(world), watching(world, _script_store):
        if is_child or "TORCHELASTIC_RUN_ID" in os.environ:
            undo.callback(die_with_parent())
        try:
            yield
        except Stopped:
            if is_child and not world.is_rank_zero:
                raise Stopped from None  # Lightning would kill the first rank for a status above 0
            raise


@contextmanager
def stopping_with_ranks(strategy: Any) -> Iterator[None]:
    """In the process that calls `fit`. Where Lightning forks the ranks, it is not one of them."""
    with stop_request.listening(relay=signal_forked_ranks(strategy)):
        try:
            yield
        except ProcessExitedException as ended:
            raise (Stopped(ended.exit_code - 128) if ended.exit_code > 128 else ended) from None


def _own_store(world: World, store_file: str) -> dist.Store:
    store = dist.FileStore(store_file, world.size)
    return dist.PrefixStore(name_attempt(store, world, ARRIVAL), store)


@contextmanager
def _process_group(world: World, store: dist.Store) -> Iterator[None]:
    rank_zero_only.rank = world.rank  # type: ignore[attr-defined]
    if not world.is_rank_zero:
        leave_talking_to_first_rank()
        stop_request.waits_for_safe_point = True
    connect(world, store, PATIENCE)
    with watching(world, store):
        yield
    _disconnect()  # not after a failure: it would wait for ranks that are gone


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # gloo's threads live on while a DDP model does, and need the GIL to free their last
        # tensors. If Python is shutting down by then, they abort the process.
        time.sleep(0.1)


@contextmanager
def _leaving_in_order(world: World) -> Iterator[None]:
    """Let the first rank exit first: a launcher ends every rank once one has exited."""
    try:
        yield
    except Stopped:
        if not world.is_rank_zero:
            with suppress(RuntimeError):
                world.barrier()  # fails once the first rank has closed the run and gone
        raise


@contextmanager
def _explaining_lost_ranks(world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_lost_connection(error):
            raise
        raise OnwardError(
            f"Rank {world.rank} lost its connection to another rank, which failed or was killed.",
            "Look for that rank's own message. torchrun --max-restarts=N restarts by itself.",
        ) from error


@contextmanager
def _other_ranks(work: Callable[[World, Any], Any], size: int, store_file: str) -> Iterator[None]:
    # Forking spares each rank the imports. It is safe here, as nothing has been computed yet.
    context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
    failures, finished = context.SimpleQueue(), threading.Event()
    worlds = [World(rank, size, rank, size) for rank in range(1, size)]
    shared = store_file, failures, multiprocessing.get_start_method(allow_none=True)
    ranks = [context.Process(target=_run_rank, args=(work, w, *shared)) for w in worlds]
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


def _run_rank(
    work: Callable[[World, Any], Any],
    world: World,
    store_file: str,
    failures: Any,
    start_method: str | None,
) -> None:
    die_with_parent()
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():
        os._exit(1)  # it was killed while this process was starting
    # Loader workers start as the first rank's do, and not in the way that this process did.
    multiprocessing.set_start_method(start_method, force=True)
    start_console()
    alias_pytorch_lightning()  # a spawned rank has not been through the command line
    leave_talking_to_first_rank()
    stop_request.waits_for_safe_point = True
    stop_request.listen()
    try:
        with _process_group(world, _own_store(world, store_file)):
            work(world, world.broadcast(None))
    except Stopped:
        pass
    except Exception as error:
        if _is_lost_connection(error):
            os._exit(0)  # the rank that failed reports the error
        unexplained = OnwardError(
            f"Rank {world.rank} failed:\n{traceback.format_exc(limit=-8)}",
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
