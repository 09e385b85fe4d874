"""Row by row: other spellings of unknown, best assignments, joints, filled tables and scores."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, random_spec
from test_cli import run  # noqa: F401

import raybp


@pytest.mark.parametrize("form", ["dicts", "frame", "csv"])
def test_missing_names_other_spellings_of_unknown(form, cases, tmp_path):
    engine = raybp.Engine(raybp.load(cases / "farm.bif"))
    rows = [{"Weeds": " ? ", "Feed": "yes"}, {"Weeds": "yes", "Feed": -1.0}, {"Weeds": "n/A", "Feed": "no"}]
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv")
    table = {"dicts": rows, "frame": pd.DataFrame(rows), "csv": tmp_path / "t.csv"}[form]
    found = engine.batch_marginals(table, missing=["?", -1, "N/a", "no"])
    assert_allclose(found.table, engine.batch_marginals([{"Feed": "yes"}, {"Weeds": "yes"}, {}]).table)
    with pytest.raises(raybp.InputError, match=r"no state '-1'|no state '-1.0'") as error:
        engine.batch_marginals(table, missing="?")
    assert "--missing" in str(error.value)
    with pytest.raises(raybp.InputError, match="missing must be"):
        engine.batch_marginals(table, missing={"Weeds": "?"})


def test_missing_on_the_command_line(run, tmp_path):  # noqa: F811
    (tmp_path / "t.csv").write_text("Weeds,Feed\n?,yes\n")
    assert run("logz", "farm.bif", "--cases", tmp_path / "t.csv").status == 4
    assert run("logz", "farm.bif", "--cases", tmp_path / "t.csv", "--missing", "?").status == 0


def random_cases(spec, seed, count=9):
    random, share = np.random.default_rng(seed), (0.1, 0.4)[seed % 2]
    states = [{v: int(random.integers(size)) for v, size in enumerate(spec.sizes)} for _ in range(count)]
    cases = [{v: s for v, s in each.items() if random.random() < share} for each in states]
    asked = random.permutation(len(spec.sizes))[: random.integers(1, 5)].tolist()
    return cases, asked, [spec.log_joint() + Spec(spec.sizes, [], evidence=c).log_joint() for c in cases]


PLACES = {
    "kernel": {},
    "simulated": {"cluster": raybp.SimulatedCluster(2)},
    "one by one": {"trace": "messages"},
}


@pytest.mark.parametrize("seed", range(60))
def test_best_assignments_and_joints_match_enumeration_case_by_case(seed, monkeypatch):
    monkeypatch.setattr("raybp.tuning.CASES_PER_CHUNK", 4)
    monkeypatch.setattr("raybp.tuning.GREEDY_ENTRIES_PER_END", 200 if seed % 4 else 1e-3)
    spec = random_spec(seed, most=6)
    if spec.log_joint().max() == -np.inf:
        return
    cases, asked, joints = random_cases(spec, seed)
    engine = raybp.Engine(spec.build(), **list(PLACES.values())[max(seed % 5 - 2, 0)])
    for named in (None, asked):
        best, ids = engine.batch_most_probable(cases, named, **spec.query), named or range(len(spec.sizes))
        assert best.optimal and list(best.to_pandas().columns) == [*ids, "log_score", "error"]
        for row, joint in enumerate(joints):
            scores, states = log_marginal(joint, ids), tuple(best.states(list(ids))[row])
            assert_allclose(best.log_score[row], scores.max(), rtol=1e-9, atol=1e-9)
            if scores.max() > -np.inf:
                assert_allclose(scores[states], scores.max(), rtol=1e-9, atol=1e-9)
            else:
                assert set(states) == {-1} and "Impossible" in best.errors[row]
    found = engine.batch_joint(cases, asked, **spec.query)
    for row, joint in enumerate(joints):
        assert_allclose(found.log_z[row], log_marginal(joint, []), rtol=1e-9, atol=1e-9)
        expected = marginal(joint, asked) if joint.max() > -np.inf else 0
        assert_allclose(found.probabilities()[row], expected, atol=1e-9)


@pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")
def test_best_assignments_with_kinds_likelihoods_and_max_sum():
    code = raybp.FactorGraph()
    bits = code.add_variables(8, 2)
    code.add_factor(bits, raybp.kinds.Parity())
    weights = np.random.default_rng(0).random((20, 8, 2))
    words = np.array([word for word in np.ndindex(*[2] * 8) if not sum(word) % 2])
    expected = words[weights[:, np.arange(8), words].prod(axis=2).argmax(axis=1)]
    for options in ({}, {"schedule": "synchronous"}):
        found = raybp.Engine(code, **options).batch_most_probable(likelihoods=(bits, weights))
        assert found.table.tolist() == expected.tolist() and found.optimal == (not options)


@pytest.fixture
def ferry():
    net = raybp.BayesianNetwork()
    net.add_variable("Wind", ["calm", "gale"])
    net.add_variable("Ferry", ["runs", "stays"])
    net.add_variable("Flag", ["down", "up"])
    net.add_table("Wind", [0.7, 0.3])
    net.add_table("Ferry", [[0.9, 0.1], [0.2, 0.8]], "Wind")
    net.add_table("Flag", [[1, 0], [0, 1]], "Wind")
    return net


TRIPS = "id,Wind,ferry,Flag\n1,calm,runs,\n2,gale,runs,?\n3,,STAYS,\n4,calm,,\n5,calm,runs,up\n"


@pytest.mark.parametrize("call", ["marginals", "most_probable", "joint"])
@pytest.mark.parametrize("asked", [["Ferry"], ["Flag", "Ferry"]])
def test_a_kept_truth_is_scored(ferry, call, asked, monkeypatch):
    monkeypatch.setattr("raybp.tuning.CASES_PER_CHUNK", 2)
    query, table = getattr(raybp.Engine(ferry), f"batch_{call}"), pd.read_csv(io.StringIO(TRIPS))
    found = query(table, asked, keep=["id", "Ferry"], missing="?")
    (score,) = found.scores.values()
    assert (score.cases, score.accuracy) == (3, pytest.approx(1 / 3))
    assert score.log_loss == pytest.approx(-np.log([0.9, 0.2, 0.31]).mean())
    assert found.to_dict()["scores"]["Ferry"]["cases"] == 3 and len(set(found.columns)) == len(found.columns)
    with pytest.raises(raybp.InputError, match="no state 'sank'"):
        query([{"Ferry": "sank"}], asked, keep="Ferry")


def test_the_truth_stands_beside_the_prediction(ferry):
    cases = pd.DataFrame({"Wind": ["gale", "calm"], "Flag": ["down", None]}, index=[7, 9])
    found = raybp.Engine(ferry).batch_most_probable(cases, ["Flag", "Ferry"], keep="Flag")
    expected = {"Flag (true)": "down", "Flag": "up", "Ferry": "stays"}
    assert found.to_pandas().loc[7][:3].to_dict() == expected and found["Ferry"].tolist() == ["stays", "runs"]
    assert found.scores["Flag"].log_loss == np.inf and json.dumps(found.to_dict(), allow_nan=False)


def test_blanks_are_filled_with_hidden_variables_summed_out():
    net = raybp.BayesianNetwork()
    net.add_variable("Hidden", 3)
    net.add_variable("Seen", ["a", "b"])
    net.add_table("Hidden", [0.4, 0.3, 0.3])
    net.add_table("Seen", [[1, 0], [0, 1], [0, 1]], "Hidden")
    engine, cases = raybp.Engine(net), [{"Seen": None, "id": 1}, {"Seen": "A", "id": 2}]
    assert engine.batch_most_probable(cases, keep="id")["Seen"].tolist() == ["a", "a"]
    filled = engine.batch_most_probable(cases, keep="id", fill=True).to_pandas()
    assert filled.to_dict("list") == {"Seen": ["b", "a"], "id": [1, 2]}
    added = engine.batch_most_probable(cases, "Hidden", keep="id", fill=True)
    assert list(added.rows()) == [[None, 1, 0], ["A", 2, 0]] and added.columns == ["Seen", "id", "Hidden"]


def test_cases_on_the_command_line(run, ferry, tmp_path):  # noqa: F811
    raybp.save(ferry, tmp_path / "m.bif")
    (tmp_path / "t.csv").write_text(TRIPS + "6,storm,,\n")
    given = tmp_path / "m.bif", "--cases", tmp_path / "t.csv", "--keep", "id", "--missing", "?"
    filled = run("map", *given, "--fill", "--format", "csv")
    assert filled.out.split() == [
        *["id,Wind,ferry,Flag", "1,calm,runs,down", "2,gale,runs,up", "3,gale,stays,up", "4,calm,runs,down"],
        *["5,calm,runs,up", "6,storm,,"],
    ]
    assert filled.status == 4 and "2 of 6" in filled.err and "The first: Impossible" in filled.err
    scored = run("map", *given, "Ferry", "--keep", "Ferry")
    assert "accuracy 0.3333 (1 of 3), log loss 0.9620" in scored.err and "Ferry (true)" in scored.out
    best = json.loads(run("map", *given, "Flag", "Ferry", "--format", "json").out)["cases"]
    assert best[2]["assignment"] == {"Flag": "up", "Ferry": "stays"} and best[5]["assignment"] is None
    assert best[2]["log_score"] == pytest.approx(np.log(0.24))
    joint = json.loads(run("joint", *given, "Ferry", "Wind", "--format", "json").out)
    assert_allclose(joint["cases"][2]["table"], [[0, 0], [7 / 31, 24 / 31]])
    assert joint["variables"] == ["Ferry", "Wind"]
    for command in (["map"], ["map", "--fill"], ["joint", "Ferry", "Wind"]):
        assert run(command[0], *given, *command[1:], "-o", tmp_path / "o.parquet").status == 4
        assert pd.read_parquet(tmp_path / "o.parquet")["id"].tolist() == list("123456")
    assert run("map", *given, "-k", 2).status == run("map", given[0], "--fill").status == 2
    assert run("map", *given, "-o", tmp_path / "t.csv").status == 2
