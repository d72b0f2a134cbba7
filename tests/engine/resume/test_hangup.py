"""The terminal of a run is closed."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from tests.engine.hardware.tasks import ENV
from tests.processes import PATIENCE
from tests.runs import NOISY, sabotage, saved_steps, summary

pytestmark = pytest.mark.slow
# The terminal becomes the controlling one, so it is the kernel that sends SIGHUP.
LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
WORDS = (*NOISY, "run_dir=run", "checkpoint.every_n_steps=null", "trainer.devices=2")


@pytest.mark.parametrize(
    ("prefix", "status", "ending"),
    [((), 128 + signal.SIGHUP, ("stopped", 6)), (("nohup",), 0, ("finished", 12))],
)
def test_a_hangup_saves_unless_it_is_ignored(tmp_path, prefix, status, ending):
    terminal, inside = pty.openpty()
    env = os.environ | sabotage("on_train_batch_end 6 pause") | {"TERM": "xterm"}
    env["PYTHONPATH"] = os.pathsep.join([ENV["PYTHONPATH"], *sys.path])
    command = [sys.executable, "-c", LOGIN, *prefix, sys.executable, "-m", "onward", *WORDS]
    process = subprocess.Popen(command, cwd=tmp_path, env=env, stdin=inside)
    try:
        shown, diverted = b"", tmp_path / "nohup.out"
        while b"paused" not in (diverted.read_bytes() if diverted.exists() else shown):
            assert process.poll() is None, shown
            shown += os.read(terminal, 4096) if select.select([terminal], [], [], 0.05)[0] else b""
        os.close(inside)
        os.close(terminal)
        (tmp_path / "go").touch()
        assert process.wait(PATIENCE) == status
    finally:
        process.kill()
    assert (summary(tmp_path / "run")["status"], saved_steps(tmp_path / "run")[-1]) == ending
