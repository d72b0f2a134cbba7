"""How the ranks find each other, and what they say when they do not."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from onward.engine.errors import OnwardError
from onward.engine.hardware import slurm
from onward.engine.hardware.world import World
from onward.engine.text import duration, some

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
NOTICE_SECONDS = 10
LONG_NOTICE_SECONDS = 60  # for ranks that are known to be on their way
CONNECT_SECONDS = 120
INTERFACE_FIX = (
    "If the nodes have several networks, name one that they share in GLOO_SOCKET_IFNAME, "
    "such as eth0 (`ip -brief address` lists them)."
)
LAUNCHER_FIX = (
    "Check that every rank was started and can reach that address, which MASTER_ADDR and "
    f"MASTER_PORT set. {INTERFACE_FIX} To run alone in a shell that srun started, "
    "unset SLURM_STEP_NUM_TASKS."
)


def hosts_store(rank: int) -> bool:
    """Whether this rank of a launcher serves the store. torchrun mostly does that itself."""
    return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def launcher_store(world: World, patience: timedelta, are_coming: bool = False) -> dist.Store:
    """The store of a launcher's ranks, once all have come. `are_coming`: this has started them."""
    env = os.environ
    for name, value in zip(("MASTER_ADDR", "MASTER_PORT"), slurm.meeting_place(), strict=True):
        env.setdefault(name, str(value))
    host, port, serves = env["MASTER_ADDR"], int(env["MASTER_PORT"]), hosts_store(world.rank)
    place = f"{host}:{port}"
    if not serves:  # torch would wait too, but in silence
        _await_ranks(lambda: [] if _is_listening(host, port) else [0], world, patience, place)
    try:
        timeout = timedelta(seconds=CONNECT_SECONDS)
        store = dist.TCPStore(host, port, is_master=serves, timeout=timeout, multi_tenant=True)
        store.set_timeout(patience)
        return dist.PrefixStore(
            name_attempt(store, world, patience, "" if are_coming else place), store
        )
    except dist.DistError as error:
        cause = f"Rank {world.rank} cannot meet the others at {place}: {_first_line(error)}"
        raise OnwardError(cause, LAUNCHER_FIX) from error


def name_attempt(store: dist.Store, world: World, patience: timedelta, place: str = "") -> str:
    """Wait for all ranks. Returns a key prefix that they agree on, and no earlier attempt used.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it. Its restart
    count differs between nodes. So every rank posts a random token, and the first rank replies to
    each token that it sees, stale or not, until all ranks have confirmed.
    """
    token, absent = uuid.uuid4().hex, list(range(1, world.size))

    def call_roll() -> list[int]:
        absent[:] = [rank for rank in absent if not store.check([f"heard/{token}/{rank}"])]
        for call in (f"call/{rank}" for rank in absent):
            if store.check([call]):
                store.set(f"reply/{store.get(call).decode()}", token)
        return absent

    def from_first_rank(key: str) -> str:
        _await_ranks(lambda: [] if store.check([key]) else [0], world, patience, place)
        return store.get(key).decode()

    if world.is_rank_zero:
        _await_ranks(call_roll, world, patience, place)
        store.set(f"complete/{token}", token)
        return token
    store.set(f"call/{world.rank}", token)
    name = from_first_rank(f"reply/{token}")
    store.set(f"heard/{name}/{world.rank}", "")
    return from_first_rank(f"complete/{name}")


def connect(world: World, store: dist.Store, timeout: timedelta) -> None:
    """Make the process group, whose collectives wait for `timeout`. This itself waits less."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    failure: Future[str | None] = Future()

    def make_group() -> None:
        try:
            dist.init_process_group(
                backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout
            )
            failure.set_result(None)
        except Exception as error:
            failure.set_result(_first_line(error))

    threading.Thread(target=make_group, name="connect", daemon=True).start()
    in_time = _poll(failure.done, CONNECT_SECONDS + world.size)
    if problem := failure.result() if in_time else "no answer":
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "not set")
        raise OnwardError(
            f"Rank {world.rank} met the other ranks, but cannot connect to them: {problem}",
            f"{INTERFACE_FIX} Here it is {interface}.",
        )


def _await_ranks(
    absent: Callable[[], Sequence[int]], world: World, patience: timedelta, place: str
) -> None:
    """`place` is where a launcher's ranks meet. Our own ranks have none."""
    notice = NOTICE_SECONDS if place and world.is_rank_zero else LONG_NOTICE_SECONDS
    fix = LAUNCHER_FIX if place else "Look whether one is stopped, or the machine is overloaded."
    limit = patience.total_seconds()
    for seconds in (min(notice, limit), limit - notice):
        if _poll(lambda: not absent(), seconds) or not (ranks := absent()):
            return
        count = f"{len(ranks)} rank{'s' * (len(ranks) > 1)} of {world.size}"
        waiting = f"waiting for {count} ({some(map(str, ranks), 8)}){place and f' at {place}'}"
        if seconds == notice:
            log.warning("Rank %d is %s. %s", world.rank, waiting, fix)
    raise OnwardError(f"Rank {world.rank} gave up {waiting}, after {duration(limit)}.", fix)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Unlike a wait inside torch, it hears signals, and does not count time spent suspended."""
    while not is_done():
        if seconds <= 0:
            return False
        before = time.monotonic()
        time.sleep(POLL_SECONDS)
        seconds -= min(1, time.monotonic() - before)
    return True


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        time.sleep(0.2)
        return False
    return True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
