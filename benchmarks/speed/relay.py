"""Processes that take one step each in turn, so that a slow spell of the machine slows them all."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection

from benchmarks.speed.figures import turns

_baton: Connection | None = None


def end_step() -> None:
    """In a relay, wait for this process's next turn. Elsewhere, do nothing."""
    if _baton:
        _baton.send(None)
        _baton.recv()


def step_seconds(runners: Mapping[str, Callable[[], object]], steps: int) -> dict[str, list[float]]:
    """Give each runner a new process, and time it from one `end_step` to the next."""
    context = multiprocessing.get_context("forkserver")
    batons, seconds = {}, {name: [] for name in runners}
    with ExitStack() as running:
        for name, runner in runners.items():
            batons[name], theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_run, args=(runner, theirs))
                process.start()
            running.callback(process.join)
            running.callback(process.kill)
        for _, name in turns(list(runners), steps):
            started = time.perf_counter()
            try:
                batons[name].send(None)
                batons[name].recv()
            except (EOFError, ConnectionError):
                sys.exit(f"{name} ended before its last step.")
            seconds[name].append(time.perf_counter() - started)
    return seconds


def _run(runner: Callable[[], object], baton: Connection) -> None:
    global _baton
    _baton = baton
    baton.recv()
    runner()
