"""The structures, cases and options that fitting takes, in Python and on the command line."""

import contextlib
import json
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpy_em import (
    network,
)

import raybp
from raybp import tuning
from raybp.cli.app import main

pytestmark = pytest.mark.filterwarnings("error")


VISITS = "id,Age,Dose,Well\n1,age 10,2.0,yes\n2,age 9,10,no\n3,age 9,2,?\n4,NA,10, yes\n5,age 10,,no\n"
PAIRS = [("Dose", "Well"), ("Age", "Well")]


@pytest.fixture
def visits(tmp_path):
    (tmp_path / "visits.csv").write_text(VISITS)
    (tmp_path / "edges.csv").write_text("Parent;Child\nDose;Well\nAge;Well\n")
    return tmp_path / "visits.csv"


def test_every_form_of_structure_and_cases_gives_one_network(visits):
    first = raybp.fit(PAIRS, visits, missing="?")
    net = first.model
    assert [net.states(name) for name in net.variables] == [["2", "10"], ["no", "yes"], ["age 9", "age 10"]]
    assert net.parents("Well") == ["Dose", "Age"] and "left out: 'id'" in first.note
    table = pd.read_csv(visits, na_values="?")
    structures = nx.DiGraph(PAIRS), visits.with_name("edges.csv"), pd.DataFrame(PAIRS, columns=["from", "to"])
    for structure, cases in zip(structures, (table, iter(table.to_dict("records")), table), strict=True):
        assert_allclose(raybp.fit(structure, cases).model.table("Well"), net.table("Well"))
    ordered = table.assign(Age=pd.Categorical(table.Age, ["age 10", "age 9", "age 8"]))
    assert raybp.fit(PAIRS, ordered).model.states("Age") == ["age 10", "age 9", "age 8"]


def test_a_spreadsheet_with_weights_is_read_as_it_was_saved(tmp_path):
    (tmp_path / "a.csv").write_text("Cafés\n\nKIND;n\ncaf\u00e9;1,5\n;\ncafe\u0301;1,5\ntea;1\n;\n", "utf-8")
    net = raybp.fit([(None, "Kind")], tmp_path / "a.csv", weights="N", pseudocount=0).model
    assert net.states("Kind") == ["café", "tea"] and net.table("Kind").tolist() == [0.75, 0.25]


def test_doubtful_states_are_warned_of(visits):
    with pytest.warns(raybp.DataWarning, match=r"'\?' is taken for a state of Well"):
        raybp.fit(PAIRS, visits)
    with pytest.warns(raybp.DataWarning, match="'Aa', 'aa', which differ only in how"):
        assert raybp.fit([(None, "gene")], [{"gene": "aa"}, {"gene": "Aa"}]).model.states("gene") == [
            "Aa",
            "aa",
        ]


def test_codes_that_are_one_number_are_warned_of_and_a_network_keeps_them_apart():
    cases = [{"code": code} for code in ("1.1", "1.10", "1.10", "2", "2.0")]
    with pytest.warns(raybp.DataWarning, match="'1.1', '1.10' are one number"):
        assert raybp.fit([(None, "code")], cases).model.states("code") == ["1.1", "2"]
    assert raybp.fit([(None, "code")], cases[1:]).note is None
    net = raybp.BayesianNetwork()
    net.add_variable("code", ["1.1", "1.10"])
    assert_allclose(raybp.fit(net, cases[:3]).model.table("code"), [0.4, 0.6])


def test_only_the_empty_rows_at_the_end_of_a_file_are_no_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "CASES_PER_CHUNK", 3)
    (tmp_path / "cases.csv").write_text("a,b\nx,u\nx,v\nx,v\ny,u\n" + ",\n" * 500)
    fit = raybp.fit([("a", "b")], tmp_path / "cases.csv")
    assert_allclose(fit.model.table("b"), [[2 / 5, 3 / 5], [2 / 3, 1 / 3]])
    (tmp_path / "cases.csv").write_text("a,b\nx,u\n" + ",\n" * 7 + "y,v\ny,u\n,\n")
    frame = pd.read_csv(tmp_path / "cases.csv")[:-1]
    fits = [raybp.fit([("a", "b")], cases) for cases in (tmp_path / "cases.csv", frame)]
    assert_allclose(fits[0].log_likelihoods, fits[1].log_likelihoods)


def test_the_command_starts_a_cluster_only_once_the_cases_are_checked(tmp_path, monkeypatch, capsys):
    started = []

    def cluster(workers, **_):
        started.append(workers)
        return contextlib.nullcontext(raybp.SimulatedCluster(workers))

    def status(*words):
        monkeypatch.setattr(sys, "argv", ["raybp", "fit", *words, "--workers", "2", "--time-limit", "100"])
        with pytest.raises(SystemExit) as ended:
            sys.exit(main())
        return ended.value.code

    monkeypatch.setattr(raybp, "Cluster", cluster)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("parent,child\na,b\n")
    (tmp_path / "bad.csv").write_text("a,c\nx,u\n")
    (tmp_path / "good.csv").write_text("a,b\nx,u\ny,v\n,u\n")
    (tmp_path / "labels.csv").write_text("id,label\n9,1\n")
    raybp.import_edges(np.array([[0, 1]]), "m.raybp", states=2)
    assert (
        status("edges.csv", "bad.csv", "-o", "m.bif") == status("m.raybp", "labels.csv", "-o", "f.raybp") == 2
    )
    errors = capsys.readouterr().err
    assert not started and "no column 'b'" in errors and "no variable '9'" in errors
    assert not status("edges.csv", "good.csv", "-o", "m.bif") and started == [2]
    assert raybp.fit([("a", "b")], "good.csv", cluster=lambda: raybp.SimulatedCluster(2)).stats.actors


