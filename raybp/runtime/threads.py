"""Kernels release the interpreter lock, so plain threads spread them over the cores."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")

MAX_THREADS = 256


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS, "raybp")


def on_threads(task: Callable[[int], Result], count: int) -> list[Result]:
    """Return [task(0), ..., task(count - 1)], run at the same time and under the caller's limits."""
    if count == 1:
        return [task(0)]
    others = [_pool(os.getpid()).submit(copy_context().run, task, index) for index in range(1, count)]
    try:
        first = task(0)
    finally:
        wait(others)  # They write to arrays that the caller may reuse after an error.
    return [first, *(future.result() for future in others)]


def in_any_order(jobs: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """Return the jobs' results. Each thread takes the next job that is left, until one fails."""
    results, left = [None] * len(jobs), iter(range(len(jobs)))

    def work(_: int) -> None:
        try:
            for index in left:
                results[index] = jobs[index]()
        finally:
            deque(left, 0)

    on_threads(work, max(1, min(threads, len(jobs))))
    return results
