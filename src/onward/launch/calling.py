"""`onward.train`: the command, in a process of its own.

The caller's signals, seeds and threads stay as they are, and several devices work from a notebook.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from onward.config.request import Request
from onward.engine.errors import OnwardError, UserError
from onward.engine.run import RUNS, Run
from onward.launch.child import last_error

FOLDER_NOTE = "ONWARD_FOLDER_NOTE"
"""Names a file, in which the command tells its caller the run folder."""


def train_in_a_process(overrides: Sequence[str]) -> Run:
    request = _request(overrides)
    if earlier := _earlier_call(request):
        request = request.plus(f"run_dir={earlier.folder}", "ckpt_path=last")
    with tempfile.TemporaryDirectory() as scratch:
        note, output = Path(scratch, "folder"), Path(scratch, "output")
        if not (status := _run(request.words(), note, output)):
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


def _run(words: list[str], note: Path, output: Path) -> int:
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