AB = network([[0], [0, 1]], [np.array([0.5, 0.5]), np.array([[0.4, 0.6], [0.2, 0.8]])])
ONE = [{"v0": 0, "v1": 1}]


@pytest.mark.parametrize(
    ("structure", "cases", "options", "message"),
    [
        ([("a", "b"), ("b", "c"), ("c", "a")], "unread.csv", {}, "has a cycle: . -> . -> . -> ."),
        ([("a", "a")], ONE, {}, "has a cycle: a -> a"),
        ([("v0", "v1")], [{"v0": None, "v1": 1}], {}, "The column 'v0' has no values"),
        (AB, [{"v0": None, "v1": 1}], {}, "The column 'v0' has no values"),
        ([("h", "v1")], ONE, {}, "There is no column 'h'.*--hidden h=2"),
        (AB, [*ONE, {"v1": "maybe"}], {}, "Case 1: Variable 'v1' has no state 'maybe'"),
        (AB, [{"vO": 0, "v1": 1}], {}, "no column for v0, and no variable for 'vO'"),
        (AB, [{"x": 0}], {}, "No column is a variable"),
        (AB, ONE, {"hidden": "v0"}, "named as hidden, but its column has values"),
        (AB, [], {}, "no cases"),
        ([("v0", "v1")], pd.DataFrame(columns=["v0", "v1"]), {}, "no cases"),
        (AB, ONE, {"weights": [-1]}, "Case 1 has the weight '-1'"),
        (AB, [ONE[0] | {"n": "many"}], {"weights": "n"}, "has the weight 'many'"),
        (AB, ONE, {"weights": [1, 2]}, "2 weights, but 1 cases"),
        (AB, ONE * 2, {"weights": [1]}, "1 weights, but more cases"),
        (AB, ONE, {"weights": "v0"}, "both the weights and a variable"),
        (AB, ONE, {"pseudocount": -1}, "pseudocount must be"),
        (AB, ONE, {"tied": ["v0", "v1"]}, "tied must be lists"),
        (AB, ONE, {"fixed": "v2"}, "no variable 'v2'"),
        (AB, "unread.csv", {"output": "fitted.xdsl"}, "can be read but not written"),
        (AB, "unread.csv", {"output": "nowhere/fitted.bif"}, "its folder does not exist"),
        (raybp.MarkovNetwork(), ONE, {}, "Only a belief network"),
        (nx.Graph([("v0", "v1")]), ONE, {}, "no directions"),
        (["v0", "v1"], ONE, {}, "but it holds 'v0'"),
        ([("v0", None)], ONE, {}, "The parent 'v0' has no child"),
        ([("vO", "v1")], ONE, {}, "There is no column 'vO'.*'v0'"),
        ([("v0", "v1")], pd.DataFrame(columns=["id", "v0", "v1"]), {}, "no cases"),
        ([], ONE, {}, "no variables"),
        ([(None, "id")], pd.DataFrame({"id": range(10_001)}), {}, "more than 10,000 different values"),
        ([(v, 30) for v in range(30)], pd.DataFrame(np.eye(31)), {}, "table of 30 would have 2,147,483,648"),
    ],
)
def test_bad_input_is_named(structure, cases, options, message):
    with pytest.raises(raybp.InputError, match=message):
        raybp.fit(structure, cases, **options)


def run_fit(folder, *words):
    command = [sys.executable, "-m", "raybp", "fit", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_the_command_writes_what_python_returns(visits):
    folder, options = visits.parent, ["--missing", "?", "--weights", "id", "--format", "json"]
    (folder / "edges.csv").write_text("parent,child\nH,Dose\nH,Well\n")
    done = run_fit(
        folder,
        "edges.csv",
        "visits.csv",
        "-o",
        "a.xmlbif",
        "--hidden",
        "H=p,q",
        "--max-iterations",
        "2",
        *options,
    )
    given = {
        "missing": "?",
        "weights": "id",
        "hidden": {"H": ["p", "q"]},
        "max_iterations": 2,
        "tolerance": 0,
    }
    fit = raybp.fit([("H", "Dose"), ("H", "Well")], visits, **given)
    assert done.returncode == 3 and "did not converge by iteration 2" in done.stderr
    assert json.loads(done.stdout)["log_likelihoods"] == fit.log_likelihoods
    assert_allclose(raybp.load(folder / "a.xmlbif").table("Well"), fit.model.table("Well"))
    done = run_fit(folder, "a.xmlbif", "visits.csv", "-o", "b.bif", "--hidden", "H")
    assert done.returncode == 2 and "visits.csv: Line 4: Variable 'Well' has no state '?'" in done.stderr
    assert not (folder / "b.bif").exists()
