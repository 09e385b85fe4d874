import itertools
import math
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp
from raybp import BayesianNetwork, FactorGraph, MarkovNetwork
from raybp.errors import InputError, ModelError
from raybp.interop import from_pgmpy, from_pyagrum, to_pgmpy, to_pyagrum

# Equal sizes let a wrong order of axes pass every check of shapes; the names are not sorted.
STATES = {"c": ["mid", "lo", "hi"], "a": ["z", "y", "x"], "d": ["only"], "b": ["1", "0"], "e": ["n", "m"]}


@pytest.fixture(scope="module")
def pgmpy():
    pytest.importorskip("pgmpy.models")
    return sys.modules["pgmpy"]


@pytest.fixture(scope="module")
def gum():
    return pytest.importorskip("pyagrum")


def example(kind):
    random = np.random.default_rng(0)
    model = kind("example")
    for name, states in STATES.items():
        model.add_variable(name, states)
    if kind is BayesianNetwork:
        for child, parents in {"c": "bad", "a": "eb", "d": "", "b": "", "e": ""}.items():
            shape = [len(STATES[parent]) for parent in parents]
            model.add_table(child, random.dirichlet(np.ones(len(STATES[child])), shape), list(parents))
    else:
        for scope in ["abc", "ca", "ac", "db", "", "b"]:
            model.add_factor(list(scope), random.random([len(STATES[name]) for name in scope]))
        model.add_factor("b", [0, 2])
    return model


def assignments(states):
    return [dict(zip(states, values, strict=True)) for values in itertools.product(*states.values())]


def our_weight(model, cell):
    return math.prod(f.table[tuple(model.states(v).index(cell[v]) for v in f.scope)] for f in model.factors())


def pgmpy_weight(model, cell):
    factors = model.get_cpds() if model.is_directed() else model.get_factors()
    return math.prod(f.get_value(**{v: cell[v] for v in f.variables}) for f in factors)


def pyagrum_weight(model, cell):
    tensors = map(model.cpt, model.nodes()) if hasattr(model, "cpt") else map(model.factor, model.factors())
    return math.prod(tensor[{name: cell[name] for name in tensor.names}] for tensor in tensors)


def assert_same_weights(ours, theirs, their_weight):
    cells = assignments({name: ours.states(name) for name in ours.variables})
    assert_allclose(
        [our_weight(ours, c) for c in cells], [their_weight(theirs, c) for c in cells], rtol=1e-12
    )


def assert_same_names(model):
    assert model.name == "example"
    assert [(name, model.states(name)) for name in model.variables] == list(STATES.items())


@pytest.mark.parametrize("kind", [BayesianNetwork, MarkovNetwork, FactorGraph])
def test_pgmpy_both_ways_cell_by_cell(pgmpy, kind):
    theirs = to_pgmpy(example(kind))
    assert theirs.check_model()
    assert_same_weights(example(kind), theirs, pgmpy_weight)
    back = from_pgmpy(theirs)
    assert type(back) is kind
    assert_same_names(back)
    assert_same_weights(back, theirs, pgmpy_weight)


@pytest.mark.parametrize("kind", [BayesianNetwork, MarkovNetwork, FactorGraph])
def test_pyagrum_both_ways_cell_by_cell(gum, kind):
    theirs = to_pyagrum(example(kind))
    assert_same_weights(example(kind), theirs, pyagrum_weight)
    back = from_pyagrum(theirs)
    assert type(back) is (BayesianNetwork if kind is BayesianNetwork else MarkovNetwork)
    assert_same_names(back)
    assert_same_weights(back, theirs, pyagrum_weight)


def test_equal_factors_both_count_in_a_pgmpy_factor_graph(pgmpy):
    graph = FactorGraph()
    graph.add_variables(2)
    graph.add_factors([[0, 1], [0, 1]], [[1, 2], [3, 4]])
    theirs = to_pgmpy(graph)
    assert theirs.check_model()
    assert theirs.get_partition_function() == pytest.approx(1 + 4 + 9 + 16)
    assert list(from_pgmpy(theirs).variables) == [0, 1]


