"""The memory and the CPUs that this process is allowed: by Linux control groups of either version, and by Ray.

Ray and psutil look only at the root group or at none.
"""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

GROUPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # Version 1 has a huge number in place of "max".
# By version: the files of the limit and of the usage, and the prefix of the lines in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _folders(controller: str) -> list[Path]:
    """Return this process's group and all above it, any of which may have the limit."""
    found: list[Path] = []
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in GROUPS.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                # Inside a container, the mount may begin at its own group.
                root, inner = MOUNT / controller if controllers else MOUNT, Path(group.lstrip("/"))
                found += [root / each for each in (inner, *inner.parents)]
    return found


def _numbers(*files: Path) -> list[int]:
    """Return nothing if a file is missing, or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


@cache
def _memory_limits() -> list[tuple[Path, int, str, str]]:
    return [
        (folder, limit, usage, prefix)
        for folder in _folders("memory")
        for file, usage, prefix in _MEMORY_FILES
        for limit in _numbers(folder / file)
        if limit < _NO_LIMIT
    ]


def spare_memory() -> float:
    """Return the bytes left under the tightest limit. Cached files count as free, since the kernel gives them up."""
    spare = math.inf
    for folder, limit, usage, prefix in _memory_limits():
        used = sum(_numbers(folder / usage))
        with suppress(OSError, ValueError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used -= sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        spare = min(spare, max(limit - max(used, 0), 0))
    return spare


@cache
def cpu_quota() -> float:
    quotas = [
        _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        for folder in _folders("cpu")
    ]
    return min((each[0] / each[1] for each in quotas if len(each) == 2 and min(each) > 0), default=math.inf)


def task_resources() -> dict[str, float]:
    """Return what Ray has reserved for the task or actor that this process runs. With no CPU it may use one."""
    ray = sys.modules.get("ray")
    if ray is None or "RAY_RAYLET_PID" not in os.environ or not ray.is_initialized():
        return {}
    context = ray.get_runtime_context()
    return {"CPU": 1} | context.get_assigned_resources() if context.worker.mode == ray.WORKER_MODE else {}
