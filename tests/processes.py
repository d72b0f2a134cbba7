"""Onward's command as a real process, which a test can wait for, signal or kill."""

import csv
import itertools
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from onward import child
from tests.pretend_gpu.machine import Machine, assert_none_in

child.PRELOADED += ["tests.warm"]
PATIENCE = 600
PROJECT = Path(__file__).resolve().parents[1]
STARTUP = str(PROJECT / "tests/startup")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
_numbers = itertools.count()


@dataclass
class Result:
    status: int
    output: str

    @property
    def rows(self):
        """What `predict` printed, below the lines about the model."""
        model, *lines = self.output.splitlines()
        assert model.startswith("Model: ")
        return list(csv.DictReader(line for line in lines if not line.startswith("It is set to")))


class Command:
    def __init__(self, words, cwd: Path, logs: Path, env=None, on=None):
        self.log = logs / f"output-{next(_numbers)}.txt"
        self.log.touch()
        self.violations = self.log.with_suffix(".violations")
        machine = Machine.named(on) if isinstance(on, str) else on
        env = (machine.environment if machine else {}) | (env or {})
        with machine.hosting(self.violations) if machine else nullcontext():
            self.process = child.start_command([str(word) for word in words], self.log, cwd, env)
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.is_alive() or condition(), f"it ended first:\n{self.output}"
            assert time.monotonic() < deadline, f"it never got there:\n{self.output}"
            time.sleep(0.005)

    def send(self, signal_number):
        os.kill(self.pid, signal_number)

    def finish(self, status=0):
        """Wait for the end. A negative status is a death by that signal; None accepts any."""
        self.process.join(PATIENCE)
        assert not self.process.is_alive(), f"it hangs:\n{self.output}"
        assert_none_in(self.violations)
        assert status in (None, self.process.exitcode), (
            f"exit {self.process.exitcode}\n{self.output}"
        )
        return Result(self.process.exitcode, self.output)


class Onward:
    """`onward(*words)` runs to the end; `onward.start(*words)` returns a live `Command`.

    `on` is a machine with pretend GPUs, or its name: see pretend_gpu/.
    """

    def __init__(self, cwd: Path, logs: Path):
        self.cwd, self.logs, self.started = cwd, logs, []

    def start(self, *words, cwd=None, env=None, on=None):
        self.started.append(Command(words, cwd or self.cwd, self.logs, env, on))
        return self.started[-1]

    def __call__(self, *words, cwd=None, env=None, on=None, status=0):
        return self.start(*words, cwd=cwd, env=env, on=on).finish(status)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self.started:
            command.process.kill()
            command.process.join()


def importing(root):
    """The environment in which Python finds Onward under `root`, and these tests' own tasks."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "src"), str(PROJECT), STARTUP])}


def python(root, *words, cwd):
    """Run a fresh interpreter on the code under `root`. Returns what it printed."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env=importing(root), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
