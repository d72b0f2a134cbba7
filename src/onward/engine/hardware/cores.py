"""How many processor cores, and how much memory, this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from onward.engine.hardware import slurm

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def available_cores() -> int:
    """Physical cores, narrowed by the affinity mask and by a container's or scheduler's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *cgroup_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def cores_per_rank(ranks_on_host: int) -> int:
    """srun gives each of its tasks cores of its own. Otherwise the ranks share them."""
    env = os.environ
    if "SLURM_CPUS_PER_TASK" in env and slurm.step_size() > 1:
        ranks_on_host = 1 if "RANK" not in env else ranks_on_host  # unless the task is torchrun
        return max(1, min(available_cores(), int(env["SLURM_CPUS_PER_TASK"])) // ranks_on_host)
    return max(1, available_cores() // ranks_on_host)


def threads_from_environment() -> int | None:
    """The user's OMP_NUM_THREADS. Where the user gave none, torchrun sets it to 1 by itself."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list is for nesting
    if text == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            for process in psutil.Process().parents():
                if "TORCHELASTIC_RUN_ID" not in (at_start := process.environ()):  # torchrun itself
                    return 1 if "OMP_NUM_THREADS" in at_start else None
    return int(text) or None if text.isdecimal() else None


def cgroup_quotas(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> list[int]:
    """The CPU quota, in cores, of each cgroup above this process (version 2, then version 1)."""
    quotas = []
    for group in _groups(membership):
        legacy = root / "cpu" / group
        limit = _read(root / group / "cpu.max").split() or [
            _read(legacy / "cpu.cfs_quota_us"),
            _read(legacy / "cpu.cfs_period_us"),
        ]
        if all(number.isdigit() for number in limit):
            quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return quotas


def cgroup_memory(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> list[int]:
    """The memory limit, in bytes, of each cgroup above this process."""
    limits = (
        _read(root / group / "memory.max")
        or _read(root / "memory" / group / "memory.limit_in_bytes")
        for group in _groups(membership)
    )
    return [int(limit) for limit in limits if limit.isdigit()]


def _groups(membership: Path) -> set[Path]:
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()]
    return {Path(), *(above for own in groups for above in (own, *own.parents))}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