def rain_and_grass(pgmpy, rain_states_in_child):
    cpd = pgmpy.factors.discrete.TabularCPD
    network = pgmpy.models.DiscreteBayesianNetwork([("rain", "grass")])
    states = {"grass": ["wet", "dry"], "rain": rain_states_in_child}
    network.add_cpds(
        cpd("grass", 2, [[0.9, 0.2], [0.1, 0.8]], ["rain"], [2], states),
        cpd("rain", 2, [[0.7], [0.3]], state_names={"rain": ["no", "yes"]}),
    )
    return network


def test_states_are_matched_by_name_across_pgmpy_tables(pgmpy):
    theirs = rain_and_grass(pgmpy, ["yes", "no"])
    ours = from_pgmpy(theirs)
    assert ours.states("rain") == ["no", "yes"]
    assert_allclose(ours.table("grass"), [[0.2, 0.8], [0.9, 0.1]])
    assert_same_weights(ours, theirs, pgmpy_weight)

    field = pgmpy.models.DiscreteMarkovNetwork([("rain", "grass")])
    field.add_factors(*(cpd.to_factor() for cpd in theirs.get_cpds()))
    assert_same_weights(from_pgmpy(field), field, pgmpy_weight)


def test_inconsistent_pgmpy_networks_are_refused(pgmpy):
    with pytest.raises(ModelError, match=r"'rain' has the states \['no', 'yes'\]"):
        from_pgmpy(rain_and_grass(pgmpy, [0, 1]))
    network = rain_and_grass(pgmpy, ["no", "yes"])
    network.remove_edge("rain", "grass")
    with pytest.raises(ModelError, match="but the graph has"):
        from_pgmpy(network)
    network.add_node("sun")
    with pytest.raises(ModelError, match="'sun' has no table"):
        from_pgmpy(network)
    with pytest.raises(InputError, match="not JunctionTree"):
        from_pgmpy(pgmpy.models.JunctionTree())


def test_pgmpy_names_that_are_not_text(pgmpy):
    field = pgmpy.models.DiscreteMarkovNetwork([(1, 0), (0, (2, 3))])
    factor = pgmpy.factors.discrete.DiscreteFactor
    field.add_factors(factor([0, 1], [2, 3], range(6)), factor([(2, 3)], [2], [1, 2], {(2, 3): [1, 0]}))
    ours = from_pgmpy(field)
    assert [(f.scope, f.table.tolist()) for f in ours.factors()] == [
        (("0", "1"), [[0, 1, 2], [3, 4, 5]]),
        (("(2, 3)",), [1, 2]),
    ]
    assert (ours.states(1), ours.states("(2, 3)")) == ([0, 1, 2], ["1", "0"])


def test_pyagrum_variables_of_every_type(gum):
    gum.initRandom(1)
    network = gum.fastBN("gone->b[2,4]->c{x|y|z}<-a[0,1.5,3,9];d{1|5}->c")
    network.erase("gone")
    network.generateCPTs()
    assert_same_weights(from_pyagrum(network), network, pyagrum_weight)
    field = gum.fastMRF("c[3]--a[3]--b;d--a")
    assert_same_weights(from_pyagrum(field), field, pyagrum_weight)
    with pytest.raises(InputError, match="not str"):
        from_pyagrum("alarm.bif")


@pytest.mark.parametrize("export", [to_pgmpy, to_pyagrum])
def test_what_the_peers_cannot_hold_is_refused(pgmpy, gum, export):
    field = MarkovNetwork()
    field.add_factor(field.add_variable(0), energy=[0, 1e4])
    with pytest.raises(ModelError, match="log-weight of size 10000"):
        export(field)
    network = BayesianNetwork()
    network.add_variable("a")
    network.add_table("a", [0.2, 0], normalise=False)
    with pytest.raises(ModelError, match="'a' do not sum to 1"):
        export(network)


