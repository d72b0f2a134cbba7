"""Running an Onward command in a process of its own: for sweeps, drills and `onward.train`."""

import gc
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from onward.config.request import Request
from onward.engine.errors import OnwardError, UserError
from onward.engine.run import RUNS, Run

PRELOADED = ["onward.cli", "onward.program", "torch._dynamo"]
FOLDER_NOTE = "ONWARD_FOLDER_NOTE"
"""Names a file, in which the command tells its caller the run folder."""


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


def train_in_a_process(overrides: Sequence[str]) -> Run:
    """The caller keeps its signals, seeds and threads, and a notebook can use several devices."""
    request = _request(overrides)
    if earlier := _earlier_call(request):
        request = request.plus(f"run_dir={earlier.folder}", "ckpt_path=last")
    with tempfile.TemporaryDirectory() as scratch:
        note, output = Path(scratch, "folder"), Path(scratch, "output")
        if not (status := _relayed(request.words(), note, output)):
            return Run(Path(os.fsdecode(note.read_bytes())))
        error = last_error(output) if status in (1, 2) else None
    if error is None:
        raise OnwardError(
            f"`{shlex.join(['onward', *request.masked_words()])}` ended with status {status}.",
            "Its output says why, unless it was killed. Call again to continue the run.",
        )
    raise (UserError if status == 2 else OnwardError)(error.cause, error.fix)


def _request(overrides: Sequence[str]) -> Request:
    if odd := [word for word in overrides if not isinstance(word, str)]:
        raise UserError(f"{odd[0]!r} is not a setting.", 'Write each as text: "key=value".')
    request = Request.parse(["train", *overrides])
    if request.multirun or request.show_config:
        raise UserError(
            "onward.train makes one run, and takes neither a sweep nor --cfg.",
            "Call it in a loop, or use the command.",
        )
    return request


def _earlier_call(request: Request) -> Run | None:
    """A run that these words began. A finished one counts only if they name its folder."""
    named = request.paths.get("run_dir")
    runs = map(Run, [Path(named)] if named else RUNS.glob("*/"))
    words = request.masked_words()
    same = [run for run in runs if run.exists() and run.summary.get("command") == words]
    if not (run := max(same, key=lambda run: run.launched, default=None)):
        return None
    return run if named or not (run.status == "finished" or run.is_locked()) else None


def _relayed(words: list[str], note: Path, output: Path) -> int:
    """Each interrupt is passed on. The first saves the run, and a second ends it at once."""
    env = {FOLDER_NOTE: str(note), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", "onward", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="backslashreplace",
        env=os.environ | env | {"PYTHONIOENCODING": "utf-8"},
        start_new_session=True,  # or it would get a terminal's or a notebook's interrupt twice
    )
    relay = threading.Thread(target=_relay, args=(process.stdout, output), daemon=True)
    interrupt = None
    with process:
        relay.start()
        while process.returncode is None:
            try:
                process.wait()
            except BaseException as error:  # also the SystemExit of a signal handler
                interrupt = error
                with suppress(ValueError):  # Windows sends none, but its console tells both
                    process.send_signal(signal.SIGINT)
        relay.join()
    if interrupt:
        raise interrupt
    return process.returncode


def _relay(lines: Iterable[str], output: Path) -> None:
    """A notebook shows only what goes through `sys.stdout`."""
    with output.open("w", encoding="utf-8") as kept:
        for line in lines:
            kept.write(line)
            with suppress(OSError, ValueError):  # a closed or narrow output must not stall the run
                print(line, end="", flush=True)
