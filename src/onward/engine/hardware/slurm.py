"""What srun says about a task, in its environment variables."""

import os
import re
import signal
import subprocess
from typing import Any


def tasks_started() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def step_size() -> int:
    """How many of them run this command."""
    return 1 if _is_typed_at_a_prompt() else tasks_started()


def _is_typed_at_a_prompt() -> bool:
    """After `srun --pty bash` only the first task has a terminal, so only it runs what is typed."""
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    # A further srun hands that variable on to its own tasks. They stay in their task's process
    # group, whereas a prompt gives each command a new one.
    try:
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def tasks_on_node() -> int:
    """srun lists them by node: `3(x2),1` is three each on two nodes, and one on the third."""
    env = os.environ
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if counts := [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]:
        return counts[int(env.get("SLURM_NODEID", 0))]
    return -(-step_size() // int(env.get("SLURM_STEP_NUM_NODES", 1)))


def binds_gpus() -> bool:
    """Whether each task is shown only GPUs of its own, as by `--gpus-per-task`."""
    env = os.environ
    typed = re.search(r"gpu:([^+]*)", env.get("SLURM_TRES_BIND", ""))
    binding = env.get("SLURM_GPU_BIND", typed[1] if typed else "")
    implied = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    asked = "none" not in binding if binding else implied
    return asked and step_size() > 1 and "RANK" not in env


def meeting_place() -> tuple[str, int]:
    """The step's first node, and a port that another job or step there is unlikely to use."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment  # deferred: it is slow

    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    job, step = (int(env.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return SLURMEnvironment.resolve_root_node_address(nodes), 15000 + (job + 101 * step) % 10000


def is_restart() -> bool:
    """Whether SLURM or torchrun has started this job again, with the command that it first had."""
    counts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)


def requeue_if_asked(cluster: Any, signal_number: int) -> None:
    """As a stock Trainer does on its `requeue_signal`, unless the script handles that signal."""
    if not getattr(cluster, "auto_requeue", False) or signal_number != cluster.requeue_signal:
        return
    if signal.getsignal(signal_number) == signal.SIG_DFL and (
        job := os.environ.get("SLURM_JOB_ID")
    ):
        subprocess.run(["scontrol", "requeue", job], check=False)
