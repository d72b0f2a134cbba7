"""A copy of the project, changed as "After cloning" in docs/own-task.md says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import Result

PROJECT = Path(__file__).resolve().parents[3]
GUIDE = (PROJECT / "docs/own-task.md").read_text(encoding="utf-8").partition("## After cloning")[2]
WITHOUT_PICTURES, WITHOUT_EXAMPLE = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
RUN_COMMANDS = """
import json, sys
from pathlib import Path
import onward.cli, onward.launch.launch, torch._dynamo
from onward.launch.child import start_command
statuses = []
for number, command in enumerate(sys.argv[2:]):
    process = start_command(command.split(), Path(f"{number}.txt").resolve(), fork=True)
    process.join()
    statuses.append(process.exitcode)
Path(sys.argv[1]).write_text(json.dumps(statuses))
"""


class Clone:
    """The tracked files as they are now, with the history, after the shell commands `removal`."""

    def __init__(self, root, removal):
        if not (PROJECT / ".git").exists():
            pytest.skip("needs a git clone, to know which files are tracked")
        self.root = root.resolve()
        self.call("git", "clone", "--quiet", "--shared", "--no-checkout", PROJECT, self.root)
        for name in self.call("git", "ls-files", "-z", cwd=PROJECT).split("\0"):
            if (PROJECT / name).is_file():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(PROJECT / name, self.root / name)
        self.call("bash", "-ec", removal)
        where = "import onward.config.request as r; print(r.__file__, r.CONF, sep='\\n')"
        source, conf = map(Path, self.python("-c", where).splitlines())
        assert source.is_relative_to(self.root / "src") and conf == self.root / "conf"

    def call(self, *words, cwd=None):
        """Run a program that must succeed, where `onward` is the clone's. Returns its output."""
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GIT_"))}
        env["PYTHONPATH"] = str(self.root / "src")
        done = subprocess.run(
            list(map(str, words)), cwd=cwd or self.root, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, *words, cwd=None):
        return self.call(sys.executable, *words, cwd=cwd)

    def onward(self, *commands, cwd):
        """The Result of each command. They are forked from one interpreter, to import once."""
        self.python("-c", RUN_COMMANDS, "statuses.json", *commands, cwd=cwd)
        statuses = json.loads((cwd / "statuses.json").read_text())
        return [Result(code, (cwd / f"{n}.txt").read_text()) for n, code in enumerate(statuses)]
