"""Running an Onward command as a real process of its own, without paying for the imports again."""

import gc
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from onward.engine.errors import OnwardError

PRELOADED = ["onward.cli", "onward.launch.launch", "torch._dynamo"]


def start_command(
    words: Sequence[str],
    output: Path | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    fork: bool = False,
    cpus: Sequence[int] = (),
) -> BaseProcess:
    """Start `onward *words`. What it prints is appended to `output`, if that is given.

    `fork` is for a caller that has computed nothing with torch.
    With `cpus`, the command runs only on those.
    """
    context: Any = multiprocessing.get_context(method := start_method(fork))
    if method == "forkserver":
        context.set_forkserver_preload(PRELOADED)
    for name in PRELOADED if method == "fork" else ():
        with suppress(ModuleNotFoundError):  # it only saves time, and one name is private
            import_module(name)
    own, whole = dict(os.environ), {**os.environ, **(env or {})}
    process = context.Process(
        target=_run, args=(list(words), output, cwd or Path.cwd(), whole, cpus)
    )
    # A new interpreter imports the main script before `_run`, and CUDA reads its variables once.
    _set_environment(whole if method == "spawn" else own)
    try:
        process.start()
    finally:
        _set_environment(own)
    return process


def last_error(output: Path) -> OnwardError | None:
    """The failure that a command reported last in its `output`."""
    said = output.read_text(errors="replace") if output.is_file() else ""
    if not (starts := [found.end() for found in re.finditer(r"(?m)^[\w.]*Error: ", said)]):
        return None
    cause, found, fix = said[starts[-1] :].partition("\nFix: ")
    return OnwardError(cause.strip(), fix.strip() if found else f"See {output}.")


def start_method(fork: bool) -> str:
    """Where a fork is not safe, the command gets a new interpreter, and makes its own imports."""
    if not fork:
        return "forkserver" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"
    from onward.engine.hardware.devices import can_fork  # deferred: it imports torch

    return "fork" if can_fork() else "spawn"  # a fork server would die of a signal to the group


def _run(
    words: list[str], output: Path | None, cwd: Path, env: dict[str, str], cpus: Sequence[int]
) -> None:
    gc.freeze()  # a collection would copy every page that this shares with its parent
    if cpus:
        os.sched_setaffinity(0, cpus)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    os.chdir(cwd)
    _set_environment(env)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    if output:
        with output.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    sys.exit(import_module("onward.cli").main(words))


def _set_environment(env: dict[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
