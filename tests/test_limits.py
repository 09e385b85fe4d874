"""One time limit and one memory limit cover a whole call."""

import contextlib
import time
import tracemalloc

import numpy as np
import pytest

import raybp
from raybp import kinds

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

MIB = 2**20


def grid_network(side):
    random, net = np.random.default_rng(0), raybp.BayesianNetwork()
    for i, j in np.ndindex(side, side):
        parents = [(a, b) for a, b in ((i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        net.add_variable((i, j), 2)
        net.add_table((i, j), random.dirichlet([1, 1], (2,) * len(parents)), parents)
    return net


@pytest.mark.parametrize(
    "ask",
    [
        lambda engine: engine.marginals(),
        lambda engine: engine.effect((28, 28), (29, 29)),
        lambda engine: engine.batch_marginals([{(29, 29): i % 2} for i in range(5)]),
    ],
    ids=["marginals", "effect", "cases"],
)
def test_the_queries_inside_a_call_share_its_time(ask):
    """The simulated clock makes this exact, however busy the machine is."""
    slow = raybp.SimulatedCluster(2, update_time=1e-6, latency=1e-5, envelope_time=1e-6)
    engine = raybp.Engine(
        grid_network(30), schedule="synchronous", tolerance=0, max_rounds=10**6, time_limit=0.5, cluster=slow
    )
    assert 0.4 < ask(engine).stats.seconds < 0.6


def long_kind(arity):
    graph = raybp.FactorGraph()
    x = graph.add_variables(arity)
    graph.add_factors(x[None], kinds.ExactlyOne())
    graph.add_factors(x[None, :3], kinds.Or())
    graph.add_factors(x[:, None], log_tables=np.random.default_rng(0).normal(size=(arity, 2)))
    return graph


def random_graph(count):
    random, graph = np.random.default_rng(0), raybp.FactorGraph()
    graph.add_variables(count)
    ends = random.integers(count, size=(5 * count, 2))
    graph.add_factors(ends[ends[:, 0] != ends[:, 1]], [[1.1, 1], [1, 1.2]])
    return graph


def knapsack(causes):
    graph, strengths = raybp.FactorGraph(), np.random.default_rng(0).uniform(0.001, 0.02, causes)
    x = graph.add_variables(causes + 1)
    graph.add_factors(x[None], kinds.NoisyOr(strengths, 1e-4))
    graph.add_factors(x[:-1, None], log_tables=np.c_[np.zeros(causes), 3 * np.log1p(-strengths)])
    return graph


# Each takes a size, and would run for minutes at the larger one if it never looked at the clock.
ENDLESS = {
    "k best": (lambda n, **o: raybp.Engine(raybp.generate.ising(7), **o).k_best(n), 2, 10**7),
    "samples": (lambda n, **o: raybp.Engine(raybp.generate.ising(14), **o).sample(n), 2, 10**6),
    "a long kind": (
        lambda n, **o: raybp.Engine(long_kind(n), schedule="residual", **o).marginals(),
        9,
        50_000,
    ),
    "the search for an order": (lambda n, **o: raybp.Engine(random_graph(n), **o).marginals(), 300, 15_000),
    "cheap cases": (
        lambda n, **o: list(raybp.Engine(grid_network(3), **o).stream_marginals([{(0, 0): 1}] * n)),
        2,
        10**7,
    ),
    "mean field": (
        lambda n, **o: raybp.Engine(bare(n, 2, ([range(n)], kinds.Or())), method="mean-field", **o).log_z(),
        3,
        22,
    ),
    "a knapsack": (
        lambda n, **o: raybp.Engine(knapsack(n), schedule="synchronous", **o).most_probable(evidence={n: 1}),
        5,
        100,
    ),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_no_phase_ignores_the_clock(name):
    ask, small, large = ENDLESS[name]
    for size in (small, large):  # The first compiles the kernels.
        start = time.thread_time()
        with contextlib.suppress(raybp.RunError, raybp.TooLargeError):
            ask(size, time_limit=0.3, threads=1)
    assert time.thread_time() - start < 5


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bare(variables, states, *factors):
    graph = raybp.FactorGraph()
    graph.add_variables(variables, states)
    for scopes, kind in factors:
        graph.add_factors(scopes, kind)
    return graph


HUNGRY = {
    "many states": (lambda: bare(48, 2**18), lambda e: e.marginals()),
    "a plan for wide kinds": (
        lambda: bare(3, 4000, ([[0, 1], [1, 2]], kinds.Potts(1.0))),
        lambda e: e.plan(),
    ),
    "beliefs of a long kind": (
        lambda: bare(40, 2, ([range(40)], kinds.Parity())),
        lambda e: e.factor_beliefs(),
    ),
    "a joint of 19": (lambda: raybp.generate.ising(8), lambda e: e.joint(range(19))),
    "a joint of 20": (lambda: raybp.generate.ising(8), lambda e: e.joint(range(20))),
    "a joint of 21": (lambda: raybp.generate.ising(8), lambda e: e.joint(range(21))),
    "factor beliefs": (lambda: raybp.generate.ising(280), lambda e: e.factor_beliefs()),
    "a sliced joint": (lambda: raybp.generate.ising(17), lambda e: e.joint(range(18))),
    "samples": (lambda: raybp.generate.ising(8), lambda e: e.sample(10**6)),
    "k best": (lambda: raybp.generate.ising(8), lambda e: e.k_best(10**6)),
    "cases": (lambda: raybp.generate.ising(8), lambda e: e.batch_marginals([{0: 1}] * 50_000)),
}


@pytest.mark.parametrize("name", HUNGRY)
def test_a_query_keeps_to_its_memory_or_is_refused(name):
    build, ask = HUNGRY[name]
    engine = raybp.Engine(build(), memory_limit=32 * MIB)

    def work():
        with contextlib.suppress(raybp.TooLargeError):
            ask(engine)

    work()  # Compiles the kernels.
    engine.close()
    assert peak_of(work) < 1.25 * 32 * MIB


@pytest.mark.parametrize("task", ["marginals", "map"])
@pytest.mark.parametrize(
    "options", [{"schedule": "synchronous"}, {"schedule": "active-set"}, {"schedule": "residual"}]
)
@pytest.mark.parametrize("states", [2, 5])
def test_the_plan_of_a_loopy_run_is_near_the_memory_that_it_takes(states, options, task):
    engine = raybp.Engine(raybp.generate.potts(150, states), max_rounds=2, threads=1, **options)
    ask = engine.marginals if task == "marginals" else engine.most_probable
    ask()
    engine.close()
    assert 0.5 < peak_of(ask) / engine.plan(task=task).memory < 1.25
