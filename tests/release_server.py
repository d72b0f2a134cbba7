"""Runs under the release, and forks one process a command, so the imports are paid for once.

Each line of the input is a command as JSON. Each line of the output is its exit status.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

PATIENCE = 600


def serve():
    # These names are the release's. They stay as they are when today's modules move.
    child = import_module("onward.commands.launch.child")
    for name in (*child.PRELOADED, "onward.commands.wiring.images", "torch.utils.tensorboard"):
        import_module(name)
    for line in sys.stdin:
        words, log, cwd, env = json.loads(line)
        process = child.start_command(words, Path(log), Path(cwd), env, fork=True)
        process.join(PATIENCE)  # with a timeout it also waits for forked ranks, workers and jobs
        process.kill()
        process.join()
        print(process.exitcode, flush=True)


if __name__ == "__main__":
    serve()
