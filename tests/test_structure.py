import itertools
import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from raybp import BayesianNetwork, FactorGraph, MarkovNetwork, generate, structure
from raybp.errors import ImpossibleEvidenceError, InputError, ModelError, TooLargeError, UnknownNameError

MAPS = [structure.is_i_map, structure.is_d_map, structure.is_perfect_map]


def network_on(graph, random, zeros=0.0):
    network = BayesianNetwork("drawn")
    for name in graph:
        network.add_variable(name, ["lo", "hi", "mid"][: random.integers(2, 4)])
    for name in graph:
        parents = list(graph.predecessors(name))
        shape = [len(network.states(v)) for v in [*parents, name]]
        table = random.random(shape) * (random.random(shape) >= zeros)
        table[..., 0] += table.sum(axis=-1) == 0
        network.add_table(name, table / table.sum(axis=-1, keepdims=True), parents)
    return network


@st.composite
def dags(draw, least=2, most=5):
    names = list("edcba"[: draw(st.integers(least, most))])
    graph = nx.empty_graph(names, nx.DiGraph)
    graph.add_edges_from(
        e for e in itertools.combinations(draw(st.permutations(names)), 2) if draw(st.booleans())
    )
    return graph


@st.composite
def models(draw, least=2, most=5):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind = draw(st.sampled_from([BayesianNetwork, MarkovNetwork, FactorGraph]))
    network = network_on(draw(dags(least, most)), random, zeros=draw(st.sampled_from([0, 0.5])))
    if kind is BayesianNetwork:
        return network
    model = network.with_same_variables(kind)
    for scope in draw(
        st.lists(st.lists(st.sampled_from(model.variables), max_size=3, unique=True), max_size=6)
    ):
        shape = [len(model.states(name)) for name in scope]
        model.add_factor(scope, random.integers(0, 4, shape) if scope else 2.5)
    return model


def weights(model):
    table = np.ones(model.cardinalities)
    for factor in model.factors():
        axes = [model.variables.index(name) for name in factor.scope]
        for cell in np.ndindex(table.shape):
            table[cell] *= factor.table[tuple(cell[axis] for axis in axes)]
    return table


def statements(names):
    """Every (first, second, given) of disjoint sets, up to swapping the first two."""
    for roles in itertools.product(range(4), repeat=len(names)):
        if 0 in roles and 1 in roles and roles.index(0) < roles.index(1):
            yield [[name for name, r in zip(names, roles, strict=True) if r == role] for role in range(3)]


def independent(table, names, first, second, given):
    def marginal(kept):
        return table.sum(tuple(axis for axis, name in enumerate(names) if name not in kept), keepdims=True)

    left = marginal(first + second + given) * marginal(given)
    return np.allclose(left, marginal(first + given) * marginal(second + given), rtol=1e-10, atol=0)


def every_path_blocked(graph, first, second, given):
    def blocks(before, node, after):
        if graph.is_directed() and graph.has_edge(before, node) and graph.has_edge(after, node):
            return not any(nx.has_path(graph, node, seen) for seen in given)
        return node in given

    paths = (path for a in first for path in nx.all_simple_paths(nx.Graph(graph), a, second))
    return all(any(map(blocks, path, path[1:], path[2:])) for path in paths)


def share_a_factor(model, a, b):
    return a != b and any(a in factor.scope and b in factor.scope for factor in model.factors())


def collider():
    return network_on(
        nx.DiGraph([("rain", "wet"), ("hose", "wet"), ("wet", "slip")]), np.random.default_rng(0)
    )


@settings(max_examples=60)
@given(models(), st.data())
def test_conversions_keep_the_distribution_and_names(model, data):
    expected = weights(model)
    assume(expected.sum() > 0)
    order = data.draw(st.none() | st.permutations(model.variables))
    for kind, other, scale in [
        (FactorGraph, structure.to_factor_graph(model), 1),
        (MarkovNetwork, structure.to_markov_network(model), 1),
        (BayesianNetwork, structure.to_bayesian_network(model, order=order), expected.sum()),
    ]:
        assert (type(other), other.name, other.variables) == (kind, model.name, model.variables)
        assert list(map(other.states, other.variables)) == list(map(model.states, model.variables))
        assert_allclose(weights(other), expected / scale, rtol=1e-12)
        other.freeze()


