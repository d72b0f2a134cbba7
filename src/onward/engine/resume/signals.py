"""Stop requests: from a signal, or from the end of the time allowed."""

import gc
import logging  # noqa: F401  # its fork hooks must be registered first, to run inside ours
import math
import multiprocessing.util
import os
import re
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

# Windows has only SIGTERM and SIGINT. There, `os.kill` ends a process with 9 as its status.
SIGHUP, SIGUSR1, SIGUSR2 = (getattr(signal, name, 0) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2"))
SIGKILL, SIGPIPE = getattr(signal, "SIGKILL", 9), getattr(signal, "SIGPIPE", signal.SIGTERM)
STOP_SIGNALS = tuple(filter(None, (signal.SIGTERM, signal.SIGINT, SIGUSR1, SIGUSR2, SIGHUP)))
EXIT_SECONDS = 1  # for a child process to end by itself
ECHO_SECONDS = 0.1  # a launcher passes on the Ctrl-C that the terminal also sent to us
RETRY_SECONDS = 0.01


class Stopped(SystemExit):
    """The run was asked to stop and can be continued. No signal number means: time is up."""

    def __init__(self, signal_number: int = 0) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.code = self.exit_status = 128 + signal_number if signal_number else 0
        self.reason = signal.Signals(signal_number).name if signal_number else "trainer.max_time"


class StopRequest:
    """Turns signals into `Stopped`: at once, or at a safe point while there is work to save.

    A handler runs wherever the main thread happens to be, and some places drop its exception: a
    fork's hooks, a `__del__`, a bare `except`. So a `Stopped` that vanishes is raised again.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self.waits_for_safe_point = False
        self._interrupted_at = math.inf
        self._is_forking = False
        self._is_owed = False
        self._is_over = False
        self._owns_process = False
        self._relay: Callable[[int], None] | None = None

    def listen(self) -> None:
        """For the rest of a command's process."""
        self._is_over, self._owns_process = False, True
        self._install()
        if sys.unraisablehook is sys.__unraisablehook__:
            sys.unraisablehook = _report_unless_stopped

    @contextmanager
    def listening(self, relay: Callable[[int], None] | None = None) -> Iterator[None]:
        """For one fit, in any program. A handler of the program's own is called after the save."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGTERM) == self._receive:
            with self.deferred():
                yield
            return
        self.signal_number, self._interrupted_at, self._relay = 0, math.inf, relay
        with self.deferred():
            before = self._install()
            try:
                yield
            finally:
                for number, handler in before.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                heard, self.signal_number, self._relay = self.signal_number, 0, None
                if callable(own := before.get(heard)) and own is not signal.default_int_handler:
                    own(heard, None)

    def _install(self) -> dict[int, Any]:
        return {
            number: signal.signal(number, self._receive)
            for number in STOP_SIGNALS
            if number != SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
        }

    def close(self) -> None:
        """The command has ended, so a `Stopped` that vanishes now has done its work."""
        self._is_over = True

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self.waits_for_safe_point = self.waits_for_safe_point, True
        try:
            yield
        finally:
            self.waits_for_safe_point = before

    def before_fork(self) -> None:
        """An exception in another library's hook would leave its lock held, as `logging`'s is."""
        self._is_forking = True

    def after_fork_in_parent(self) -> None:
        self._is_forking = False

    def after_fork_in_child(self) -> None:
        if self.waits_for_safe_point:  # a loader's worker, which lacks its parent's other threads
            gc.freeze()  # so collecting an earlier fit's garbage could wait for them for ever
        self.signal_number, self._is_forking, self._is_owed, self._relay = 0, False, False, None

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        is_owed, self._is_owed = self._is_owed, False
        if self._relay:
            self._relay(number)
        if number == signal.SIGINT and not is_owed:
            if time.monotonic() - self._interrupted_at > ECHO_SECONDS:
                if not self._owns_process:  # it may be a notebook's kernel
                    raise Stopped(number)
                os._exit(128 + number)  # safe: every file is written so as to survive a kill
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
        _drop_closed_outputs()
        first, self.signal_number = not self.signal_number, self.signal_number or number
        if (first or (is_owed and not self._is_over)) and not self.waits_for_safe_point:
            if not self._is_forking:
                raise self._watched(Stopped(self.signal_number))
            self._raise_soon()

    def _watched(self, stop: Stopped) -> Stopped:
        weakref.finalize(stop, self._raise_soon).atexit = False
        return stop

    def _raise_soon(self) -> None:
        """From another thread, so that the main one has left the place by then."""
        if not self._is_over:
            timer = threading.Timer(RETRY_SECONDS, self._signal_again)
            timer.daemon = True
            timer.start()

    def _signal_again(self) -> None:
        if not self._is_over and (main := threading.main_thread().ident):
            self._is_owed = True
            if hasattr(signal, "pthread_kill"):  # which also ends a wait of the main thread
                signal.pthread_kill(main, self.signal_number)
            else:
                signal.raise_signal(self.signal_number)


def _report_unless_stopped(unraisable: Any) -> None:
    if not isinstance(unraisable.exc_value, Stopped):
        sys.__unraisablehook__(unraisable)


stop_request = StopRequest()  # one for the process, as signal handlers are
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=stop_request.before_fork,
        after_in_parent=stop_request.after_fork_in_parent,
        after_in_child=stop_request.after_fork_in_child,
    )


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if SIGHUP:
        signal.signal(SIGHUP, lambda *_: _drop_closed_outputs())


def end_workers_at_exit() -> None:
    """multiprocessing would send them SIGTERM, which they ignore, and then wait for ever.

    Workers are still there if an exception holds on to their loader's iterator.
    """
    multiprocessing.util.Finalize(None, _kill_daemons, exitpriority=0)


def _kill_daemons() -> None:
    daemons = [process for process in multiprocessing.active_children() if process.daemon]
    if daemons and hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report each death
    for process in daemons:
        process.terminate()
    deadline = time.monotonic() + EXIT_SECONDS
    for process in daemons:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()


def _drop_closed_outputs() -> None:
    """After a hang-up any `print` would fail, and end the run before its safe point."""
    if not hasattr(select, "poll"):
        return
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def overhearing_stop_signals() -> Iterator[Callable[[], int]]:
    """Yields a way for a thread to ask for the stop signal so far, or 0.

    Handlers run on the main thread only, and not while it waits inside a library.
    """
    reader, writer = os.pipe()
    for descriptor in (reader, writer):
        os.set_blocking(descriptor, False)
    heard: list[int] = []

    def stop_signal() -> int:
        with suppress(BlockingIOError):
            heard.extend(number for number in os.read(reader, 4096) if number in STOP_SIGNALS)
        return heard[0] if heard else stop_request.signal_number

    with os.fdopen(reader), os.fdopen(writer, "w"), ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, before)
        yield stop_signal


def pending_stop_signal(pid: int) -> int:
    """One that a stopped process has yet to receive, or 0. Only Linux tells."""
    with suppress(OSError):
        for mask in re.findall(r"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text()):
            return next((n for n in STOP_SIGNALS if int(mask, 16) >> (n - 1) & 1), 0)
    return 0


def kill_self() -> None:
    """With no chance to save or to clean up."""
    os.kill(os.getpid(), SIGKILL)


def die_with_parent() -> Callable[[], None]:
    """Leave no orphan when the process that started this one is killed. Returns what undoes it."""
    parent, undone = os.getppid(), threading.Event()

    def watch() -> None:
        # On Windows, an orphan keeps its parent's number.
        while psutil.pid_exists(parent) if sys.platform == "win32" else os.getppid() == parent:
            if undone.wait(0.2):
                return
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
    return undone.set
