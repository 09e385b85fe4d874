"""`exact`, `converged` and `optimal` are claimed only where they hold, and draws are random."""

import functools
import json
import math
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec, marginal

import raybp
from raybp import tuning
from raybp.methods.map_search.shard import SearchShard

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

WEAK = np.log([[1.1, 1], [1, 1.1]])


def strong_chain_beside_a_loop(seed, joined):
    """Huge fields that nearly cancel, on a chain that is all but rigid. The loop is too weak to bias anything."""
    random = np.random.default_rng(seed)
    length, size = int(random.integers(3, 6)), int(random.choice([2, 3]))
    fields = random.choice([-300, -60, -30, 30, 70, 200], (length, size)) + random.normal(size=(length, size))
    factors = [([v], fields[v]) for v in range(length)]
    factors += [([v, v + 1], 1000 * np.eye(size)) for v in range(length - 1)]
    factors += [([length + i, length + (i + 1) % 3], WEAK) for i in range(3)]
    factors += [([length - 1, length], random.normal(size=(size, 2)) / 10)] * joined
    return Spec([size] * length + [2] * 3, factors), length


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6), joined=st.booleans())
def test_a_part_without_loops_is_right_once_converged(seed, joined):
    spec, length = strong_chain_beside_a_loop(seed, joined)
    schedule = ["synchronous", "sequential", "residual", "active-set", "random"][seed % 5]
    cluster = raybp.SimulatedCluster(2, seed=seed) if seed % 3 == 0 else None
    post = raybp.Engine(spec.build(), schedule=schedule, damping=0.5, cluster=cluster).marginals()
    assert post.converged
    for variable in range(length):
        assert_allclose(post.probabilities(variable), marginal(spec.log_joint(), [variable]), atol=1e-3)


def test_a_strong_chain_in_a_large_store_is_right_once_converged(tmp_path, monkeypatch):
    graph = raybp.FactorGraph()
    graph.add_variables(4)
    graph.add_factors([[0], [1], [2], [3]], log_tables=[[0, 300], [0, 30], [0, -60], [0, -60]])
    graph.add_factors([[0, 1], [1, 2], [2, 3]], log_tables=1000 * np.eye(2))
    raybp.save(graph, tmp_path / "m.raybp")
    monkeypatch.setattr("raybp.store.model.SMALL_NODES", -1)
    post = raybp.Engine(raybp.load(tmp_path / "m.raybp"), schedule="synchronous", damping=0.5).marginals()
    assert post.converged
    assert_allclose(post.probabilities([0, 1, 2, 3])[:, 1], 1)


def random_grid(offset):
    random, graph = np.random.default_rng(1), raybp.FactorGraph()
    x = graph.add_variables((9, 9))
    edges = np.r_[np.c_[x[:, :-1].ravel(), x[:, 1:].ravel()], np.c_[x[:-1].ravel(), x[1:].ravel()]]
    logs = random.normal(size=(len(edges), 2, 2))
    graph.add_factors(edges, log_tables=logs + offset)
    return graph, lambda states: logs[np.arange(len(edges)), states[edges[:, 0]], states[edges[:, 1]]].sum()


@pytest.mark.parametrize("offset", [1e10, -1e11])
def test_a_large_constant_in_the_tables_does_not_make_a_poor_assignment_optimal(offset):
    (plain, score), (shifted, _) = random_grid(0.0), random_grid(offset)
    best = raybp.Engine(shifted, method="join-graph").most_probable()
    assert best.optimal
    assert score(best.chosen) == pytest.approx(raybp.Engine(plain).most_probable().log_score, abs=1e-3)


def test_a_bound_below_the_score_is_an_error_and_not_a_gap_of_zero():
    search = SearchShard.search

    @functools.wraps(search)
    def too_low(shard, *arguments):
        found = yield from search(shard, *arguments)
        return found._replace(upper_bound=found.upper_bound - 1000)

    with (
        mock.patch.object(SearchShard, "search", too_low),
        pytest.raises(raybp.RunError, match="below the score"),
    ):
        raybp.Engine(random_grid(0.0)[0], method="join-graph").most_probable()


def all_pairs_attract(count=40, coupling=0.05):
    graph = raybp.FactorGraph()
    x = graph.add_variables(count)
    graph.add_factors(
        np.array(np.triu_indices(count, 1)).T, log_tables=coupling * np.array([[1, -1], [-1, 1]])
    )
    graph.add_factors(x[:, None], log_tables=[-0.002, 0.002])
    return graph