def test_conversion_to_a_belief_network_survives_extreme_energies():
    field = MarkovNetwork()
    field.add_variables(2)
    field.add_factor([], energy=1e30)
    field.add_factor(0, energy=[1e4, 0])
    field.add_factor(1, energy=[0, 1e4 + math.log(3)])
    field.add_factor([0, 1], np.eye(2))
    assert_allclose(weights(structure.to_bayesian_network(field)), [[0.75, 0], [0, 0.25]], rtol=1e-10)


def test_belief_networks_keep_their_edges_or_are_normalised():
    assert structure.to_bayesian_network(collider()).parents("wet") == ["rain", "hose"]
    network = BayesianNetwork()
    network.add_table(network.add_variable(0), [0.1, 0.3], normalise=False)
    assert_allclose(structure.to_bayesian_network(network).table(0), [0.25, 0.75])


def test_a_star_needs_one_parent_a_variable():
    star = FactorGraph()
    star.add_variables(300)
    star.add_factors([[0, leaf] for leaf in range(1, 300)], [[1, 2], [3, 4]])
    assert max(len(factor.scope) for factor in structure.to_bayesian_network(star).factors()) == 2


def test_conversions_that_cannot_be_made_say_why():
    with pytest.raises(TooLargeError, match="limit of 16,777,216 table entries"):
        structure.to_bayesian_network(generate.ising(30))
    with pytest.raises(InputError, match="has 'rain' 2 times"):
        structure.to_bayesian_network(collider(), order=["rain", "rain", "wet", "hose"])
    for scope, table in [([], 0), (["rain", "slip"], 0), (["hose"], 0)]:
        graph = structure.to_factor_graph(collider())
        graph.add_factor(scope, np.full([len(graph.states(name)) for name in scope], table))
        with pytest.raises(ImpossibleEvidenceError, match="zero weight"):
            structure.to_bayesian_network(graph)
    with pytest.raises(ModelError, match="no table"):
        structure.to_markov_network(collider().with_same_variables(BayesianNetwork))
    with pytest.raises(InputError, match="not str"):
        structure.to_factor_graph("alarm.bif")


def test_each_kind_has_its_networkx_graph():
    network = collider()
    directed = structure.to_networkx(network)
    assert sorted(directed.edges) == [("hose", "wet"), ("rain", "wet"), ("wet", "slip")]
    assert directed.nodes["wet"]["states"] == network.states("wet")
    undirected = structure.to_networkx(structure.to_markov_network(network))
    assert not undirected.is_directed()
    assert nx.utils.edges_equal(undirected.edges, [*directed.edges, ("rain", "hose")])


def test_factor_nodes_never_collide_with_variables():
    graph = FactorGraph()
    graph.add_variables(1)
    graph.add_variable("f")
    graph.add_factor([0, "f"], np.ones((2, 2)))
    graph.add_factor("f", [1, 2], name="f")
    graph.add_factor([], 3, name="f")
    bipartite = structure.to_networkx(graph)
    assert [side for _, side in bipartite.nodes(data="bipartite")] == [0, 0, 1, 1, 1]
    assert [list(bipartite[structure.FactorNode(index)]) for index in range(3)] == [[0, "f"], ["f"], []]


@settings(max_examples=40)
@given(models())
def test_cliques_and_blankets_match_their_definitions(model):
    names = model.variables
    subsets = [s for size in range(1, 6) for s in itertools.combinations(names, size)]
    cliques = [s for s in subsets if all(share_a_factor(model, *e) for e in itertools.combinations(s, 2))]
    maximal = [s for s in cliques if not any(set(s) < set(other) for other in cliques)]
    for source in (model, structure.to_networkx(model)):
        assert sorted(structure.maximal_cliques(source)) == sorted(maximal)
        for name in names:
            expected = [other for other in names if share_a_factor(model, name, other)]
            assert structure.markov_blanket(source, name) == expected
            assert set(structure.moral_graph(source)[name]) == set(expected)


@settings(max_examples=25)
@given(dags(3, 4))
def test_separation_matches_blocked_paths(dag):
    network, skeleton = network_on(dag, np.random.default_rng(0)), nx.Graph(dag)
    for statement in statements(list(dag)):
        assert structure.is_d_separated(network, *statement) == every_path_blocked(dag, *statement)
        assert structure.is_separated(skeleton, *statement) == every_path_blocked(skeleton, *statement)


