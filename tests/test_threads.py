"""Work that is spread over threads: its results, its errors, and Ctrl-C at each moment of handing it over."""

import itertools
import os
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp
from raybp import tuning
from raybp.runtime import threads


def test_all_tasks_run_at_once_and_their_threads_are_used_again():
    def meet(index):
        together.wait()
        return index, threading.get_ident()

    together = threading.Barrier(40, timeout=60)
    first, again = (threads.on_threads(meet, 40) for _ in range(2))
    assert [index for index, _ in first] == list(range(40))
    assert {thread for _, thread in first} == {thread for _, thread in again}


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_stops_the_other_tasks_and_is_raised_once_they_have_ended(failing):
    def task(index):
        together.wait()
        if index == failing:
            raise ZeroDivisionError
        if stopped.wait(60):
            time.sleep(0.05)
            ended.append(index)

    together, stopped, ended = threading.Barrier(3, timeout=60), threading.Event(), []
    with pytest.raises(ZeroDivisionError):
        threads.on_threads(task, 3, stopped.set)
    assert len(ended) == 2


def test_an_idle_thread_keeps_nothing_of_its_last_task():
    def use(array):
        threads.on_threads(lambda _: array.sum(), 2)
        return weakref.ref(array)

    array = use(np.zeros(3))
    assert array() is None


def test_an_alarm_is_raised_only_by_work_that_lasts():
    alarm = threading.Event()
    threads.with_alarm(lambda: None, 60, alarm.set)
    assert not alarm.is_set()
    threads.with_alarm(lambda: alarm.wait(60), 0.01, alarm.set)
    assert alarm.is_set()


def test_an_interrupt_does_not_wait_for_a_long_task_but_the_exit_does():
    code = """
import threading, time
from raybp.runtime.threads import on_threads
begun, served = threading.Event(), threading.Event()
def task(index):
    if not index:
        begun.wait()
        raise KeyboardInterrupt
    begun.set(), served.wait(60), time.sleep(0.2), print("ended")
try:
    on_threads(task, 2)
except KeyboardInterrupt:
    print("served"), served.set()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "served\nended\n"


def interrupting(moment, files):
    """Return a profiler that raises where Python serves signals: as a function begins, and after a built-in."""
    moments = itertools.count()

    def profile(frame, event, _):
        watched = event in ("call", "c_return") and os.path.basename(frame.f_code.co_filename) in files
        if watched and next(moments) == moment:
            raise KeyboardInterrupt

    return profile


def interrupt_each_moment(kind):
    def query():
        return engine.batch_marginals(cases).table if kind == "cases" else engine.marginals().flat

    tuning.LEAST_ENDS_PER_THREAD, tuning.LEAST_ENTRIES_FOR_CASE_THREADS = 50, 0
    tuning.LEAST_CASES_PER_THREAD, cases = 1, [{v: 1} for v in range(8)]
    grid = raybp.generate.ising(170 if kind == "synchronous" else 12, coupling=0.1, seed=1)
    options = {"method": "mean-field"} if kind == "cases" else {"schedule": kind}
    engine = raybp.Engine(grid, threads=3, tolerance=0, max_rounds=2, memory_limit="4GiB", **options)
    expected = query()
    for moment in itertools.count():
        try:
            sys.setprofile(interrupting(moment, ("threads.py", "threading.py", "_base.py", "thread.py")))
            query()
            sys.setprofile(None)
            return moment
        except KeyboardInterrupt:
            assert_allclose(query(), expected, 0, 1e-12)
            while threads._running:  # One that waits for ever makes the test time out.
                time.sleep(0.001)


@pytest.mark.parametrize("kind", ["synchronous", "residual", "cases"])
def test_an_interrupt_at_any_moment_of_the_threads_leaves_the_engine_whole_and_lets_the_program_end(kind):
    done = subprocess.run([sys.executable, __file__, kind], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 20


if __name__ == "__main__":
    print(interrupt_each_moment(sys.argv[1]))
