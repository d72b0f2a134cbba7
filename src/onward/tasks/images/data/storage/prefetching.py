"""Fetching in the background what is about to be read."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

THREADS, IDLE_SECONDS = 16, 5
Item = TypeVar("Item")


class Prefetcher:
    """Its threads are daemons, as an executor's would hold up the exit during an outage."""

    def __init__(self) -> None:
        self._reset()

    def start(self, key: Hashable, job: Callable[[], Any]) -> Future[Any]:
        """Unless a job with this key is under way."""
        self._leave_parent()
        with self._lock:
            if not (future := self._pending.get(key)):
                future = self._pending[key] = Future()
                self._jobs.put((key, job))
                if self._threads < min(THREADS, len(self._pending)):
                    self._threads += 1
                    threading.Thread(target=self._work, daemon=True).start()
        return future

    def is_pending(self, key: Hashable) -> bool:
        self._leave_parent()
        return key in self._pending

    def wait(self, *keys: Hashable) -> None:
        self._leave_parent()
        for future in filter(None, map(self._pending.get, keys)):
            future.result()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, ()

    def _reset(self) -> None:
        self._pid, self._threads, self._lock = os.getpid(), 0, threading.Lock()
        self._jobs: SimpleQueue[tuple[Hashable, Callable[[], Any]]] = SimpleQueue()
        self._pending: dict[Hashable, Future[Any]] = {}

    def _leave_parent(self) -> None:
        """A forked worker has the parent's jobs, but not its threads."""
        if self._pid != os.getpid():
            self._reset()

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return

    def _run(self, key: Hashable, job: Callable[[], Any]) -> None:
        future = self._pending[key]
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        with self._lock:
            del self._pending[key]


def ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """The same items, of which `count` more have always been taken from `items`."""
    taken: deque[Item] = deque()
    for item in items:
        taken.append(item)
        if len(taken) > count:
            yield taken.popleft()
    yield from taken
