"""An engine's queries and options on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from on_gpu import IS_REAL, MARKS, ROUNDS, assert_as_on_the_cpu, ring
from oracle import Spec, marginal

import raybp
from raybp.methods.loopy.backends.cuda import backend

pytestmark = MARKS


def test_defaults_converge_repeat_and_leave_the_messages_on_the_device(monkeypatch):
    graph = ring(10, 3)
    expected = raybp.Engine(graph, schedule="synchronous", tolerance=1e-10).marginals(evidence={1: 2})
    monkeypatch.delattr(backend.CudaBackend, "host")
    engine = raybp.Engine(graph, device="cuda")
    first, _, again = (engine.marginals(evidence=seen) for seen in ({1: 2}, {3: 0}, {1: 2}))
    assert (first.converged, first.exact, first.stats.method) == (True, False, "bp")
    assert first.stats.schedule == "synchronous"
    assert_allclose(first.flat, expected.flat, atol=1e-5)
    assert_array_equal(first.flat, again.flat)


def test_results_with_a_hub_and_an_odd_factor_outlast_later_queries_and_their_engine():
    """On a card the graph fills many blocks, so that a race between them would show."""
    count, spokes = (400_000, 3000) if IS_REAL else (12, 6)
    graph = ring(count, 3)
    graph.add_factor([0, 1, 2], log_table=np.arange(27.0).reshape(3, 3, 3))
    graph.add_factors(np.c_[np.zeros(spokes, int), 5 + np.arange(spokes)], log_tables=np.eye(3)[None] / 100)
    queries = [{"evidence": {v: 1}} for v in range(3)]
    cpu, gpu = (raybp.Engine(graph, device=name, **ROUNDS) for name in ("cpu", "cuda"))
    expected, found = ([engine.marginals(**each).flat for each in queries] for engine in (cpu, gpu))
    best = gpu.most_probable()
    gpu.close()
    assert_allclose(found, expected, 0, 1e-12)
    score = cpu.log_z(evidence=dict(enumerate(best.chosen.tolist()))).value
    assert best.log_score == pytest.approx(score, rel=1e-10)


def test_strong_news_is_not_missed_under_damping():
    same = np.where(np.eye(2), 0.0, -np.inf)
    spec = Spec([2, 2], [([0], np.array([0.0, 100.0])), ([1], np.array([0.0, -60.0])), ([0, 1], same)])
    post = raybp.Engine(spec.build(), device="cuda", damping=0.5).marginals()
    assert post.converged
    assert_allclose(post.flat[2:], marginal(spec.log_joint(), [1]), atol=1e-6)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize("states", [2, 3])
def test_shards_exchange_only_their_boundary(states, task, monkeypatch):
    monkeypatch.delattr(backend.CudaBackend, "host")
    options = {"schedule": "synchronous", "tolerance": 1e-3, "cluster": raybp.SimulatedCluster(3)}
    assert assert_as_on_the_cpu(ring(12, states), task, {"evidence": {5: 0}}, **options).converged


def test_a_score_keeps_its_digits_beside_a_huge_entry():
    spec = Spec([2, 2], [([0, 1], np.array([[1e15, 0.1], [0.2, 0.2]]))])
    best = raybp.Engine(spec.build(), device="cuda").most_probable(evidence={0: 1})
    assert best.log_score == pytest.approx(0.2, abs=1e-15)


def test_a_checkpoint_moves_between_devices(tmp_path, every_round):
    graph, options = ring(8, 3), ROUNDS | {"max_rounds": 9, "damping": 0.5}
    for name, stop in (("cuda", 3), ("cpu", 6), ("cuda", 99)):
        seen = []
        watch = lambda progress, seen=seen, stop=stop: seen.append(progress.rounds) or progress.rounds >= stop  # noqa: E731
        post = raybp.Engine(graph, device=name, checkpoint=tmp_path, callback=watch, **options).marginals()
    assert seen[0] == 7
    assert_allclose(post.flat, raybp.Engine(graph, **options).marginals().flat, 0, 1e-12)


def test_factor_beliefs_kept_messages_and_warm_starts(tmp_path):
    graph = ring(8, 3)
    cpu, gpu = (raybp.Engine(graph, schedule="synchronous", device=name) for name in ("cpu", "cuda"))
    assert_allclose(gpu.factor_beliefs()[9].table, cpu.factor_beliefs()[9].table, 0, 1e-12)
    cold = gpu.marginals(output=tmp_path / "out", keep_messages=True)
    assert raybp.Engine(graph, device="cuda", warm_start=tmp_path / "out").marginals().stats.rounds == 1
    warm = raybp.Engine(graph, device="cuda", warm_start=True)
    assert [warm.marginals().stats.rounds for _ in range(2)] == [cold.stats.rounds, 1]


@pytest.mark.parametrize("most_steps", [1024, 16])
def test_ties_along_a_long_path_are_decoded_consistently(most_steps, monkeypatch):
    """Each variable alone would take state 0, but neighbours must differ. Past so many steps the host takes over."""
    monkeypatch.setattr("raybp.tuning.MOST_GPU_DECODING_STEPS", most_steps)
    if most_steps > 40:
        monkeypatch.delattr(backend.CudaBackend, "host")
    graph = raybp.FactorGraph()
    x = graph.add_variables(40, states=2)
    graph.add_factors(np.c_[x[:-1], x[1:]], log_tables=np.where(np.eye(2), -np.inf, 0.5)[None])
    best = raybp.Engine(graph, device="cuda").most_probable()
    assert best.states(x).tolist() == [0, 1] * 20
    assert best.log_score == pytest.approx(19.5)


def test_many_rounds_go_in_sets(launched):
    assert_as_on_the_cpu(graph := ring(5, 2, spread=2), "marginals", damping=0.9, **ROUNDS)
    for options in ({"tolerance": 0, "max_rounds": 37}, {"tolerance": 1e-3}):
        cpu, gpu = (
            raybp.Engine(graph, schedule="synchronous", damping=0.8, device=name, **options).marginals()
            for name in ("cpu", "cuda")
        )
        assert gpu.stats.rounds == cpu.stats.rounds > 32
        assert_allclose(gpu.flat, cpu.flat, 0, 1e-12)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_a_store_in_parts_runs_on_gpus(task, tmp_path, monkeypatch):
    raybp.save(ring(12, 3), tmp_path / "model.raybp", parts=3)
    monkeypatch.setattr(raybp.StoredModel, "is_small", False)
    options = {"cluster": raybp.SimulatedCluster(2), **ROUNDS}
    engines = (
        raybp.Engine(raybp.load(tmp_path / "model.raybp"), device=name, **options) for name in ("cpu", "cuda")
    )
    cpu, gpu = (
        getattr(engine, task)(evidence={1: 0}).to_pandas().select_dtypes("number") for engine in engines
    )
    assert_allclose(gpu, cpu, 0, 1e-12)


def test_one_engine_changes_its_query_its_task_and_its_tables():
    def network(seed):
        random, sizes = np.random.default_rng(seed), [2, 3, 2, 3]
        scopes = [[0], [0, 1], [0, 2], [1, 2, 3]]
        tables = [np.log(random.dirichlet([1] * sizes[s[-1]], [sizes[v] for v in s[:-1]])) for s in scopes]
        return Spec(sizes, list(zip(scopes, tables, strict=True)), directed=True).build()

    engines = [raybp.Engine(network(0), schedule="synchronous", device=name) for name in ("cpu", "cuda")]
    for seed, query in enumerate([{}, {"do": {1: 2}}, {"do": {0: 1}, "evidence": {3: 0}}, {}]):
        for engine in engines if seed == 2 else ():
            engine.set_model(network(seed))
        cpu, gpu = (engine.marginals(**query) for engine in engines)
        assert_allclose([*gpu.flat, gpu.log_z], [*cpu.flat, cpu.log_z], 0, 1e-12)
    cpu, gpu = (engine.most_probable(do={1: 0}).log_score for engine in engines)
    assert gpu == pytest.approx(cpu, abs=1e-12)
