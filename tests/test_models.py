import itertools
import math
import pickle
import subprocess
import sys
import xml.etree.ElementTree as xml

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import raybp
from raybp import BayesianNetwork, FactorGraph, MarkovNetwork
from raybp.display import Bar, html_table
from raybp.errors import ModelError, UnknownNameError
from raybp.model.names import Names

HALVES = [[0.5, 0.5], [0.5, 0.5]]


def weather(kind=BayesianNetwork):
    model = kind("weather")
    model.add_variable("rain", ["no", "yes"])
    model.add_variable("wet", ["dry", "damp", "soaked"])
    if kind is BayesianNetwork:
        model.add_table("wet", [[0.7, 0.2, 0.1], [0.0, 0.4, 0.6]], "rain")
        model.add_table("rain", [0.8, 0.2])
    else:
        model.add_factor(["rain", "wet"], [[1, 2, 3], [4, 5, 0]], name="link")
    return model


def contents(model):
    variables = [(name, model.states(name)) for name in model.variables]
    return variables, [(f.name, f.scope, f.table.tolist()) for f in model.factors()], model.factor_count


def cells(html):
    return [["".join(cell.itertext()) for cell in row] for row in xml.fromstring(html).iter("tr")]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.add_variable("rain"), "already a variable 'rain'"),
        (lambda m: m.add_variable(""), "not empty"),
        (lambda m: m.add_variable(True), "must be text"),
        (lambda m: m.add_variable("x", []), "0 states"),
        (lambda m: m.add_variable("x", 10**30), "needs from 1 to"),
        (lambda m: m.add_variable("x", itertools.count()), "more states than the limit"),
        (lambda m: m.add_variable("x", [1, "1"]), "state '1' twice"),
        (lambda m: m.add_variable("x", "ab"), "list of names or a count"),
        (lambda m: m.add_variable("x", {"a", "b"}), "no order"),
        (lambda m: m.add_variables(-1), "not negative"),
        (lambda m: m.add_variables((10**6, 10**6)), "past the limit"),
        (lambda m: m.add_variables(2, [2, 0]), "0 states"),
        (lambda m: m.add_variables(2, [2, 2, 2]), r"shape \(3,\)"),
        (lambda m: m.add_variables(2, 2.5), "whole numbers"),
        (lambda m: m.add_factor("rain"), "one form"),
        (lambda m: m.add_factor("rain", [1, 1], log_table=[0, 0]), "one form"),
        (lambda m: m.add_factor("rain", [1, -1], name="bad"), "negative"),
        (lambda m: m.add_factor("rain", [1, math.nan]), "NaN"),
        (lambda m: m.add_factor("rain", [1, 1j]), "complex"),
        (lambda m: m.add_factor("rain", [1, [2]]), "not a rectangular array"),
        (lambda m: m.add_factor("rain", log_table=[0, math.inf]), "infinite"),
        (lambda m: m.add_factor("rain", log_table=[-math.inf, -1e200]), "past the limit"),
        (lambda m: m.add_factor(["wet", "rain"], np.ones((2, 3))), r"needs \(3, 2\)"),
        (lambda m: m.add_factor(["rain", "rain"], HALVES), "repeats a variable"),
        (lambda m: m.add_factor({"rain", "wet"}, np.ones((2, 3))), "no order"),
        (lambda m: m.add_factors([[0, 1, 0]], np.ones((2, 3, 2))), "repeats a variable"),
        (lambda m: m.add_factors([[0], [1]], [1, 1]), "numbers of states"),
        (lambda m: m.add_factors([[0], [0, 1]], [1, 1]), "differ in length"),
        (lambda m: m.add_factors([[-1]], [1, 1]), "id -1"),
        (lambda m: m.add_factors([[2**32]], [1, 1]), "id 4294967296"),
        (lambda m: m.add_factors([[0.0]], [1, 1]), "integer ids"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, cause):
    model = weather(FactorGraph)
    with pytest.raises(ModelError, match=cause):
        call(model)
    for either in (model, untouched := weather(FactorGraph)):
        either.add_factor(either.add_variables(1, 4), [1, 2, 3, 4])
    assert contents(model) == contents(untouched)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.add_table("rain", [0.5, 0.5]), "'rain' is given a table twice"),
        (lambda m: m.add_tables([[2], [2]], [0.5, 0.5]), "'sun' is given a table twice"),
        (lambda m: m.add_table("sun", [[0.5, 0.5], [0.5, 0.3]], "rain"), "rain=yes .* sun sums to 0.8"),
        (lambda m: m.add_table("sun", [1e308, 1e308]), "sums to inf"),
        (lambda m: m.add_table("sun", HALVES, "sun"), "repeats a variable"),
        (lambda m: m.add_table("sun", np.full((2, 3, 2), 0.5), {"rain", "wet"}), "no order"),
        (lambda m: m.add_tables([[]], 1), "needs a variable"),
        (lambda m: m.freeze(), "'sun' has no table"),
        (lambda m: m.parents("sun"), "'sun' has no table"),
    ],
)
def test_a_refused_table_can_be_given_again(call, cause):
    network = weather()
    network.add_variable("sun")
    before = contents(network)
    with pytest.raises(ModelError, match=cause):
        call(network)
    assert contents(network) == before
    network.add_table("sun", [0.5, 0.5])
    assert network.freeze().table_of.tolist() == [1, 0, 2]


