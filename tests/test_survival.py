"""Engines and results come through pickling, forks, Ctrl-C, a close from another thread and a broken cache."""

import copy
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import raybp
from raybp._numba import cache, compat
from raybp.graph import triangulation
from raybp.runtime.shard import Shard

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

CLINIC = Path(__file__).parents[1] / "examples" / "clinic.bif"


@pytest.fixture(params=["memory", "small store", "large store"])
def model(request, tmp_path, monkeypatch):
    net = raybp.load(CLINIC)
    if request.param == "memory":
        return net
    raybp.save(net, tmp_path / "m.raybp", parts=2)
    if request.param == "large store":
        monkeypatch.setattr("raybp.store.model.SMALL_NODES", -1)
    return raybp.load(tmp_path / "m.raybp")


def answers(engine):
    seen = {"evidence": {"Cough": "yes"}}
    return [
        engine.marginals(**seen),
        engine.most_probable(**seen),
        engine.log_z(**seen),
        engine.factor_beliefs(**seen),
    ]


def contents(results):
    return [list(result.rows()) for result in results] + [results[1].log_probability]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_copies_of_engines_and_results_answer_alike_after_the_original_has_gone(model, clone):
    engine = raybp.Engine(model, cluster=raybp.SimulatedCluster(1))
    results = answers(engine)
    other, copies, expected = clone(engine), [clone(result) for result in results], contents(answers(engine))
    engine.close()
    del engine, results
    assert contents(answers(other)) == expected
    # A copied result finds log Z in this process, whose tree may round it differently.
    assert contents(copies) == [*expected[:-1], contents(answers(raybp.Engine(model)))[-1]]


def test_engines_go_to_a_process_pool_and_results_come_back(model):
    engine = raybp.Engine(model)
    own = answers(engine)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (theirs,) = pool.map(answers, [engine])
    assert contents(theirs) == contents(own)


def test_copies_of_an_engine_with_no_seed_draw_different_samples():
    engine = raybp.Engine(raybp.load(CLINIC))
    assert len({copy.deepcopy(engine).sample(50).drawn.tobytes() for _ in range(3)}) == 3


def test_closing_from_another_thread_ends_the_query_and_the_next_one_works():
    def close_once(progress):
        if progress.rounds == 3 and not closers:
            closers.append(threading.Thread(target=engine.close))
            closers[0].start()
            closers[0].join()

    closers, grid = [], raybp.generate.ising(8, spread=0.3)
    engine = raybp.Engine(grid, schedule="synchronous", callback=close_once)
    with pytest.raises(raybp.RunError, match="closed during the query"):
        engine.marginals()
    assert engine.marginals().converged


def test_numpy_numbers_are_taken_at_their_value():
    options = {"schedule": "synchronous", "tolerance": np.float32(0), "max_rounds": np.int16(1000)}
    assert raybp.Engine(raybp.generate.ising(4), **options).log_z().stats.rounds == 1000


INTERRUPTED = """
import random, signal, sys, warnings
import numpy as np
import raybp

warnings.simplefilter("ignore")
signal.signal(signal.SIGALRM, signal.default_int_handler)
grid, net = raybp.generate.ising(9, spread=0.3), raybp.load(sys.argv[1])
exact, cases = raybp.Engine(grid), raybp.Engine(net)
queries = [
    lambda s: exact.marginals(evidence={0: s}).flat,
    lambda s: exact.most_probable(evidence={0: s}).chosen,
    lambda s: exact.sample(50, seed=1, evidence={0: s}).drawn,
    lambda s: exact.k_best(3, evidence={0: s})[2].chosen,
    lambda s: exact.joint([3, 70], evidence={0: s}).table,
    lambda s: cases.batch_marginals([{"Cough": ["yes", "no"][s]}] * 200).table,
    lambda s: list(cases.effect("Antiviral", "Recovery").doing["yes"].values()),
]
for model, options in [
    (grid, {"schedule": "residual"}),
    (grid, {"method": "join-graph"}),
    (grid, {"method": "mean-field"}),
    (raybp.generate.ising(170, spread=0.1), {"schedule": "synchronous", "threads": 2}),
]:
    queries.append(lambda s, engine=raybp.Engine(model, **options): engine.marginals(evidence={0: s}).flat)
moments = random.Random(0)
for query in queries:
    expected = [query(0), query(1)]
    for _ in range(12):
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, 8e-3))
            while True:
                query(0), query(1)
        except KeyboardInterrupt:
            state = moments.randrange(2)
            np.testing.assert_allclose(query(state), expected[state], atol=1e-12)
"""


