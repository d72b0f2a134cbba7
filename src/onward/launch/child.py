"""Running an Onward command as a real process of its own, without paying for the imports again."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

PRELOADED = ["onward.cli", "onward.launch.launch", "torch._dynamo"]


def start_command(
    words: Sequence[str],
    output: Path | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    fork: bool = False,
) -> BaseProcess:
    """Start `onward *words`. What it prints is appended to `output`, if that is given.

    `fork` is for a caller that has made the imports itself, and has computed nothing.
    """
    context: Any = multiprocessing.get_context(start_method(fork))
    context.set_forkserver_preload(PRELOADED)
    arguments = (list(words), output, cwd or Path.cwd(), {**os.environ, **(env or {})})
    process = context.Process(target=_run, args=arguments)
    process.start()
    return process


def start_method(fork: bool) -> str:
    """Where a fork is not safe, the command gets a new interpreter, and makes its own imports."""
    if not fork:
        return "forkserver" if sys.platform == "linux" else "spawn"
    from onward.engine.hardware.devices import can_fork  # deferred: it imports torch

    return "fork" if can_fork() else "spawn"  # a fork server would die of a signal to the group


def _run(words: list[str], output: Path | None, cwd: Path, env: dict[str, str]) -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    if output:
        with output.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    sys.exit(import_module("onward.cli").main(words))


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