def test_rounded_rows_are_normalised_and_exact_ones_keep_their_digits():
    network = BayesianNetwork()
    network.add_variables(3, 3)
    network.add_table(0, [0.33, 0.33, 0.33])
    network.add_table(1, [0.7, 0.2, 0.1])
    network.add_table(2, [0.5, 0, 0], normalise=False)
    assert_allclose(network.table(0), [1 / 3] * 3, rtol=1e-15)
    assert [network.table(1).tolist(), network.table(2).tolist()] == [[0.7, 0.2, 0.1], [0.5, 0, 0]]
    assert network.freeze().normalised.tolist() == [True, True, False]


def test_a_cycle_is_spelled_out():
    network = BayesianNetwork()
    for name in "abcd":
        network.add_variable(name)
    network.add_tables([[0, 1], [1, 2], [2, 0], [2, 3]], HALVES)
    with pytest.raises(ModelError, match="cycle: a -> b -> c -> a"):
        network.freeze()


def log_values_at(frozen, states):
    logs = np.empty(frozen.factor_count)
    for group in frozen.groups:
        logs[group.ids] = group.log_values_at(states[group.scopes])
    return logs


def test_freezing_takes_a_snapshot():
    model, table, scopes = weather(FactorGraph), np.array([1.0, 2.0]), np.array([[0]], np.int32)
    model.add_factors(scopes, table)
    frozen = model.freeze()
    table[:], scopes[:] = 7, 1
    model.add_variable("late", 5)
    model.add_variables(100)
    model.add_factor("rain", [3, 4], name="late")
    assert (frozen.cardinalities.tolist(), frozen.factor_names) == ([2, 3], {0: "link"})
    assert frozen.names.find("late") is None
    assert_allclose(log_values_at(frozen, np.array([1, 0])), np.log([4, 2]))
    assert (model.freeze().variable_count, model.freeze().factor_count) == (103, 3)
    for array in (model.cardinalities, next(model.factors()).table):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize("kind", [BayesianNetwork, MarkovNetwork, FactorGraph])
