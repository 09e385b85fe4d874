import itertools
import math

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from raybp import generate
from raybp.errors import InputError

FAMILIES = [generate.ising, generate.potts, generate.tree, generate.ldpc, generate.power_law]


def scopes(model, arity):
    return [factor.scope for factor in model.factors() if len(factor.scope) == arity]


def log_tables(model, arity):
    return np.array([factor.log_table for factor in model.factors() if len(factor.scope) == arity])


def log_weight(model, states):
    return sum(f.log_table[tuple(states[v] for v in f.scope)] for f in model.factors())


def contents(model):
    return [(factor.scope, factor.log_table.tolist()) for factor in model.factors()]


def test_grid_edges_go_site_by_site_right_then_down():
    assert scopes(generate.ising(2), 2) == [(0, 1), (0, 2), (1, 3), (2, 3)]
    assert scopes(generate.potts(3, torus=True), 2)[:6] == [(0, 1), (0, 3), (1, 2), (1, 4), (2, 0), (2, 5)]
    assert scopes(generate.ising(1), 2) == []


@pytest.mark.parametrize("torus", [False, True])
def test_grids_join_exactly_the_neighbours(torus):
    expected = [sorted((5 * a + b, 5 * c + d)) for (a, b), (c, d) in nx.grid_2d_graph(5, 5, torus).edges]
    assert sorted(map(sorted, scopes(generate.ising(5, torus=torus), 2))) == sorted(expected)


def test_uniform_grids_follow_their_formulas():
    edges = [(0, 1), (0, 2), (1, 3), (2, 3)]
    ising = generate.ising(2, coupling=0.3, field=-0.7)
    for states in itertools.product(range(2), repeat=4):
        spins = [2 * state - 1 for state in states]
        expected = 0.3 * sum(spins[a] * spins[b] for a, b in edges) - 0.7 * sum(spins)
        assert log_weight(ising, states) == pytest.approx(expected)
    potts = generate.potts(2, 3, coupling=0.3, field=-0.7)
    for states in itertools.product(range(3), repeat=4):
        expected = 0.3 * sum(states[a] == states[b] for a, b in edges) - 0.7 * states.count(0)
        assert log_weight(potts, states) == pytest.approx(expected)


def test_given_strengths_share_one_table():
    assert [len(group.values) for group in generate.ising(60, coupling=1, field=0).freeze().groups] == [1, 1]


def test_drawn_strengths_fill_their_own_ranges():
    model = generate.ising(20, spread=3, field_spread=0.5)
    unary, pairwise = log_tables(model, 1), log_tables(model, 2)
    assert_allclose([unary[:, 1].min(), unary[:, 1].max()], [-0.5, 0.5], rtol=0.05)
    assert_allclose([pairwise[:, 0, 0].min(), pairwise[:, 0, 0].max()], [-3, 3], rtol=0.05)
    assert_allclose(unary[:, 0], -unary[:, 1])
    assert_allclose(pairwise, pairwise[:, :1, :1] * [[1, -1], [-1, 1]])


@pytest.mark.parametrize("size", [1, 2, 50])
def test_a_tree_is_a_tree(size):
    model = generate.tree(size, 3)
    graph = nx.empty_graph(size, nx.MultiGraph)
    graph.add_edges_from(scopes(model, 2))
    assert nx.is_tree(graph)
    assert model.cardinalities.tolist() == [3] * size


@pytest.mark.parametrize("size", [6, 8, 10, 2000])
def test_codes_are_regular_with_even_parity_checks(size):
    model = generate.ldpc(size)
    checks = scopes(model, 6)
    assert [len(set(check)) for check in checks] == [6] * (size // 2)
    assert np.bincount(np.ravel(checks)).tolist() == [3] * size
    parity = list(model.factors())[-1].table
    assert all(parity[bits] == (sum(bits) % 2 == 0) for bits in np.ndindex(parity.shape))


def test_the_channel_flips_its_share_of_bits():
    likelihoods = np.exp(log_tables(generate.ldpc(4000, flip=0.1), 1))
    assert_allclose(np.sort(likelihoods), [[0.1, 0.9]] * 4000)
    assert likelihoods.argmax(axis=1).mean() == pytest.approx(0.1, abs=0.015)


def test_power_law_graphs_are_simple_and_have_hubs():
    edges = scopes(generate.power_law(3000, degree=6), 2)
    assert len({frozenset(edge) for edge in edges if edge[0] != edge[1]}) == len(edges)
    degrees = np.bincount(np.ravel(edges), minlength=3000)
    assert 5.5 < degrees.mean() <= 6
    assert degrees.max() > 30 * degrees.mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_seed_decides_the_model(family):
    assert contents(family(10, seed=1)) == contents(family(10, seed=1)) != contents(family(10, seed=2))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [0, -4, 8.0, "8", True, 10**12, pytest.param(10**400, id="huge")])
def test_bad_sizes_are_refused(family, size):
    with pytest.raises(InputError, match="size"):
        family(size)


@pytest.mark.parametrize(
    ("family", "size", "options", "cause"),
    [
        (generate.ising, 2, {"torus": True}, "torus"),
        (generate.ising, 3, {"coupling": math.nan}, "coupling"),
        (generate.ising, 3, {"field": "strong"}, "field"),
        (generate.ising, 3, {"spread": -1}, "spread"),
        (generate.tree, 3, {"field_spread": math.inf}, "field_spread"),
        (generate.potts, 3, {"states": 1}, "states"),
        (generate.tree, 3, {"seed": -1}, "seed"),
        (generate.ldpc, 7, {}, "even"),
        (generate.ldpc, 8, {"flip": 1.5}, "flip"),
        (generate.power_law, 8, {"exponent": 1}, "exponent"),
        (generate.power_law, 8, {"degree": -1}, "degree"),
    ],
)
def test_bad_parameters_are_named(family, size, options, cause):
    with pytest.raises(InputError, match=cause):
        family(size, **options)