@pytest.mark.parametrize(("export", "module"), [(to_pgmpy, "pgmpy.models"), (to_pyagrum, "pyagrum")])
def test_a_missing_library_names_its_extra(monkeypatch, export, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"raybp\[{module.split('.')[0]}\]"):
        export(example(BayesianNetwork))


@pytest.mark.parametrize(
    "kind",
    [
        *("OR", "AND", "EXISTS", "FORALL", "COUNT", "MAX", "MIN", "MEDIAN", "SUM", "AMPLITUDE"),
        *("NoisyOR", "NoisyORNet", "NoisyORCompound", "NoisyAND", "Logit"),
    ],
)
def test_pyagrum_nodes_that_compute_their_tables(gum, kind):
    network, weighted = gum.BayesNet(), kind.startswith(("Noisy", "Logit"))
    binary = weighted or kind in ("OR", "AND", "EXISTS", "FORALL")
    getattr(network, f"add{kind}")(gum.RangeVariable("out", "", 0, 1 if binary else 3), *[0.1] * weighted)
    for index, name in enumerate("abc"):
        network.add(gum.RangeVariable(name, "", 0, 1 if weighted else 1 + index))
        network.generateCPT(name)
        if weighted:
            network.addWeightedArc(name, "out", 0.3 + 0.2 * index)
        else:
            network.addArc(name, "out")
    tensor, ours = network.cpt("out"), from_pyagrum(network)
    for cell in tensor.loopIn():
        states = tuple(cell.todict()[name] for name in [*ours.parents("out"), "out"])
        assert ours.table("out")[states] == pytest.approx(tensor.get(cell))


def test_a_pyagrum_gate_too_wide_for_a_table_is_refused(gum):
    network = gum.BayesNet()
    network.addOR(gum.LabelizedVariable("any", "", 2))
    for index in range(40):
        network.addArc(network.add(f"cause{index}", 2), 0)
    with pytest.raises(raybp.TooLargeError, match=r"'any' would expand.*kinds\.Or"):
        from_pyagrum(network)


@pytest.mark.parametrize("suffix", ["bif", "bifxml", "net", "xdsl", "uai"])
@pytest.mark.parametrize("arcs", ["a[2]->c[4]->b[3]", "a[2]->c[4]<-b[3]"])
def test_files_that_pyagrum_wrote_are_right_or_refused(gum, tmp_path, suffix, arcs):
    network, path = gum.fastBN(arcs), tmp_path / f"m.{suffix}"
    gum.saveBN(network, str(path))
    if "<-" in arcs and suffix in ("xdsl", "uai"):
        with pytest.raises(raybp.FormatError, match=r"pyAgrum wrote.*from_pyagrum"):
            raybp.load(path)
    else:
        found = raybp.Engine(raybp.load(path)).marginals().probabilities(1 if suffix == "uai" else "c")
        assert_allclose(found, gum.getPosterior(network, target="c").toarray(), atol=1e-5)


def test_a_markov_file_that_pyagrum_wrote_is_refused(gum, tmp_path):
    gum.saveMRF(gum.fastMRF("a--b"), str(tmp_path / "m.uai"))
    with pytest.raises(raybp.FormatError, match="pyAgrum wrote"):
        raybp.load(tmp_path / "m.uai")


@pytest.mark.parametrize("digits", [None, 3])
def test_a_uai_file_that_pgmpy_wrote(pgmpy, tmp_path, digits):
    from pgmpy.readwrite import UAIWriter

    network, random = BayesianNetwork(), np.random.default_rng(0)
    for name, size, parents, shape in [("a", 2, [], ()), ("b", 3, [], ()), ("c", 4, ["a", "b"], (2, 3))]:
        network.add_variable(name, size)
        network.add_table(name, random.dirichlet(np.ones(size), shape), parents)
    UAIWriter(to_pgmpy(network), round_values=digits).write(str(tmp_path / "m.uai"))
    found = raybp.load(tmp_path / "m.uai")
    assert found.parents(2) == [1, 0]
    assert_allclose(found.table(2).swapaxes(0, 1), network.table("c"), atol=1e-3)
