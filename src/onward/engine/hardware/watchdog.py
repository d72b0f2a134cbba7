"""Noticing a rank that has stopped, which gloo and NCCL would wait for in silence."""

import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import torch.distributed as dist

from onward.engine.errors import argument
from onward.engine.hardware.rendezvous import hosts_store
from onward.engine.hardware.world import ProcessId, World
from onward.engine.resume.signals import overhearing_stop_signals, pending_stop_signal
from onward.engine.text import some

log = logging.getLogger(__name__)

BEAT_SECONDS = 1
SILENT_BEATS = 45  # counted, not timed: a suspended job misses none
LAST_BEATS = 10  # what a silent rank is given after a stop signal
DONE = b"done"


@contextmanager
def watching(world: World, store: dist.Store) -> Iterator[None]:
    """Report a rank that falls silent, and let a stop signal end the run in spite of it."""
    key = f"beat/{world.rank}"
    store.set(key, "")
    processes = world.all_gather(ProcessId.own())
    with overhearing_stop_signals() as stop_signal:
        watchdog = Watchdog(world, processes, stop_signal)
        # A connection of its own: the main thread may be waiting on the other.
        beating = threading.Thread(target=watchdog.beat, args=(store.clone(),), daemon=True)
        judging = threading.Thread(target=watchdog.judge, daemon=True)
        beating.start()
        judging.start()
        try:
            yield
        finally:
            watchdog.finished.set()
            judging.join()
            beating.join(LAST_BEATS * BEAT_SECONDS)


class Watchdog:
    """Its threads beat on while their rank computes or waits, however long that takes."""

    def __init__(
        self, world: World, processes: list[ProcessId], stop_signal: Callable[[], int]
    ) -> None:
        self.world, self.processes, self.stop_signal = world, processes, stop_signal
        self.here = {
            rank: psutil.Process(process.pid)
            for rank, process in enumerate(processes)
            if process.is_here()
        }
        self.finished = threading.Event()
        self._beats = [b""] * world.size

    def beat(self, store: dist.Store) -> None:
        """Apart from `judge`, because it blocks if the store's own process is stopped."""
        keys = [f"beat/{rank}" for rank in range(self.world.size)]
        with suppress(dist.DistError):  # the store has gone with its process
            for number in count():
                store.set(keys[self.world.rank], str(number))
                self._beats = store.multi_get(keys)
                if self.finished.wait(BEAT_SECONDS):
                    store.set(keys[self.world.rank], DONE.decode())
                    return

    def judge(self) -> None:
        missed: Counter[int] = Counter()
        before, lost, grace = self._beats, [], LAST_BEATS
        while not self.finished.wait(BEAT_SECONDS):
            now, stopped = self._beats, self._stopped_here()
            silent = {*stopped, *self._silent(before, now)}
            missed, before = Counter({rank: missed[rank] + 1 for rank in silent}), now
            lost, known = sorted(rank for rank in silent if missed[rank] >= SILENT_BEATS), lost
            if self.world.rank == min(self.here.keys() - silent):  # one speaks for each host
                self._report(lost, known)
            # A stopped process cannot act on a signal that was sent to it alone.
            pending = (pending_stop_signal(self.processes[rank].pid) for rank in stopped)
            if number := self.stop_signal() or max(pending, default=0):
                self._send(stopped, psutil.Process.resume)
                grace = grace - 1 if lost else LAST_BEATS
                if not grace:
                    self._leave(lost, number)

    def _silent(self, before: list[bytes], now: list[bytes]) -> list[int]:
        unchanged = [rank for rank, beat in enumerate(now) if DONE != beat == before[rank]]
        if self.world.rank in unchanged:  # no news of anyone: it is the store that is silent
            return [0] if hosts_store(0) and not self.world.is_rank_zero else []
        return unchanged

    def _stopped_here(self) -> list[int]:
        stopped = []
        for rank, process in self.here.items():
            with suppress(psutil.Error):
                stopped += [rank] if process.status() == psutil.STATUS_STOPPED else []
        return stopped

    def _report(self, lost: list[int], known: list[int]) -> None:
        if new := [rank for rank in lost if rank not in known]:
            log.error(
                "%s has not answered for %d s: it is stopped, frozen or cut off, and the run waits."
                "\nFix: Continue it with `kill -CONT %d` on its host, or end the run with SIGTERM.",
                self._names(new),
                SILENT_BEATS * BEAT_SECONDS,
                self.processes[new[0]].pid,
            )
        elif known and not lost:
            log.info("Every rank answers again.")

    def _leave(self, lost: list[int], number: int) -> None:
        log.error(
            "Stopped by %s without a save: %s does not answer. The last checkpoint stands."
            "\nFix: Continue with %s.",
            signal.Signals(number).name,
            self._names(lost),
            argument("ckpt_path", "last"),
        )
        self._send(lost, psutil.Process.kill)
        os._exit(128 + number)  # the main thread is held in a collective

    def _send(self, ranks: list[int], action: Callable[[psutil.Process], None]) -> None:
        for rank in self.here.keys() & ranks:
            with suppress(psutil.Error):
                action(self.here[rank])

    def _names(self, ranks: list[int]) -> str:
        places = ((rank, self.processes[rank]) for rank in ranks)
        return "Rank " + some((f"{r} (process {p.pid} on {p.host})" for r, p in places), 4)
