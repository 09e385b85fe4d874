"""Numbers that users give and read, and what this machine has."""

import math
import os
import re
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from raybp import containers
from raybp.errors import InputError

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def check_number(
    name: str, value: Any, rule: str, holds: Callable[[Any], bool], optional: bool = False
) -> None:
    if not (optional and value is None) and (
        isinstance(value, bool) or not isinstance(value, Real) or not holds(value)
    ):
        raise InputError(f"{name} must be {rule}, not {value!r:.80}.")


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if type(value) is int and least <= value <= most:
        return
    rule = f"a whole number from {least} " + ("up" if most == math.inf else f"to {most:,}")
    check_number(name, value, rule, lambda x: isinstance(x, Integral) and least <= int(x) <= most)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as 8GiB or 500 MB."""
    match = _SIZE.fullmatch(text)
    if not match or float(match[1]) > 1e30:
        raise InputError(f"{text!r} is not a size. Write bytes, or a size such as 500MB or 8GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def core_count() -> int:
    """Return the cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, containers.cpu_quota()))


def free_memory() -> int:
    """Return the bytes free on this machine, or within this container's limit."""
    try:  # On Linux. psutil reads the same line, but takes a fifth of a new engine's first small query.
        free = 1024 * int(_read("/proc/meminfo").partition(b"MemAvailable:")[2].split(b"kB", 1)[0])
    except (OSError, ValueError):
        free = 0
    if not free:
        import psutil

        free = psutil.virtual_memory().available
    return int(min(free, containers.spare_memory()))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(256)


def give_back_memory() -> None:
    """Both allocators keep freed memory for the thread that used it, and an actor's next command has another."""
    import ctypes

    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
