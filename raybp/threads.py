"""Kernels release the interpreter lock, so plain threads spread them over the cores.

Ctrl-C can land midway through the Python of `threading` or `concurrent.futures`, and leave one of their locks held for
good. So the caller's thread uses only what is written in C, and holds no lock.
"""

import atexit
import logging
import math
import os
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

Result = TypeVar("Result")
_Outcome = tuple[Any, BaseException | None]

_SECONDS_AFTER_INTERRUPT = 0.3  # To wait for the other threads. One that compiles would hold up Ctrl-C.


class _Task:
    """A call on another thread, under the limits of this one."""

    def __init__(self, function: Callable[[], Any], stop: Callable[[], object]) -> None:
        self._function, self._stop, self._context, self.is_wanted = function, stop, copy_context(), True
        self.outcome = SimpleQueue[_Outcome]()

    def start(self) -> None:
        try:
            inbox = _idle.pop()
        except IndexError:
            start_new_thread(_serve, (inbox := SimpleQueue(),))
        inbox.put(self)

    def perform(self, inbox: "SimpleQueue[_Task]") -> None:
        _running.add(self)  # First, so that `_withdraw` either sees it or keeps it from beginning.
        outcome: _Outcome = None, None
        try:
            if self.is_wanted:
                outcome = self._context.run(self._function), None
        except BaseException as error:
            self._stop()
            outcome = None, error
        del self._function, self._stop  # Their arrays must be free when the caller lets go of them.
        _running.remove(self)
        _idle.append(inbox)
        self.outcome.put(outcome)


_idle: list[SimpleQueue[_Task]] = []  # The inbox of each thread that has nothing to do.
_running: set[_Task] = set()


def _serve(inbox: SimpleQueue[_Task]) -> None:
    while True:
        inbox.get().perform(inbox)


def _withdraw(tasks: list[_Task], seconds: float = math.inf) -> None:
    """Keep tasks from beginning, and wait for those that have."""
    deadline = time.monotonic() + seconds
    for task in tasks:
        task.is_wanted = False
    while not _running.isdisjoint(tasks) and time.monotonic() < deadline:
        time.sleep(0.001)


def interrupted_tasks() -> list[_Task]:
    """Return those that Ctrl-C left running."""
    return [task for task in list(_running) if not task.is_wanted]


def _finish_interrupted() -> None:
    """An exit would crash the compiler under such a task, and a forked child would inherit its locks."""
    if tasks := interrupted_tasks():
        logging.getLogger("raybp").warning("Waiting for interrupted work to end, such as compiling a kernel.")
        _withdraw(tasks)


def _forget_threads() -> None:
    """A forked child has none of its parent's."""
    _idle.clear()
    _running.clear()


atexit.register(_finish_interrupted)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_interrupted, after_in_child=_forget_threads)


def on_threads(
    task: Callable[[int], Result], count: int, stop: Callable[[], object] = lambda: None
) -> list[Result]:
    """Return [task(0), ..., task(count - 1)], all run at the same time and under the caller's limits.

    stop: tells the tasks to end, once one has failed or the caller is interrupted.
    """
    if count == 1:
        return [task(0)]
    others = [_Task(partial(task, index), stop) for index in range(1, count)]
    try:
        for other in others:
            other.start()
        first, outcomes = task(0), [other.outcome.get() for other in others]
    except BaseException as error:
        stop()
        # They write to arrays that the caller may reuse after an error. An interrupt discards those.
        _withdraw(others, math.inf if isinstance(error, Exception) else _SECONDS_AFTER_INTERRUPT)
        raise
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [first, *(result for result, _ in outcomes)]


def in_any_order(jobs: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """Return the jobs' results. Each thread takes the next job that is left, until one fails."""
    results, left = [None] * len(jobs), iter(range(len(jobs)))

    def work(_: int) -> None:
        for index in left:
            results[index] = jobs[index]()

    on_threads(work, max(1, min(threads, len(jobs))), partial(deque, left, 0))
    return results


def on_another_thread(work: Callable[[], Result]) -> Result:
    """Return work(). Ctrl-C ends only the wait for it, so it is never left half done."""
    return cast(Result, on_threads(lambda thread: work() if thread else None, 2)[1])


def with_alarm(work: Callable[[], object], seconds: float, alarm: Callable[[], None]) -> None:
    """Do the work, and call `alarm` on another thread if it lasts for so many seconds."""
    ended = SimpleQueue[None]()

    def work_or_wait(thread: int) -> None:
        if thread:
            try:
                ended.get(timeout=seconds)
            except Empty:
                alarm()
        else:
            work()
            ended.put(None)

    on_threads(work_or_wait, 2, partial(ended.put, None))
