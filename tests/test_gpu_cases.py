"""Tables of cases on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from on_gpu import MARKS, ROUNDS, ring
from oracle import Spec

import raybp
from raybp import kinds
from raybp.methods.loopy.backends.cuda import arrays, backend

pytestmark = MARKS


@pytest.mark.parametrize("task", ["batch_marginals", "batch_most_probable"])
def test_a_large_table_with_cases_and_an_intervention(task, warps, monkeypatch):
    warps(2)
    monkeypatch.setattr("raybp.tuning.MOST_ROWS_FOR_GPU_SLICE", 2)
    random, scopes = np.random.default_rng(0), [*([v] for v in range(7)), [*range(8)], [*range(1, 9)]]
    tables = [np.log(random.dirichlet([1, 1], [2] * (len(scope) - 1))) for scope in scopes]
    network = Spec([2] * 9, list(zip(scopes, tables, strict=True)), directed=True).build()
    engines = (raybp.Engine(network, device=name, **ROUNDS) for name in ("cpu", "cuda"))
    cpu, gpu = (getattr(engine, task)([{8: 1}, {8: 0, 2: 1}], do={7: 1}) for engine in engines)
    assert_allclose(*(each.to_pandas().select_dtypes("number") for each in (gpu, cpu)), 0, 1e-12)


@pytest.mark.parametrize("wanted", [None, [4, 1]])
def test_a_table_of_cases_runs_together(wanted, either_kernel, launched):
    graph, random = ring(6, 2, steps=(1,)), np.random.default_rng(0)
    graph.add_factor([0, 1, 2], kinds.Parity())
    graph.add_factors([[3, 5], [1, 4], [0, 4]], log_tables=[[[0, 0], [-600, -601]]] * 3)  # These need logs.
    cases = [{}, {0: 1}, {0: 1, 1: 0, 2: 0}, {3: 0, 2: 1}, {1: 1}]
    weights = ([4, 5], random.random((5, 2, 2)))
    engines = (raybp.Engine(graph, schedule="synchronous", device=name) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_marginals(cases, wanted, likelihoods=weights) for engine in engines)
    assert np.flatnonzero(gpu.log_z == -np.inf).tolist() == [2]
    assert_allclose(gpu.log_z, cpu.log_z, 1e-12)
    assert_allclose(
        gpu.to_pandas().select_dtypes("number"), cpu.to_pandas().select_dtypes("number"), 0, 1e-12
    )
    assert (gpu.converged, gpu.stats.device, gpu.stats.rounds) == (True, "cuda", cpu.stats.rounds)
    assert gpu.stats.residual == pytest.approx(cpu.stats.residual, abs=1e-12)
    assert sum(name == "visit_variables" for name, _ in launched) == 2


@pytest.mark.parametrize(
    "options", [ROUNDS | {"damping": 0.5}, {"schedule": "synchronous", "max_rounds": 20}]
)
def test_best_assignments_of_a_table_run_together(options, either_kernel, launched):
    graph, random = ring(7, 3, spread=1.5), np.random.default_rng(0)
    graph.add_factor([0, 1], log_table=np.where(np.eye(3), -np.inf, 0.0))
    graph.add_factor([2, 4, graph.add_variables(1, states=2)[0]], log_table=random.normal(size=(3, 3, 2)))
    cases = [{}, {0: 1}, {0: 1, 1: 1}, {3: 0, 2: 1, 7: 0}, {1: 1}]
    weights = ([4, 5], random.random((5, 2, 3)))
    engines = (raybp.Engine(graph, method="bp", device=name, **options) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_most_probable(cases, likelihoods=weights, evidence={6: 2}) for engine in engines)
    assert np.flatnonzero(gpu.log_score == -np.inf).tolist() == [2]
    assert_allclose(gpu.log_score, cpu.log_score, 1e-12)
    assert_array_equal(gpu.table, cpu.table)
    assert (gpu.converged, gpu.stats.device) == (cpu.converged, "cuda")
    assert sum(name == "score_states" for name, _ in launched) == 1


@pytest.mark.parametrize(
    "setting", [{}, {"MOST_GPU_DECODING_STEPS": 16}, {"MOST_GPU_SCORED_RANGE": 0}], ids=str
)
def test_ties_in_a_table_are_decoded_in_bulk_or_else_in_runs_of_their_own(setting, monkeypatch):
    for name, value in setting.items():
        monkeypatch.setattr(f"raybp.tuning.{name}", value)
    graph = raybp.FactorGraph()
    x = graph.add_variables(24, states=2)
    graph.add_factors(np.c_[x[:-1], x[1:]], log_tables=np.where(np.eye(2), -np.inf, 0.5)[None])
    engine = raybp.Engine(graph, device="cuda", schedule="synchronous")
    best = engine.batch_most_probable([{}, {23: 0}, {0: 0, 1: 0}])
    assert best.table.tolist() == [[0, 1] * 12, [1, 0] * 12, [-1] * 24]
    assert best.log_score == pytest.approx([11.5, 11.5, -np.inf])
    assert best.converged


@pytest.mark.parametrize("options", [ROUNDS, {"schedule": "synchronous"}])
def test_only_a_case_that_max_sum_cannot_answer_is_run_again(options, monkeypatch):
    """An odd ring of variables that must differ has no assignment, but its messages never show that."""
    graph = raybp.FactorGraph()
    x, switch = graph.add_variables(3, states=2), graph.add_variables(1, states=2)[0]
    differ_if_on = np.stack([np.zeros((2, 2)), np.where(np.eye(2), -np.inf, 0.0)])
    graph.add_factors(np.c_[np.full(3, switch), x, np.roll(x, 1)], log_tables=differ_if_on[None])
    begun, begin = [], backend.CudaBackend.begin
    monkeypatch.setattr(backend.CudaBackend, "begin", lambda *given: begun.append(1) or begin(*given))
    engines = (raybp.Engine(graph, device=name, **options) for name in ("cpu", "cuda"))
    cpu, gpu = (engine.batch_most_probable([{switch: 0}, {switch: 1}]) for engine in engines)
    assert (len(begun), gpu.converged) == (1, cpu.converged)
    assert gpu.errors == cpu.errors and "impossible" not in gpu.errors[1]
    assert gpu.table.tolist() == [[0] * 4, [-1] * 4]


def test_a_table_of_cases_keeps_the_limits(monkeypatch):
    with pytest.raises(raybp.TooLargeError, match="memory limit"):
        raybp.Engine(ring(400, 3), device="cuda", memory_limit=20_000).batch_marginals([{0: 1}, {}], [0])
    monkeypatch.setattr("raybp.tuning.GPU_WORK_PER_STEP", 1)
    engine = raybp.Engine(ring(4, 2), device="cuda", tolerance=0, max_rounds=10**7, time_limit=0.2)
    with pytest.raises(raybp.RunError, match="time limit"):
        engine.batch_marginals([{0: 1}, {}])


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_cases_of_an_empty_model(name):
    engine = raybp.Engine(raybp.FactorGraph(), schedule="synchronous", device=name)
    assert engine.batch_marginals([{}, {}]).log_z.tolist() == [0.0, 0.0]


def test_a_table_of_cases_repeats_bit_for_bit_after_a_larger_one(warps, monkeypatch):
    """On a card it takes hundreds of cases before threads are too few to share each table."""
    warps(2)
    monkeypatch.setattr(arrays.DeviceArrays, "_is_sliced", lambda self, *_: self._capacity < 3)
    engine, cases = raybp.Engine(ring(3, 12, steps=(1,)), device="cuda", **ROUNDS), [{0: s} for s in range(3)]
    first, _, again = (engine.batch_marginals(cases[:count]).table for count in (2, 3, 2))
    assert_array_equal(first, again)