def test_every_kind_of_query_can_be_interrupted_at_any_moment_and_then_asked_again():
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, CLINIC], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr


def test_an_interrupt_on_the_way_out_of_a_query_leaves_the_engine_free():
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "__exit__" and frame.f_back.f_code.co_name == "log_z":
            raise KeyboardInterrupt

    engine, tracer = raybp.Engine(raybp.load(CLINIC)), sys.gettrace()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps the last traceback.
            engine.log_z()
    finally:
        sys.settrace(tracer)
    assert engine.log_z().value == pytest.approx(0) and kept.traceback
    del kept
    assert raybp.limits.current_limits().memory == np.inf


@pytest.mark.parametrize("cluster", [None, raybp.SimulatedCluster(2)], ids=["local", "simulated"])
def test_an_interrupted_command_is_not_left_to_the_collector(cluster, monkeypatch):
    """A Ctrl-C that landed while the collector closed it would be lost."""

    def step(shard):
        if commands and commands[-1]() and commands[-1]().gi_suspended:
            raise KeyboardInterrupt
        commands.append(weakref.ref(shard._job))
        return plain_step(shard)

    commands, plain_step = [], Shard.step
    engine = raybp.Engine(raybp.generate.ising(9, spread=0.3), schedule="residual", cluster=cluster)
    monkeypatch.setattr(Shard, "step", step)
    with pytest.raises(KeyboardInterrupt):
        engine.marginals()
    assert not any(command() for command in commands)


ONE_KERNEL = """
import numpy as np
from raybp.graph.incidence import positions_by_key
print(positions_by_key(np.array([1, 0, 1], np.int32), 2)[1].tolist())
"""


