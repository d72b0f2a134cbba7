import os
import pty
import select
import subprocess
import sys

import pytest

from tests.engine.diagnose.own_modules import words
from tests.engine.hardware.tasks import ENV
from tests.processes import PATIENCE


@pytest.mark.slow
def test_the_bar_leaves_the_terminal_to_a_debugger(tmp_path):
    terminal, inside = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    env["PYTHONPATH"] = os.pathsep.join([ENV["PYTHONPATH"], *sys.path])
    command = [sys.executable, "-m", "onward", "train", *words(), "+model.break_at=2", "logger=csv"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)

    def shown_until(end):
        shown = b""
        while end not in shown:
            assert select.select([terminal], [], [], PATIENCE)[0], shown
            shown += os.read(terminal, 1)
        return shown

    process = subprocess.Popen([*command, "trainer.max_epochs=1"], cwd=tmp_path, env=env, **streams)
    os.close(inside)
    try:
        before, _, place = shown_until(b"(Pdb) ").rpartition(b"\r\x1b[2K")
        assert b"epoch 1/1  step" in before and place.startswith(b"> ") and b"epoch" not in place
        os.write(terminal, b"import time; time.sleep(0.6); print(6 * 7)\n")
        answer = shown_until(b"(Pdb) ")
        assert b"42\r\n" in answer and b"epoch" not in answer
        os.write(terminal, b"continue\n")
        assert b"epoch 1/1  step 3" in shown_until(b"Finished")
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