def test_a_collider_opens_when_its_descendant_is_seen():
    assert structure.is_d_separated(collider(), "rain", "hose")
    assert not structure.is_d_separated(collider(), "rain", "hose", "slip")
    assert not structure.is_separated(collider(), "rain", "hose", "wet")
    assert structure.is_separated(collider(), "rain", []) and structure.is_d_separated(collider(), [], "wet")


def test_a_tuple_may_be_one_node():
    assert structure.is_separated(nx.grid_2d_graph(3, 3), (0, 0), (2, 2), [(0, 1), (1, 0)])
    assert not structure.is_separated(nx.grid_2d_graph(3, 3), (0, 0), (2, 2), (1, 1))


@pytest.mark.parametrize("source", [collider(), structure.to_networkx(collider())], ids=["model", "graph"])
def test_bad_questions_name_their_fault(source):
    with pytest.raises(UnknownNameError, match="Did you mean 'rain'"):
        structure.markov_blanket(source, "Rain")
    with pytest.raises(UnknownNameError, match="Did you mean 'slip'"):
        structure.is_d_separated(source, "rain", "hose", ["slips"])
    with pytest.raises(InputError, match="'wet' is in two"):
        structure.is_separated(source, "rain", "wet", "wet")
    with pytest.raises(InputError, match="Use is_separated"):
        structure.is_d_separated(structure.moral_graph(source), "rain", "hose")


def test_bad_graphs_are_refused():
    with pytest.raises(InputError, match="cycle: 0 -> 1 -> 0"):
        structure.is_d_separated(nx.DiGraph([(0, 1), (1, 0)]), 0, 1)
    with pytest.raises(InputError, match="not list"):
        structure.moral_graph([(0, 1)])


@settings(max_examples=60)
@given(models(3, 4), st.data())
def test_maps_match_every_statement_about_sets(model, data):
    table, names = weights(model), model.variables
    assume(table.sum() > 0)
    other = data.draw(dags(len(names), len(names)))
    own = structure.to_networkx(model) if isinstance(model, BayesianNetwork) else structure.moral_graph(model)
    graph = data.draw(st.sampled_from([other, nx.Graph(other), own]))
    verdicts = {(every_path_blocked(graph, *s), independent(table, names, *s)) for s in statements(names)}
    i_map, d_map = (True, False) not in verdicts, (False, True) not in verdicts
    assert [check(graph, model) for check in MAPS] == [i_map, d_map, i_map and d_map]
    assert structure.is_i_map(graph, table.T, names[::-1]) == i_map
    assert structure.is_i_map(model, model)


def test_pairwise_independence_is_not_enough_with_zeros():
    xor, copies = np.zeros((2, 2, 2, 2))
    for a, b in np.ndindex(2, 2):
        xor[a, b, a ^ b] = copies[a, a, a] = 1
    for table in (xor, copies):
        assert [check(nx.empty_graph(3), table, range(3)) for check in MAPS] == [False, True, False]
        assert [check(nx.complete_graph(3), table, range(3)) for check in MAPS] == [True, False, False]


def test_dependence_is_found_among_rare_states():
    field = MarkovNetwork()
    field.add_variables(2)
    field.add_factors([[0], [1]], energies=[0.3, 1e6 / 7])
    assert structure.is_perfect_map(nx.empty_graph(2), field)
    field.add_factor([0, 1], [[1, 1], [1, 1.01]])
    assert not structure.is_i_map(nx.empty_graph(2), field)
    assert structure.is_i_map(nx.empty_graph(2), field, tolerance=0.1)


@pytest.mark.parametrize(
    ("graph", "arguments", "error", "cause"),
    [
        (nx.empty_graph(11), [generate.tree(11)], TooLargeError, "11 variables"),
        (nx.empty_graph(2), [generate.tree(2, 300)], TooLargeError, "90,000 entries"),
        (nx.empty_graph(1), [np.ones((2, 2)), [0, 1]], InputError, "one node for .* 1"),
        (nx.empty_graph(["Rain"]), [[1, 1], ["rain"]], UnknownNameError, "Did you mean 'rain'"),
        (nx.empty_graph(2), [np.ones((2, 2))], InputError, "each axis"),
        (nx.empty_graph(1), [[1, -1], [0]], InputError, "negative"),
        (nx.empty_graph(1), [[0, 0], [0]], ImpossibleEvidenceError, "zero weight"),
    ],
)
def test_bad_distributions_are_refused(graph, arguments, error, cause):
    with pytest.raises(error, match=cause):
        structure.is_perfect_map(graph, *arguments)
