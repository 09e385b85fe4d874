"""Numbers that users give and read, and what this machine has."""

import math
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from raybp import containers
from raybp.errors import InputError

_FRESH_SECONDS = 0.25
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


def checked_seconds(name: str, given: float | None, least: float, finite: bool = False) -> float | None:
    """Return the seconds that were given, or else those in the environment variable RAYBP_NAME, if any."""
    seconds: Any = given
    if given is None:
        name = f"RAYBP_{name.upper()}"
        seconds = os.environ.get(name) or None
        with suppress(ValueError, TypeError):
            seconds = float(seconds)
    rule = f"{least} second{'s' * (least != 1)} or more"
    check_number(name, seconds, rule, lambda x: least <= x and not (finite and x == math.inf), optional=True)
    return None if seconds is None else float(seconds)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as 8GiB or 500 MB."""
    match = _SIZE.fullmatch(text)
    if not match or float(match[1]) > 1e30:
        raise InputError(f"{text!r} is not a size. Write bytes, or a size such as 500MB or 8GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def core_count() -> int:
    """Return the cores that this process may use, within its container's quota and its Ray task's CPUs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, containers.cpu_quota(), containers.task_resources().get("CPU", cores)))


def free_memory() -> int:
    """Return the bytes free on this machine, within this container's limit and this Ray task's memory."""
    free = _available_memory(time.monotonic() // _FRESH_SECONDS)
    return int(min(free, containers.spare_memory(), containers.task_resources().get("memory", free)))


@lru_cache(1)
def _available_memory(moment: float) -> int:
    """It is read once a moment, since that takes a fifth of a new engine's first small query."""
    with suppress(OSError, IndexError), open("/proc/meminfo", "rb") as file:  # Importing psutil takes 10 ms.
        if kibibytes := int(file.read().split(b"MemAvailable:")[1].split()[0]):
            return 1024 * kibibytes
    import psutil

    return psutil.virtual_memory().available


def give_back_memory() -> None:
    """Both allocators keep freed memory for the thread that used it, and an actor's next command has another."""
    import ctypes

    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