def test_a_probability_is_only_as_exact_as_log_z(monkeypatch):
    monkeypatch.setattr(tuning, "UNTIMED_SECONDS", 0.2)
    best = raybp.Engine(all_pairs_attract()).most_probable()
    both = best.with_probability()
    assert best.exact and both.optimal and not best.log_z.exact
    assert not both.exact and "probability is approximate" in both.note
    assert both.log_probability == best.log_score - best.log_z.value


def test_the_command_line_says_that_a_probability_is_approximate(tmp_path):
    raybp.save(all_pairs_attract(), tmp_path / "m.uai")
    words = [
        "-m",
        "raybp",
        "map",
        tmp_path / "m.uai",
        "--probability",
        "--format",
        "json",
        "--time-limit",
        "3",
    ]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert not json.loads(done.stdout)["exact"] and "probability is approximate" in done.stderr


class DoubledPotts(raybp.kinds.Potts):
    @classmethod
    def log_values(cls, parameters, states, shape):
        return 2 * super().log_values(parameters, states, shape)


class SoftParity(raybp.kinds.Parity):
    @classmethod
    def log_values(cls, parameters, states, shape):
        return np.maximum(super().log_values(parameters, states, shape), -2.0)


class FlatMessages(raybp.kinds.Potts):
    """Its messages say nothing, so that using the built-in ones instead would show."""

    @classmethod
    def log_messages(cls, parameters, log_cavities, maximise):
        return [np.zeros_like(cavity) for cavity in log_cavities]


@pytest.mark.parametrize("options", [{}, {"schedule": "synchronous"}, {"schedule": "residual"}])
@pytest.mark.parametrize(("kind", "arity", "log_odds"), [(DoubledPotts(1.0), 2, 2.0), (SoftParity(), 8, 2.0)])
def test_a_subclass_of_a_built_in_kind_follows_its_own_rule(kind, arity, log_odds, options):
    graph = raybp.FactorGraph()
    graph.add_factors(graph.add_variables(arity)[None], kind)
    post = raybp.Engine(graph, **options).marginals(evidence=dict.fromkeys(range(1, arity), 1))
    assert post[0][1] == pytest.approx(1 / (1 + math.exp(-log_odds)))


def test_a_subclass_of_a_built_in_kind_sends_its_own_messages():
    graph = raybp.FactorGraph()
    graph.add_factors(graph.add_variables(2)[None], FlatMessages(3.0))
    assert raybp.Engine(graph, schedule="synchronous").marginals(evidence={0: 1})[1][1] == 0.5


def test_samples_differ_from_call_to_call_and_a_seed_repeats_the_sequence():
    coins = raybp.FactorGraph()
    coins.add_variables(64)

    def draws(**options):
        engine = raybp.Engine(coins, **options)
        return [engine.sample(1).drawn.tobytes() for _ in range(5)]

    assert len({*draws(), *draws()}) == 10
    assert draws(seed=3) == draws(seed=3) and len({*draws(seed=3), *draws(seed=4)}) == 10
    engine = raybp.Engine(coins)
    assert (
        engine.sample(1, seed=3).drawn.tobytes()
        == engine.sample(1, seed=3).drawn.tobytes()
        == draws(seed=3)[0]
    )


def test_many_samples_are_the_same_however_they_are_drawn_in_steps(monkeypatch):
    engine = raybp.Engine(raybp.generate.ising(3))
    whole = engine.sample(100, seed=1).drawn
    monkeypatch.setattr(tuning, "SAMPLES_PER_STEP", 7)
    assert (engine.sample(100, seed=1).drawn == whole).all()


@pytest.mark.parametrize("schedule", ["synchronous", "residual"])
def test_do_on_every_root_leaves_their_child_with_one_row_of_its_table(schedule):
    net = raybp.BayesianNetwork()
    for name in "ABC":
        net.add_variable(name)
    net.add_table("A", [0.5, 0.5])
    net.add_table("B", [0.4, 0.6])
    net.add_table("C", [[[0.9, 0.1], [0.8, 0.2]], [[0.7, 0.3], [0.25, 0.75]]], ["A", "B"])
    engine = raybp.Engine(net, schedule=schedule)
    assert engine.marginals(do={"A": 1, "B": 1})["C"][1] == pytest.approx(0.75)
    assert engine.most_probable(do={"A": 0, "B": 1, "C": 1}).log_score == 0


def test_tracing_leaves_a_simulated_time_as_it_was():
    grid, network = raybp.generate.ising(30), raybp.SimulatedCluster(1, stragglers={0: 5})
    plain, traced = (
        raybp.Engine(grid, schedule="synchronous", cluster=network, trace=trace).marginals().stats.seconds
        for trace in (False, True)
    )
    assert traced == pytest.approx(plain, rel=0.01)
