"""How many processor cores this process may really use."""

import math
import os
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def available_cores() -> int:
    """Physical cores, narrowed by the affinity mask and by a container's or scheduler's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *cgroup_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def cgroup_quotas(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> list[int]:
    """The CPU quota, in cores, of each cgroup above this process (version 2, then version 1)."""
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()]
    quotas = []
    for group in {Path(), *(above for own in groups for above in (own, *own.parents))}:
        legacy = root / "cpu" / group
        limit = _read(root / group / "cpu.max").split() or [
            _read(legacy / "cpu.cfs_quota_us"),
            _read(legacy / "cpu.cfs_period_us"),
        ]
        if all(number.isdigit() for number in limit):
            quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
