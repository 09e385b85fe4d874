import gzip

import numpy as np
import pytest
from format_samples import BIF, JOINT, TABLE, joint, written
from numpy.testing import assert_allclose, assert_array_equal

from raybp import load, save
from raybp.errors import FormatError
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork


def network_with(states, name="v"):
    network = BayesianNetwork()
    network.add_variable("child", ["only"])
    network.add_variable(name, states)
    network.add_table("child", np.ones((len(states), 1)), [name])
    network.add_table(name, np.random.default_rng(0).dirichlet(np.ones(len(states))))
    return network


@pytest.mark.parametrize("name", ["m.bif", "m.xmlbif", "m.uai", "m.fg", "m.XML.gz", "m.uai.GZ"])
def test_a_network_is_read_back(tmp_path, name):
    save(load(written(tmp_path, "in.bif", BIF)), tmp_path / name)
    assert_allclose(joint(load(tmp_path / name)), JOINT, rtol=1e-15)
    if name.lower().endswith(".gz"):
        assert b"0.02 0.98 0.1 0.9" in gzip.decompress((tmp_path / name).read_bytes())


@pytest.mark.parametrize("suffix", ["bif", "xmlbif"])
@pytest.mark.parametrize("name", ["v", "blood pressure", "a|b", "table", "x, (y)"])
def test_names_and_digits_survive(tmp_path, suffix, name):
    states = [
        "<5",
        "a, b",
        "(0,5]",
        "x;y",
        "{z}",
        "é",
        "a//b",
        "/*",
        "1",
        "0",
        "R&D",
        "default",
        "a\\",
        "a  b",
    ]
    network = network_with(states, name)
    save(network, tmp_path / f"m.{suffix}")
    again = load(tmp_path / f"m.{suffix}")
    assert (again.name, again.variables, again.states(name)) == ("", ["child", name], states)
    assert_array_equal(joint(again), joint(network))


@pytest.mark.parametrize("suffix", ["bif", "bifxml"])
def test_pyagrum_reads_what_we_write(tmp_path, suffix):
    pyagrum = pytest.importorskip("pyagrum")
    save(load(written(tmp_path, "in.bif", BIF)), tmp_path / f"m.{suffix}")
    peer = pyagrum.loadBN(str(tmp_path / f"m.{suffix}"))
    table = [[peer.cpt("C")[{"A": a, "B": b}] for b in ("on", "off")] for a in ("s", "m", "l")]
    assert_allclose(table, TABLE, atol=1e-7)


@pytest.mark.parametrize("suffix", ["uai", "fg"])
def test_logs_constants_shared_tables_and_lone_variables_survive(tmp_path, suffix):
    graph = FactorGraph()
    graph.add_variables(4, [2, 3, 3, 4])
    graph.add_factors([[1, 0], [2, 0]], log_tables=[[0, -np.inf], [1, 2], [-3, 4]])
    graph.add_factor([], 2.5)
    graph.add_factor([2, 1], np.arange(9).reshape(3, 3))
    save(graph, tmp_path / f"m.{suffix}")
    assert_array_equal(joint(load(tmp_path / f"m.{suffix}")), joint(graph))


def test_libdai_keeps_integer_labels(tmp_path):
    text = "1\n\n2\n70 1\n3 2\n2\n1 5.0\n3 7.0\n"
    save(load(written(tmp_path, "in.fg", text)), tmp_path / "out.fg")
    assert (tmp_path / "out.fg").read_text() == text


def markov(energy):
    model = MarkovNetwork()
    model.add_variable("x")
    model.add_factor("x", energy=[0, energy])
    return model


def folded():
    network = BayesianNetwork()
    network.add_variable("x")
    network.add_table("x", [0, 0.995], normalise=False)
    return network


@pytest.mark.parametrize(
    ("model", "suffix", "cause"),
    [
        (markov(1), "bif", "undirected"),
        (markov(1), "xmlbif", "undirected"),
        (markov(-800), "uai", r"\(x\) has the log-value 800, which would overflow"),
        (markov(720), "fg", "underflow"),
        (folded(), "bif", "table of x sums to 0.995"),
        (network_with(['5"', "b"]), "bif", "double quotes"),
        (network_with([" a", "b"]), "xmlbif", "start or end with a space"),
        (network_with(["", "b"]), "xmlbif", "not be empty"),
        (network_with(["\ud800", "b"]), "bif", "cannot be written as UTF-8"),
        (folded(), "net", "read but not written"),
        (folded(), "xdsl", "read but not written"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_the_old_file_kept(tmp_path, model, suffix, cause):
    path = written(tmp_path, f"m.{suffix}", "old")
    with pytest.raises(FormatError, match=cause):
        save(model, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_uai_keeps_folded_evidence(tmp_path):
    save(folded(), tmp_path / "m.uai")
    assert_array_equal(load(tmp_path / "m.uai").table(0), [0, 0.995])
