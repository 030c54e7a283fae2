"""The processors and the memory that this process may use, within any container's limits."""

from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controller that a line of /proc/self/cgroup names: cgroup v2, then v1.
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def count_cores() -> int:
    """Return the number of usable cores, given the CPU affinity and any CPU quota."""
    import joblib

    return joblib.cpu_count()


def get_available_memory() -> int:
    """Return how many more bytes this process may allocate."""
    resident = psutil.Process().memory_info().rss
    remaining = [max(0, limit - resident) for limit in _read_memory_limits()]
    return min([psutil.virtual_memory().available, *remaining])


def _read_memory_limits() -> list[int]:
    """Return the limits of this process's control group and its parents, which psutil ignores."""
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    files = [
        _CGROUP_ROOT / controller / directory.relative_to("/") / _MEMORY_LIMIT_FILES[controller]
        for _, controller, group in (line.split(":", 2) for line in lines)
        if controller in _MEMORY_LIMIT_FILES
        for directory in (Path(group), *Path(group).parents)
    ]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]
