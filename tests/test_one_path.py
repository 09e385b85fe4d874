"""Each feature works alike on every source of a model, and watching a run never changes it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal

import raybp
from raybp import tuning

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

NAMES, STATES = ["Zoë", "b", "c", ("d", 1)], ["off", "on"]
SCOPES = [[0, 1], [1, 2], [1, 3], [2]]  # A tree, so that every source's answer is exact.


def tree(seed=0, **conditions):
    random = np.random.default_rng(seed)
    return Spec([2] * 4, [(scope, random.normal(size=(2,) * len(scope))) for scope in SCOPES], **conditions)


def named(spec):
    graph = raybp.FactorGraph()
    for name in NAMES:
        graph.add_variable(name, STATES)
    for scope, logs in spec.factors:
        graph.add_factor([NAMES[v] for v in scope], np.exp(logs))
    return graph


@pytest.fixture(params=["memory", "small store", "large store"])
def source(request, tmp_path, monkeypatch):
    """A function that puts a model where an engine will find it."""
    if request.param == "large store":
        monkeypatch.setattr("raybp.store.model.SMALL_NODES", -1)

    def put(model):
        if request.param == "memory":
            return model
        raybp.save(model, tmp_path / "m.raybp", parts=2)
        return raybp.load(tmp_path / "m.raybp")

    return put


def written(path, text, encoding="utf-8"):
    path.write_text(text, encoding=encoding)
    return path


def parquet(path):
    pd.DataFrame({"variable": ["Zoë", "b"], "state": ["on", None]}).to_parquet(path)
    return path


FORMS = {
    "names": lambda _: {"evidence": {"Zoë": "on", "b": None, "c": np.nan}},
    "arrays": lambda _: {"evidence": (np.array([0, 1]), np.array([1, np.nan]))},
    "a DataFrame": lambda _: {"evidence": pd.DataFrame({"variable": ["Zoë"], "state": ["on"]})},
    "id,state": lambda at: {"evidence": written(at / "e.csv", "id,state\nZoë,on\nb,\n")},
    "another column": lambda at: {"evidence": written(at / "e.csv", "note;Variable;State\nx;Zoë;on\n")},
    "another case": lambda at: {"evidence": written(at / "e.csv", "variable,state\nZOË,ON\n")},
    "Parquet": lambda at: {"evidence": parquet(at / "e.parquet")},
    "cp1252": lambda at: {
        "evidence": written(at / "e.csv", "variable,state\nZoë,on\n", "cp1252"),
        "encoding": "cp1252",
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_evidence_means_the_same_on_every_source(source, form, tmp_path):
    post = raybp.Engine(source(named(tree())), tolerance=1e-12).marginals(**FORMS[form](tmp_path))
    joint = tree(evidence={0: 1}).log_joint()
    assert isinstance(post, raybp.results.Marginals)
    assert post.log_z == pytest.approx(log_marginal(joint, []))
    assert_allclose(post.flat, np.concatenate([marginal(joint, [v]) for v in range(4)]), atol=1e-9)
    assert post["d", 1]["on"] == pytest.approx(marginal(joint, [3])[1])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("B,on\nc,\nno. such,on", "line 4: There is no variable 'no. such'"),
        ("b,on\nZoë,off\n b's ,on", 'line 4: There is no variable "b\'s"'),
        ("b,on\nZoë,on\nc,of\nb,of", "line 4: Variable 'c' has no state 'of'"),
        ("b,on\nc,on\nB,off", "line 4: B was already given another state"),
    ],
)
def test_a_fault_in_a_table_of_evidence_has_its_line_on_every_source(source, rows, cause, tmp_path):
    engine = raybp.Engine(source(named(tree())))
    with pytest.raises(raybp.InputError, match=f"e.csv, {cause}"):
        engine.marginals(evidence=written(tmp_path / "e.csv", f"variable,state\n{rows}\n"))


@pytest.mark.parametrize("state", [None, np.nan, "", "NA"])
def test_an_unknown_state_is_no_intervention(cases, state):
    engine = raybp.Engine(raybp.load(cases / "farm.bif"))
    for do in ({"Feed": state}, pd.DataFrame({"variable": ["Feed"], "state": [state]})):
        with pytest.raises(raybp.InputError, match=r"do needs a state|has no state"):
            engine.marginals(do=do)


def test_text_is_never_taken_for_a_blank_or_for_a_position():
    graph = raybp.FactorGraph()
    graph.add_variable("c", ["1", " ", "3"])
    engine = raybp.Engine(graph)
    assert engine.marginals(evidence={"c": " "}).flat.tolist() == [0, 1, 0]
    with pytest.raises(raybp.InputError, match="needs integer states"):
        engine.marginals(evidence=([0], np.array(["1"], object)))
    rows = pd.DataFrame({"3": [7], "1": [1], " ": [2]})
    assert_allclose(engine.marginals(likelihood=([0], rows)).flat, [0.1, 0.2, 0.7])


def test_a_stream_of_cases_ends_if_its_model_is_replaced():
    engine = raybp.Engine(tree(0).build())
    stream = engine.stream_marginals([{0: 1}] * 30_000)
    next(stream)
    engine.set_model(tree(1).build())
    with pytest.raises(raybp.RunError, match="replaced"):
        next(stream)


@pytest.mark.parametrize("cluster", [None, raybp.SimulatedCluster(2)])
def test_every_source_writes_its_results_to_a_folder(source, cluster, tmp_path):
    engine, joint = raybp.Engine(source(named(tree())), tolerance=1e-12, cluster=cluster), tree().log_joint()
    engine.marginals(["b", "c"], output=tmp_path / "marginals")
    rows = pd.read_parquet(tmp_path / "marginals").sort_values(["variable", "state"])
    assert_allclose(rows.probability, [*marginal(joint, [1]), *marginal(joint, [2])], atol=1e-9)
    best = pickle.loads(pickle.dumps(engine.most_probable(output=tmp_path / "best")))
    expected = np.unravel_index(joint.argmax(), joint.shape)
    assert best.chosen.tolist() == list(expected)
    assert best.log_probability == pytest.approx(joint.max() - log_marginal(joint, []))
    assert pd.read_parquet(tmp_path / "best").set_index("variable").state["c"] == STATES[expected[2]]


@pytest.mark.parametrize("cluster", [None, raybp.SimulatedCluster(2)])
def test_every_source_gives_factor_beliefs_as_arrays(source, cluster):
    engine = raybp.Engine(source(named(tree())), tolerance=1e-12, cluster=cluster)
    beliefs, joint = engine.factor_beliefs(evidence={"c": "on"}), tree(evidence={2: 1}).log_joint()
    assert sorted(len(group.factors) for group in beliefs.groups) == [1, 3]
    for group in beliefs.groups:
        for factor, variables, table in zip(*group, strict=True):
            assert variables.tolist() == SCOPES[factor]
            assert_allclose([table, beliefs[factor].table], [marginal(joint, SCOPES[factor])] * 2, atol=1e-9)


@pytest.mark.parametrize("cluster", [None, raybp.SimulatedCluster(2)])
@pytest.mark.parametrize("options", [{}, {"schedule": "synchronous", "tolerance": 1e-12}])
def test_new_numbers_go_into_the_shards_that_are_loaded(options, cluster, monkeypatch):
    engine = raybp.Engine(tree(0).build(), cluster=cluster, **options)
    before = engine.marginals()
    with monkeypatch.context() as patch:
        patch.setattr(type(engine._solver.shards.runner), "load", None)
        engine.set_model(tree(1).build())
        assert_allclose(engine.marginals().probabilities(1), marginal(tree(1).log_joint(), [1]), atol=1e-9)
    assert_allclose(before.probabilities(1), marginal(tree(0).log_joint(), [1]), atol=1e-9)
    other = Spec([2, 3], [([0, 1], np.arange(6.0).reshape(2, 3))])
    engine.set_model(other.build())
    assert_allclose(engine.marginals().probabilities(1), marginal(other.log_joint(), [1]), atol=1e-9)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
@pytest.mark.parametrize(
    ("size", "limit", "method"), [(14, "1MiB", "junction-tree"), (30, None, "join-graph")]
)
def test_watching_a_run_changes_neither_its_method_nor_its_answer(
    task, size, limit, method, tmp_path, monkeypatch
):
    monkeypatch.setattr(tuning, "UNTIMED_SECONDS", 0.2)
    monkeypatch.setattr(tuning, "AUTO_SECONDS", 1.0)
    grid, answers = raybp.generate.ising(size, seed=1), []
    for watch in ({}, {"trace": "messages"}, {"checkpoint": tmp_path}, {"callback": lambda _: False}):
        # Too few rounds to converge, so the answer is refined.
        result = getattr(raybp.Engine(grid, memory_limit=limit, max_rounds=3, **watch), task)()
        assert result.stats.method == method
        answers.append(result.flat if task == "marginals" else result.chosen)
    assert_allclose(answers, [answers[0]] * 4, atol=1e-12)


@pytest.mark.parametrize("method", ["bp", "join-graph", "mean-field"])
def test_cases_on_a_graph_with_loops_are_answered_as_single_queries_are(method):
    engine = raybp.Engine(raybp.generate.ising(4, spread=0.5), method=method)
    cases = [{0: 1}, {}, {5: 0, 2: 1}]
    batch = engine.batch_marginals(cases)
    assert_allclose(batch.table, [engine.marginals(evidence=case).flat for case in cases], atol=1e-9)
    assert batch.errors == [None] * 3 and batch.exact == (method == "join-graph")


def test_a_case_that_does_not_converge_says_so_in_its_own_row():
    engine = raybp.Engine(raybp.generate.ising(3), schedule="synchronous", max_rounds=3)
    batch = engine.batch_marginals([dict.fromkeys(range(9), 0), {}])
    assert batch.errors == [None, "Propagation did not converge."] and not batch.converged
