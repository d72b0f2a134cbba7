"""A stop signal that arrives where Python drops exceptions."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, time
from contextlib import suppress

def strike():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.001)

class Doomed:
    def __del__(self):
        strike()

def fork():
    if os.fork() == 0:
        os._exit(0)

{first}
from onward.engine.resume.signals import Stopped, stop_request

stop_request.listen()
try:
    {then}
    time.sleep(60)
except Stopped as stop:
    stop_request.close()
    sys.exit(stop.exit_status)
"""


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("os.register_at_fork(before=strike)", "fork()"),
        ("os.register_at_fork(after_in_parent=strike)", "fork()"),
        ("", "os.register_at_fork(before=strike); fork()"),
        ("", "os.register_at_fork(after_in_parent=strike); fork()"),
        ("", "Doomed()"),
        ("", "with suppress(BaseException): strike()"),
    ],
)
def test_it_still_stops_the_command(first, then):
    program = PROGRAM.format(first=first, then=then)
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (143, b"")