@pytest.mark.parametrize("duplicate", [lambda m: m.copy(), lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(kind, duplicate):
    model = weather(kind)
    other = duplicate(model)
    assert (type(other), contents(other)) == (kind, contents(model))
    other.add_variable("sun")
    (other.add_table if kind is BayesianNetwork else other.add_factor)("sun", [0.5, 0.5])
    assert other.freeze().factor_count == model.factor_count + 1
    assert contents(model) == contents(weather(kind))


@given(
    st.lists(
        st.tuples(
            st.permutations(range(3)), st.integers(0, 3), st.integers(1, 3), st.booleans(), st.booleans()
        ),
        max_size=6,
    )
)
def test_frozen_factors_keep_their_order_and_values(calls):
    random, model = np.random.default_rng(0), MarkovNetwork()
    sizes, state = [2, 2, 3], np.array([1, 0, 2])
    model.add_variables(3, sizes)
    scopes, logs = [], []
    for order, arity, count, shared, as_energy in calls:
        scope = order[:arity]
        tables = random.random([1 if shared else count, *(sizes[v] for v in scope)])
        model.add_factors([scope] * count, **{"energies" if as_energy else "tables": tables})
        values = [tables[(0 if shared else row, *state[scope])] for row in range(count)]
        scopes += [scope] * count
        logs += [-value if as_energy else math.log(value) for value in values]
    frozen = model.freeze()
    assert [frozen.scope(factor).tolist() for factor in range(frozen.factor_count)] == scopes
    assert_allclose(log_values_at(frozen, state), logs)


def test_a_name_is_never_taken_for_a_position():
    model = weather(FactorGraph)
    model.add_variable("0", ["2", "1", "0"])
    model.add_variables(1, 3)
    frozen = model.freeze()
    assert model.variables == ["rain", "wet", "0", 3]
    assert [model.id_of(name) for name in (0, "0", 3, "3", np.int64(3))] == [2, 2, 3, 3, 3]
    assert [frozen.state_of(2, 0), frozen.state_of(2, 2.0), frozen.state_of(3, "2")] == [2, 0, 2]
    for lookup in (lambda: model.id_of(1), lambda: model.id_of(-1), lambda: frozen.state_of(1, 0)):
        with pytest.raises(UnknownNameError):
            lookup()


def test_names_and_numbers_cannot_collide():
    model = FactorGraph()
    model.add_variables(1)
    model.add_variable("2")
    for call in (
        lambda: model.add_variable("0"),
        lambda: model.add_variable(2),
        lambda: model.add_variables(1),
    ):
        with pytest.raises(ModelError, match=r"already a variable|name of an existing"):
            call()
    assert model.variables == [0, "2"]


def test_states_are_found_as_their_owner_would_expect():
    frozen = weather().freeze()
    assert [frozen.state_of(0, True), frozen.state_of(0, np.False_)] == [1, 0]
    assert frozen.state_of(1, " DAMP ", loosely=True) == frozen.names.id_of("Wet ", loosely=True) == 1
    with pytest.raises(UnknownNameError, match="Did you mean 'damp'"):
        frozen.state_of(1, "DAMP")
    with pytest.raises(UnknownNameError, match="Did you mean 'rain'"):
        frozen.names.id_of("rian")


def test_intervening_cuts_and_fixes_in_a_new_network():
    network = weather()
    forced = network.intervene({"wet": "damp"})
    assert (forced.parents("wet"), forced.table("wet").tolist()) == ([], [0, 1, 0])
    assert_array_equal(forced.table("rain"), [0.8, 0.2])
    with pytest.raises(UnknownNameError, match="no state '1'"):
        network.intervene({"wet": 1})
    assert contents(network) == contents(weather())


def test_intervening_on_one_of_many_tables_leaves_the_others():
    chain = BayesianNetwork()
    chain.add_variables(4)
    chain.add_table(0, [0.5, 0.5])
    tables = [[[p, 1 - p], [0, 1]] for p in (0.125, 0.25, 0.5)]
    chain.add_tables([[0, 1], [1, 2], [2, 3]], tables)
    forced = chain.intervene({2: 0})
    assert [forced.table(v).tolist() for v in (1, 2, 3)] == [tables[0], [1, 0], tables[2]]
    assert [forced.parents(v) for v in (1, 2, 3)] == [[0], [], [2]]


def test_a_policy_replaces_a_table_unless_it_makes_a_cycle():
    network, policy = weather(), [[1, 0], [0.5, 0.5], [0, 1]]
    with pytest.raises(ModelError, match="cycle"):
        network.with_table("rain", policy, "wet")
    turned = network.with_table("wet", [0.2, 0.3, 0.5]).with_table("rain", policy, "wet")
    assert (turned.parents("rain"), turned.parents("wet"), turned.table("rain").tolist()) == (
        ["wet"],
        [],
        policy,
    )
    assert contents(network) == contents(weather())


def test_a_notebook_shows_incomplete_models_with_their_text_escaped():
    network = weather()
    network.name = "<i>&"
    network.add_variable("<script>\x00", ["</td>", "$x$"])
    assert cells(network._repr_html_()) == [
        ["Variable", "States", "Parents"],
        ["rain", "no, yes", ""],
        ["wet", "dry, damp, soaked", "rain"],
        [r"<script>\x00", "</td>, $x$", "(no table yet)"],
    ]


def test_a_notebook_shows_little_of_a_huge_model():
    model = FactorGraph("n" * 10**6)
    model.add_variable("v" * 10**6, 10**6)
    model.add_variables(10**6)
    html = model._repr_html_()
    assert len(html) < 10_000
    assert cells(html)[1][1].endswith("(1,000,000 in all)")
    assert cells(html)[-1] == ["… 999,941 more"]


def test_html_tables_read_only_what_they_show():
    html = html_table("t", ["n", "p", "x"], ((n, Bar(0.25), 1 / 3) for n in itertools.count()), 100)
    assert cells(html)[1] == ["0", "0.25", "0.333333"]
    assert cells(html)[-1] == ["… 40 more"]
    assert "width:25.0%" in html
    assert len(cells(html_table("t", range(1000), [], 0))[0]) == 25


def test_names_are_added_in_bulk():
    model = raybp.FactorGraph()
    model.add_variables(2)
    assert model.add_variables(np.array(["a", "b"]), states=["no", "yes"]).tolist() == [2, 3]
    model.add_factors([["b", "a"]], [[1, 2], [3, 4]])
    assert raybp.Engine(model).marginals(evidence={"a": "yes"})["b"]["yes"] == pytest.approx(4 / 6)
    for names, cause in (
        (["c", "c"], "comes twice"),
        (["c", "a"], "already"),
        (["c", "1"], "already"),
        (["c", 5], "text"),
    ):
        with pytest.raises(raybp.ModelError, match=cause):
            model.add_variables(names)
    assert model.variables == [0, 1, "a", "b"]


def test_importing_raybp_loads_no_heavy_library():
    heavy = {"networkx", "matplotlib", "pandas", "pgmpy", "pyagrum"}
    code = "import sys, raybp, raybp.generate, raybp.interop; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert heavy & set(loaded.split()) == set()


def test_a_tuple_is_one_name_where_a_variable_has_it():
    now, later, net = ("rain", 0), ("rain", np.int64(1)), raybp.BayesianNetwork()
    net.add_variable(now)
    net.add_variable(later, [(0, "dry"), (1, "wet")])
    net.add_table(now, [0.8, 0.2])
    net.add_table(later, [[0.9, 0.1], [0.3, 0.7]], parents=now)
    engine, seen = raybp.Engine(net), {("rain", 1): (1, "wet")}
    for asked in (now, [now], (now, later)):
        assert engine.marginals(asked, evidence=seen)[now][1] == pytest.approx(14 / 22)
    assert engine.joint(now).table.tolist() == pytest.approx([0.8, 0.2])
    assert engine.most_probable(now, evidence=seen).states(now) == 1
    assert not raybp.structure.is_separated(net, now, later)


def test_a_loose_lookup_folds_each_name_once_and_sees_later_names(monkeypatch):
    known, folded = Names(), []
    monkeypatch.setattr("raybp.model.names.fold", lambda text: folded.append(text) or text.lower())
    for index in range(100):
        known.append(f"Node{index}", None)
    assert [known.id_of(f"node{index}", loosely=True) for index in range(100)] == list(range(100))
    assert len(folded) == 200
    known.append("NODE7", None)
    with pytest.raises(raybp.UnknownNameError, match="could be any"):
        known.id_of("node7", loosely=True)


@pytest.mark.parametrize("count", [1, 1000])
def test_unnamed_variables_never_take_a_name_in_use(count):
    graph = raybp.FactorGraph()
    graph.add_variable("2")
    graph.add_variable("x")
    with pytest.raises(raybp.ModelError, match="new variable 2"):
        graph.add_variables(count)
