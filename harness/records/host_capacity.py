"""How many more processes this machine can run, within a container's limits too."""

import os
import re
from pathlib import Path


def process_capacity(bytes_each: int) -> int:
    free = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    counts = [len(os.sched_getaffinity(0)), int(free[1]) * 1024 // bytes_each if free else 0]
    for limit in _cgroup_files("memory.max"):
        counts += [int(limit) // bytes_each - 1] if limit.isdigit() else []
    for quota, period in map(str.split, _cgroup_files("cpu.max")):
        counts += [int(quota) // int(period)] if quota.isdigit() else []
    return min(counts)


def _cgroup_files(name: str) -> list[str]:
    """Read this file of the process's control group, and of the groups above it."""
    try:
        own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        group = Path("/sys/fs/cgroup", own[1] if own else "")
        files = [folder / name for folder in (group, *group.parents)]
        return [file.read_text().strip() for file in files if file.is_file()]
    except OSError:
        return []