def run_a_kernel(first="", **environment):
    done = subprocess.run(
        [sys.executable, "-c", first + ONE_KERNEL],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[1, 0, 2]\n", done.stderr


def test_a_damaged_kernel_cache_is_replaced(tmp_path):
    run_a_kernel(NUMBA_CACHE_DIR=str(tmp_path))
    (cached,) = (path for path in tmp_path.rglob("*") if path.is_file())
    content = cached.read_bytes()
    damaged = content[:2000] + bytes(500) + content[2500:]
    cached.write_bytes(damaged)
    run_a_kernel(NUMBA_CACHE_DIR=str(tmp_path))
    assert cached.read_bytes() != damaged


def test_the_copy_of_raybp_that_a_job_brings_uses_the_kernels_of_a_node_or_leaves_its_own(tmp_path):
    def run_from(*folders, **environment):
        path = os.pathsep.join(str(tmp_path / folder) for folder in folders)
        settings = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "user"), "PYTHONSAFEPATH": "1"}
        run_a_kernel(hide_the_checkout, PYTHONPATH=path, **settings, **environment)
        return {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.kernel")}

    hide_the_checkout = f"""import os, sys
sys.path[:] = [p for p in sys.path if p.startswith({str(tmp_path)!r}) or not os.path.isdir(p + "/raybp")]"""
    for folder in ("installed", "sent"):
        shutil.copytree(
            Path(raybp.__file__).parent, tmp_path / folder / "raybp", ignore=lambda *_: ["__pycache__"]
        )
    assert run_from("installed") == run_from("sent", "installed", RAYBP_SENT="1") == {"installed"}
    assert run_from("sent", RAYBP_SENT="1") == {"installed", "user"}


def test_loading_a_cached_kernel_imports_nothing_that_only_compiling_needs(tmp_path):
    code = f"{ONE_KERNEL}\nprint('numba' in __import__('sys').modules)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for cold in (True, False):
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert printed == f"[1, 0, 2]\n{cold}\n"


def test_processes_that_need_a_kernel_at_once_compile_it_once(tmp_path):
    code = f"""
from raybp._numba import compat
import raybp.graph.incidence
compile_kernel = compat.compile_kernel
def slowly(*arguments):
    print("compiled", end=" ")
    __import__("time").sleep(1)
    return compile_kernel(*arguments)
compat.compile_kernel = slowly
print(flush=True)
input()
{ONE_KERNEL}"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) for _ in range(2)]
    assert all(each.stdout.readline() for each in processes)
    for each in processes:
        print(file=each.stdin, flush=True)
    assert sorted(each.communicate()[0] for each in processes) == ["[1, 0, 2]\n", "compiled [1, 0, 2]\n"]


def test_the_command_line_says_that_it_is_compiling_and_a_time_limit_leaves_that_out(tmp_path):
    code = f"""
import raybp.cli.console as console, raybp.limits as limits, raybp.threads as threads
compiling = limits.Compiling()
with console.progress_line(), limits.limited(limits.Limits(1, float, compiling)):
    threads.on_threads(lambda thread: thread and exec({ONE_KERNEL!r}), 2)
print(compiling.seconds > 0)"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for cold in (True, False):
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        assert done.stderr.count("Compiling kernels") == cold and done.stdout.endswith(f"{cold}\n"), (
            done.stderr
        )


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    run_a_kernel(NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"))


def test_machines_of_different_types_keep_their_own_code_in_one_cache(tmp_path):
    for processor in ({}, {"NUMBA_CPU_NAME": "generic"}, {}):
        run_a_kernel(NUMBA_CACHE_DIR=str(tmp_path), **processor)
    assert len(list(tmp_path.rglob("*.kernel"))) == 2


def test_a_kernel_is_compiled_again_when_any_module_that_it_imports_changes(tmp_path, monkeypatch):
    def digest():
        cache.source_digest.cache_clear()
        cache._read_source.cache_clear()
        return cache.source_digest("raybp.methods.loopy.kernels.priorities")

    shutil.copytree(
        Path(raybp.__file__).parent, tmp_path / "raybp", ignore=shutil.ignore_patterns("__pycache__")
    )
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_ROOT", tmp_path)
        digests = [digest()]
        for changed in (
            "engine.py",
            "methods/loopy/kernels/kinds.py",
            "_numba/elementary.py",
            "_numba/entry.py",
        ):
            with (tmp_path / "raybp" / changed).open("a") as file:
                file.write("# changed\n")
            digests.append(digest())
    assert digest() == digests[0] == digests[1] and len(set(digests)) == 4


def test_a_kernel_refuses_arguments_of_other_types():
    ones, ids, starts = np.ones(1), np.zeros(1, np.int32), np.zeros(2, np.int64)
    graph, rule = triangulation.new_graph(ones, 4), triangulation.Rule(ones, ids, ones, ones, 0.0, 0.0)
    rest = starts[:1], ids[:0], 9.0, 99, ids.copy(), starts.copy()
    for each in (graph, graph, pickle.loads(pickle.dumps(graph))):
        assert triangulation.eliminate(each, rule, *rest, ids.copy()) == triangulation.DONE
    frozen = ids.copy()
    frozen.flags.writeable = False
    for last in (
        ids.view(np.float32),
        starts,
        ids[None],
        np.zeros(4, np.int32)[::2],
        ids.astype(">i4"),
        frozen,
        [0],
    ):
        with pytest.raises(TypeError, match=r"eliminate\[\d+\] must be array\(int32"):
            triangulation.eliminate(graph, rule, *rest, last)
    for wrong, message in (
        ((graph._replace(fill=starts), rule, *rest), r"\[fill\] must be array"),
        ((graph, rule[:-1], *rest), "needs 6 values"),
        ((graph, None, *rest), "needs 6 values"),
        ((graph, rule, *rest[:3], 1.5, *rest[4:]), "must be int64"),
        ((graph, rule), "eliminate needs 9 values"),
    ):
        with pytest.raises(TypeError, match=message):
            triangulation.eliminate(*wrong, ids.copy())


def test_numba_still_has_the_private_hooks_and_one_that_lacks_them_is_refused():
    assert all(map(callable, compat.HOOKS))
    code = "import numba.core.codegen as c; del c.CPUCodeLibrary._optimize_final_module; import raybp._numba.compat"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RunError: raybp cannot compile its kernels with numba" in done.stderr
