"""What a GPU refuses, and the memory that it takes."""

import gc
import weakref

import numpy as np
import pytest
from on_gpu import MARKS, ROUNDS, ring
from test_kinds import Count

import raybp
from raybp._numba.gpu import device
from raybp.methods.loopy.backends.cuda import backend
from raybp.methods.sharding.shard import whole_graph

pytestmark = MARKS


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schedule": "residual"}, "the schedule residual"),
        ({"schedule": "dataflow"}, "the schedule dataflow"),
        ({"method": "junction-tree"}, "the method junction-tree"),
        ({"method": "mean-field"}, "the method mean-field"),
        ({"order": [0]}, "an elimination order"),
        ({"actor_per_node": True, "cluster": raybp.SimulatedCluster(2)}, "an actor per node"),
    ],
)
def test_options_that_a_gpu_does_not_run_are_refused(options, named):
    with pytest.raises(raybp.DeviceError, match=named):
        raybp.Engine(ring(4, 2), device="cuda", **options)


def test_another_name_for_the_device_points_to_the_right_one():
    with pytest.raises(raybp.UnknownNameError, match="Use 'cuda'"):
        raybp.Engine(ring(4, 2), device="gpu")


def test_queries_kinds_and_sizes_that_a_gpu_does_not_run_are_refused_before_any_work(launched, monkeypatch):
    graph = ring(6, 3)
    engine = raybp.Engine(graph, device="cuda")
    for query in (
        lambda: engine.sample(3),
        lambda: engine.joint([0, 3]),
        lambda: engine.most_probable([0, 3]),
    ):
        with pytest.raises(raybp.DeviceError, match="exact method"):
            query()
    monkeypatch.setattr(device.gpu(), "free_memory", lambda: 1024)
    for query in (engine.marginals, lambda: engine.batch_marginals([{}, {0: 1}])):
        with pytest.raises(raybp.TooLargeError, match=r"on each GPU.*1 KiB free"):
            query()
    assert not engine.plan().fits
    graph.add_factor([0, 1, 2], Count(0.5))
    with pytest.raises(raybp.DeviceError, match="the kind Count"):
        raybp.Engine(graph, device="cuda").marginals()
    assert not launched
    monkeypatch.undo()
    assert engine.marginals().converged


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize(
    ("count", "states", "degree"), [(20_000, 2, 4), (20_000, 5, 4), (4, 500, 4), (200, 16, 18), (3, 200, 2)]
)
def test_a_plan_bounds_the_memory_that_a_query_takes(count, states, degree, maximise, monkeypatch):
    monkeypatch.setattr("raybp.tuning.GPU_SCRATCH_BYTES", 2**14)
    monkeypatch.setattr("raybp.tuning.MOST_ROWS_IN_GPU_THREAD", 20)
    monkeypatch.setattr(type(device.gpu()), "launch", lambda *_: None)
    graph, x = ring(count, states, steps=()), np.arange(count)
    pairs = np.concatenate([np.c_[x, np.roll(x, 1 + step)] for step in range(degree // 2)])
    graph.add_factors(pairs, log_tables=np.eye(states)[None])
    engine, arrays, empty = raybp.Engine(graph, device="cuda"), [], type(device.gpu()).empty
    plan = engine.plan()
    monkeypatch.setattr(
        type(device.gpu()), "empty", lambda *given: arrays.append(empty(*given)) or arrays[-1]
    )
    backend.CudaBackend(whole_graph(engine._solver.source.model, 1), maximise)
    taken = sum(each.nbytes for each in arrays)
    assert taken <= plan.device_memory < 2 * taken
    assert "per GPU" in str(plan)


def test_closing_an_engine_frees_the_device_at_once():
    gc.disable()
    try:
        with raybp.Engine(ring(4, 2), device="cuda", **ROUNDS) as engine:
            engine.marginals()
            tables = weakref.ref(engine._solver.shards.runner._shards[0].backend._device.arrays.graph.tables)
        assert tables() is None
    finally:
        gc.enable()
