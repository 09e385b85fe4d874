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
from raybp import threads, tuning
from raybp.cluster import callers


def test_all_tasks_run_at_once_and_their_threads_are_used_again():
    def meet(index):
        together.wait()
        return index, threading.get_ident()

    together = threading.Barrier(40, timeout=60)
    first, again = (threads.on_threads(meet, 40) for _ in range(2))
    assert [index for index, _ in first] == list(range(40))
    assert {thread for _, thread in first} == {thread for _, thread in again}


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_stops_the_other_tasks_and_is_raised_once_they_have_ended(failing, monkeypatch):
    def task(index):
        together.wait()
        if index == failing:
            raise ZeroDivisionError
        if stopped.wait(60):
            time.sleep(0.05)
            ended.append(index)

    monkeypatch.setattr(threads, "_SECONDS_AFTER_INTERRUPT", 0)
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


def test_jobs_end_once_one_has_failed():
    def job():
        done.append(time.sleep(0.001))

    done = []
    with pytest.raises(ZeroDivisionError):
        threads.in_any_order([lambda: 1 / 0, *[job] * 10_000], 2)
    assert len(done) < 10_000


def test_a_task_that_has_not_begun_when_another_fails_never_does(monkeypatch):
    waiting, begun = [], []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(threads._Task, "start", lambda task: waiting.append(task))
        threads.on_threads(lambda index: begun.append(1 / index), 2)
    waiting[0].start()
    assert waiting[0].outcome.get(timeout=60) == (None, None) and not begun


# The kernel's compiler has the caller interrupted, and goes on for a while once that has been served.
INTERRUPTED_COMPILER = """
import atexit, os, signal, sys, threading, time
import raybp.cli.app
from raybp._numba.cache import cached
from raybp._numba.machine_code import MachineCode

def compile_it():
    for _ in range(200):  # Python misses a signal that comes just as it begins to wait.
        if not served.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(SECONDS), print("compiled", flush=True)
    return MachineCode([], "first", [])

def load(*_):
    try:
        cached("raybp.arrays", "kernel", compile_it)
    finally:
        print("served", flush=True), atexit.register(print, "cleaned up"), served.set()

def interrupt_once(*_):
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, interrupt_once)
served, SECONDS = threading.Event(), 0.3
"""


@pytest.mark.parametrize(
    ("then", "printed"),
    [
        ("atexit.unregister(print)", "compiled"),
        ("print(cached('raybp.arrays', 'kernel', None).symbol)", "compiled\nfirst\ncleaned up"),
        ("os.fork() or os._exit(0); print('forked')", "compiled\nforked\ncleaned up"),
    ],
    ids=["exit", "query", "fork"],
)
def test_an_interrupt_is_served_at_once_and_compiling_ends_before_what_follows(then, printed, tmp_path):
    code = f"{INTERRUPTED_COMPILER}\ntry: load()\nexcept KeyboardInterrupt: {then}"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert found == f"served\n{printed}\n"


def test_an_interrupted_command_cleans_up_and_does_not_wait_for_the_compiler(tmp_path):
    code = f"{INTERRUPTED_COMPILER}\nSECONDS, raybp.cli.app.Commands.run = 60, load\nraybp.cli.app.main()"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (130, "served\ncleaned up\n", "")


def interrupting(moment, files):
    """Return a profiler that raises where Python serves signals: as a function begins, and after a built-in."""
    moments = itertools.count()

    def profile(frame, event, _):
        watched = event in ("call", "c_return") and os.path.basename(frame.f_code.co_filename) in files
        if watched and next(moments) == moment:
            raise KeyboardInterrupt

    return profile


def test_an_interrupt_at_any_moment_of_a_call_to_ray_leaves_no_block_open():
    for moment in itertools.count():
        own = callers.Callers()
        try:
            sys.setprofile(interrupting(moment, ("callers.py", "contextlib.py")))
            with own.calling():
                pass
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        own.stop()
        callers.check_stopped()
        assert own.idle_seconds > 0
    assert moment > 8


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
