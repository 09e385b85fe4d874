"""A GPU's kernels beside the CPU's, for each way that threads share the work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from on_gpu import IS_REAL, MARKS, ROUNDS, assert_as_on_the_cpu, ring
from oracle import Spec, random_spec, textbook_bp
from test_loopy_kernels import grouped_spec

import raybp
from raybp import kinds
from raybp._numba.gpu import device
from raybp.methods.loopy.backends.cuda import backend, hubs
from raybp.methods.sharding.shard import whole_graph

pytestmark = MARKS


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_odd_models_and_queries_match_the_cpu(task, either_kernel):
    answered = 0
    for seed in range(12 if IS_REAL else 24):
        spec, damping = random_spec(seed, strengths=(1.0, 1.0, 300.0)), [0.0, 0.4][seed % 2]
        answered += bool(
            assert_as_on_the_cpu(spec.build(), task, spec.query, seed, damping=damping, **ROUNDS)
        )
    assert answered > 8


@pytest.mark.parametrize("maximise", [False, True])
def test_many_states_zeros_and_strong_tables_match_the_textbook(maximise, either_kernel):
    compared = 0
    for seed in range(6):
        spec, damping = grouped_spec(seed), [0.0, 0.4][seed % 2]
        task = "most_probable" if maximise else "marginals"
        if result := assert_as_on_the_cpu(spec.build(), task, spec.query, seed, damping=damping, **ROUNDS):
            beliefs = np.concatenate(textbook_bp(spec, 3, damping, maximise)[0])
            assert_allclose(result.trace.rounds[-1].beliefs, beliefs, 1e-7, 1e-300, err_msg=str(seed))
            compared += 1
    assert compared > 3


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize(
    ("states", "arity", "kind"),
    [
        (5, 2, kinds.Potts(0.7)),
        (2, 2, kinds.Potts(np.linspace(-2, 2, 6))),
        (7, 2, kinds.TruncatedLinear(0.5, np.arange(1, 7))),
        (2, 4, kinds.Parity(np.arange(6) % 3 == 0)),
        (2, 3, kinds.Or()),
    ],
    ids=lambda each: type(each).__name__,
)
def test_kinds_match_the_cpu(states, arity, kind, task, either_kernel):
    graph = ring(15, states, steps=())
    graph.add_factors(2 * np.arange(6)[:, None] + np.array([0, 1, 3, 4])[:arity], kind)
    query = {"evidence": {2: 1}, "likelihood": {8: np.arange(states)}}
    assert assert_as_on_the_cpu(graph, task, query, damping=0.3, **ROUNDS | {"max_rounds": 6})


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_threads_share_a_hub(states, task, launched, monkeypatch):
    if not IS_REAL:  # Three levels for far fewer messages. A real kernel's constants are compiled in.
        monkeypatch.setattr(hubs, "SEGMENT", 3)
        monkeypatch.setattr(hubs, "FAN_IN", 2)
        monkeypatch.setattr(hubs, "FEW", 2)
        monkeypatch.setattr(device.gpu(), "_loaded", {})
    count = hubs.SEGMENT * hubs.FAN_IN**2 + 5
    random, graph = np.random.default_rng(1), ring(count + 2, states, steps=())
    logs = random.normal(0, 3 / count**0.5, (2, count, states, states))
    logs[0, 0, 0] = -np.inf
    for hub in range(2):
        graph.add_factors(np.c_[np.full(count, hub), np.arange(2, count + 2)], log_tables=logs[hub])
    # On either device, the log of a product of so many messages is rounded at about this size.
    within = max(1e-12, count * 1e-15)
    result = assert_as_on_the_cpu(graph, task, within=within, schedule="synchronous", max_rounds=40)
    assert result.converged
    assert len({items for name, items in launched if name == "multiply_hubs"}) == 3


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize("sizes", [[3] * 7, [5] * 5, [11] * 3, [2, 2, 3, 5, 1, 9]], ids=str)
def test_a_team_of_threads_shares_a_variable(sizes, task, warps, monkeypatch):
    warps(8)
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 3)
    random, scopes = np.random.default_rng(0), [[v, (v + 1) % len(sizes)] for v in range(len(sizes))]
    factors = [(scope, random.normal(0, 3, [sizes[v] for v in scope])) for scope in [*scopes, [1]]]
    model = Spec(sizes, factors).build()
    assert assert_as_on_the_cpu(model, task, {"evidence": {2: 1}}, schedule="synchronous", max_rounds=2)


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize("shape", [(2,) * 7, (13, 11), (3, 1, 12, 2, 2), (3, 4, 24)], ids=str)
def test_a_warp_shares_a_large_table(shape, maximise, warps):
    warps(4)
    random, scope = np.random.default_rng(0), list(range(len(shape)))
    tables = [random.normal(0, spread, shape) for spread in (1, 400)]  # The second needs logs.
    tables[0][random.random(shape) < 0.2] = -np.inf
    others = [([v], random.normal(size=shape[v])) for v in scope] + [([0, 1], random.normal(size=shape[:2]))]
    spec = Spec(list(shape), [*((scope, table) for table in tables), *others])
    task, options = "most_probable" if maximise else "marginals", ROUNDS | {"max_rounds": 2, "damping": 0.4}
    result = assert_as_on_the_cpu(spec.build(), task, **options)
    beliefs = np.concatenate(textbook_bp(spec, 2, 0.4, maximise)[0])
    assert_allclose(result.trace.rounds[-1].beliefs, beliefs, 1e-7, 1e-300)
    arrays = backend.CudaBackend(whole_graph(spec.build().freeze(), 1), maximise)._device.arrays
    assert arrays.work.sliced.size >= 2


def test_large_groups_get_their_own_kernel_and_it_is_sound_for_them(launched, monkeypatch):
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 10)
    graph = ring(12, 3)
    graph.add_factor([0, 1, 2], log_table=np.zeros((3, 3, 3)))
    engine = raybp.Engine(graph, device="cuda", **ROUNDS)
    engine.marginals(evidence={4: 1})
    work = engine._solver.shards.runner._shards[0].backend._device.work
    assert ("update_group", 24) in launched
    assert (work.listed.size, *device.gpu().read(work.retry_counts, np.ones(3, np.int64))) == (1, 0, 0, 0)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_a_large_graph_waits_for_the_general_kernel_neither_for_odd_factors_nor_for_logs(
    task, launched, monkeypatch
):
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 5)
    monkeypatch.setattr("raybp.tuning.LARGE_GPU_GRAPH", 2)
    graph, never_both = ring(8, 2, steps=(), seed=3), np.array([[0.0, 0.5], [0.3, -np.inf]])
    logs = np.random.default_rng(0).normal(0, 400, (8, 2, 2)) + never_both
    graph.add_factors(np.c_[np.arange(8), (np.arange(8) + 1) % 8], log_tables=logs)
    triples = np.random.default_rng(1).normal(0, 400, (2, 2, 2, 2)) + never_both
    graph.add_factors([[0, 2, 4], [1, 5, 7]], log_tables=triples)
    assert assert_as_on_the_cpu(graph, task, {"evidence": {2: 1}}, damping=0.5, **ROUNDS)
    assert {("update_group", 2), ("retry_group", 2), ("retry_group", 8)} <= set(launched)
    assert "update_listed" not in dict(launched)


@pytest.mark.parametrize(
    ("shape", "count", "sliced"), [((60, 60), 3, 3), ((60, 60), 20_000, 0), ((2, 5000), 3, 0)], ids=str
)
def test_tables_are_sliced_only_if_few_and_not_lopsided(shape, count, sliced):
    graph = raybp.FactorGraph()
    scopes = np.stack([graph.add_variables(count, states=size) for size in shape], axis=1)
    graph.add_factors(scopes, log_tables=np.zeros((1, *shape)))
    assert backend.CudaBackend(whole_graph(graph.freeze(), 1), False)._device.work.sliced.size == sliced


@pytest.mark.parametrize(("shape", "own_kernels", "sliced"), [((32, 32), 1, 1), ((3, 3), 2, 0)], ids=str)
def test_a_large_graph_gives_an_odd_table_a_kernel_unless_a_warp_shares_it(
    shape, own_kernels, sliced, monkeypatch
):
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", 2)
    graph = ring(100, 2, steps=(1,))
    graph.add_factor([graph.add_variables(1, states=n)[0] for n in shape], log_table=np.eye(*shape))
    arrays = backend.CudaBackend(whole_graph(graph.freeze(), 1), False)._device.arrays
    assert (len(arrays.own_kernels), arrays.work.sliced.size) == (own_kernels, sliced)
