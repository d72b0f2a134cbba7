"""Launching a drill's runs, each in real processes, and killing them when they say so."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from onward.engine.drill.course import VARIABLE, Course, Order, refuse_stock_trainer
from onward.engine.errors import OnwardError, UserError

Start = Callable[[dict[str, str], Path], tuple[int, Callable[[], int | None]]]
"""Takes variables and a file for the output. Returns a process id, and a way to ask its status."""
ERROR_LINE = re.compile(r"(?m)^(?:[\w.]*\.)?(?!ChildFailed)(\w*(?:Error|Exception)): (?=\S)")


def launch(start: Start, order: Order) -> Course:
    """Once, as a scheduler would: the command is the same every time."""
    output = order.folder.with_suffix(".log")
    order.course_file.unlink(missing_ok=True)
    pid, poll = start({VARIABLE: order.model_dump_json()}, output)
    try:
        while poll() is None and not order.course_file.exists():
            time.sleep(0.02)
    finally:
        if poll() is None:
            _kill_with_descendants(pid)
    while (status := poll()) is None:
        time.sleep(0.02)
    if order.course_file.exists():
        return Course.model_validate_json(order.course_file.read_bytes())
    if status == 0:
        raise UserError(
            "The program ended without training with an onward.Trainer, so nothing is proven.",
            f"Give the command that calls fit on an onward.Trainer. Its output is in {output}.",
        )
    raise _failure(order.folder.name, status, output)


def program(command: Sequence[str], folder: Path) -> Start:
    """No shell reads `command`."""
    # Lightning's entry point for callbacks is the one way to be told of a stock Trainer.
    (plugin := folder / "plugin" / "onward_drill-0.dist-info").mkdir(parents=True)
    entry = f"drill = {refuse_stock_trainer.__module__}:{refuse_stock_trainer.__name__}"
    packages = ("lightning.pytorch", "pytorch_lightning")
    groups = (f"[{package}.callbacks_factory]\n{entry}\n" for package in packages)
    (plugin / "entry_points.txt").write_text("".join(groups))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(plugin.parent)]))

    def start(variables: dict[str, str], output: Path) -> tuple[int, Callable[[], int | None]]:
        # The program may call wandb.init itself. What it prints must survive the kill.
        env = os.environ | {"PYTHONPATH": path, "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
        try:
            with output.open("ab") as file:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env | variables
                )
        except OSError as error:
            raise UserError(
                f"{shlex.quote(command[0])} cannot be started: {error.strerror}.",
                "After --, write the program and its arguments, unquoted: -- python script.py ARGS",
            ) from None
        return process.pid, process.poll

    return start


def _kill_with_descendants(pid: int) -> None:
    """Parents first, so that none of them sees a child die and acts on it."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (family := [root, *root.children(recursive=True)]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in family:  # the run's lock is free only once its owner is dead
            with suppress(psutil.NoSuchProcess):
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)


def _failure(name: str, status: int, output: Path) -> OnwardError:
    said = re.sub(r"(?m)^\[rank\d+\]: ", "", output.read_text(errors="replace")).strip()
    cause, fix = f"exit status {status}. {said.rpartition(chr(10))[2]}".strip(), ""
    if errors := list(ERROR_LINE.finditer(said)):
        ours = [error for error in errors if error[1] in ("Error", "UserError", "OnwardError")]
        if told := ours and re.match(r"(?s)(.*?)\nFix: ([^\n]*)", said[ours[-1].end() :]):
            cause, fix = told.groups()
            status = UserError.exit_status if ours[-1][1] == "UserError" else status
        else:
            cause = said[errors[-1].start(1) :].partition("\n")[0]
    kind = UserError if status == UserError.exit_status else OnwardError
    return kind(
        f"The {name} run failed: {cause}", fix or f"Correct that. All output is in {output}."
    )
