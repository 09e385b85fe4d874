"""The engine's contract: names, options, limits, claims and results."""

import gc
import json
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import raybp


@pytest.fixture
def farm(cases):
    return raybp.load(cases / "farm.bif")


def dense(count):
    graph = raybp.FactorGraph()
    graph.add_variables(count)
    graph.add_factors(np.transpose(np.triu_indices(count, 1)), [[1.01, 1], [1, 1.02]])
    return graph


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ({"evidence": {"Sol": "rich"}}, "no variable 'Sol'. Did you mean 'Soil'"),
        ({"evidence": {"Soil": "Rich"}}, "no state 'Rich'. Did you mean 'rich'"),
        ({"evidence": {"Soil": 0}}, "no state '0'"),
        ({"evidence": {0: "rich"}}, "no variable '0'"),
        ({"evidence": ["Soil"]}, "must be a dict"),
        ({"evidence": ([0], [2])}, "has 2 states"),
        ({"evidence": ([9], [0])}, "ids from 0 to 3"),
        ({"evidence": {"Feed": "yes"}, "do": {"Feed": "no"}}, "cannot be both no and yes"),
        ({"likelihood": {"Soil": [1]}}, "each of its 2 states"),
        ({"likelihood": {"Soil": {"rich": 1}}}, "each of its 2 states"),
        ({"likelihood": {"Soil": [1, -1]}}, "not negative"),
        ({"likelihood": {"Soil": [1, float("nan")]}}, "finite"),
        ({"likelihood": {"Soil": [0, 0]}}, "probability zero"),
        ({"likelihood": {"Soil": [0, 1]}, "evidence": {"Soil": "rich"}}, "probability zero"),
    ],
)
def test_a_bad_query_names_its_cause_and_the_error_pickles(farm, query, cause):
    with pytest.raises(raybp.InputError, match=cause) as caught:
        raybp.Engine(farm).marginals(**query)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "junction_tree"}, "Did you mean 'junction-tree'"),
        ({"schedule": "residul"}, "Did you mean 'residual'"),
        ({"method": "junction-tree", "schedule": "residual"}, "need method='bp'"),
        ({"method": "bp", "schedule": "dataflow"}, "has loops"),
        ({"damping": 1}, "not including 1"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"max_rounds": 0.5}, "whole number"),
        ({"memory_limit": "lots"}, "not a size"),
        ({"order": ["Soil", "Soil"]}, "twice"),
        ({"actor_per_node": True}, "needs a cluster"),
    ],
)
def test_a_bad_option_names_its_cause(farm, options, cause):
    with pytest.raises(raybp.InputError, match=cause):
        raybp.Engine(farm, **options).marginals()


def test_do_needs_a_belief_network():
    with pytest.raises(raybp.InputError, match="undirected"):
        raybp.Engine(dense(3)).marginals(do={0: 1})


def test_names_and_arrays_give_the_same_query(farm):
    engine = raybp.Engine(farm)
    named = engine.marginals(evidence={"Crop": "small"}, likelihood={"Soil": {"poor": 0.2, "rich": 0.9}})
    assert named == engine.marginals(evidence=([3], [1]), likelihood=([0], [[0.9, 0.2]]))


def test_an_engine_keeps_the_model_as_it_was(farm):
    engine = raybp.Engine(farm)
    before = engine.marginals()
    engine.marginals(do={"Feed": "yes"})
    assert farm.parents("Feed") == ["Soil"]
    farm.add_variable("Rain")
    assert engine.marginals() == before


def test_a_forced_exact_method_is_refused_before_allocating():
    engine = raybp.Engine(raybp.generate.ising(60), method="junction-tree", memory_limit="1GiB")
    raybp.Engine(dense(4)).plan()
    tracemalloc.start()
    with pytest.raises(raybp.TooLargeError, match=r"limit is 1 GiB.*largest clique.*'bp'"):
        engine.marginals()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27
    assert not engine.plan().fits


def test_auto_says_when_it_approximates():
    with pytest.warns(raybp.ApproximationWarning, match="approximate") as caught:
        post = raybp.Engine(dense(70), time_limit=1).marginals()
    assert caught[0].filename == __file__
    assert not post.exact and "approximate" in repr(post) and "approximate" in post.note


def test_a_few_variables_prune_the_network_but_not_the_evidence(cases):
    net = raybp.load(cases / "sensors301.bif")
    engine = raybp.Engine(net, method="elimination")
    assert engine.plan(["s0"]).entries == 4
    lamp = raybp.Engine(raybp.load(cases / "lamp.bif"), method="elimination")
    with pytest.raises(raybp.ImpossibleEvidenceError):
        lamp.marginals(["Switch"], evidence={"Lamp": "yes", "Power": "no"})


def test_plan_shows_what_an_order_costs():
    graph = raybp.FactorGraph()
    graph.add_variables(12)
    graph.add_factors([[0, leaf] for leaf in range(1, 12)], [[2, 1], [1, 2]])
    hub_first, free = (
        raybp.Engine(graph, method="elimination", order=order).plan(task="logz") for order in ([0], None)
    )
    assert (hub_first.width, free.width) == (11, 1)


def test_a_new_query_recomputes_only_what_it_changes():
    engine = raybp.Engine(raybp.generate.tree(2000))
    first, second = engine.log_z(), engine.log_z(evidence={1999: 0})
    assert 0 < second.stats.updates < first.stats.updates / 10
    assert second.value == raybp.Engine(raybp.generate.tree(2000)).log_z(evidence={1999: 0}).value


def test_results_outlive_their_engine_and_pickle(farm):
    with raybp.Engine(farm, cluster=raybp.SimulatedCluster(2)) as engine:
        post, best = (
            engine.marginals(evidence={"Crop": "big"}),
            engine.most_probable(evidence={"Crop": "big"}),
        )
    del engine
    gc.collect()
    assert pickle.loads(pickle.dumps(post)) == post
    assert pickle.loads(pickle.dumps(best)).log_probability == pytest.approx(best.log_score - post.log_z)


def test_one_engine_serves_several_threads(farm):
    engine, queries = raybp.Engine(farm), [{"Crop": state} for state in ("big", "small")] * 50
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda evidence: engine.marginals(evidence=evidence), queries))
    assert found == [engine.marginals(evidence=evidence) for evidence in queries]


def test_a_model_with_no_variables_has_its_constant():
    graph = raybp.FactorGraph()
    graph.add_factor([], 5.0)
    for options in ({}, {"schedule": "synchronous"}):
        assert raybp.Engine(graph, **options).log_z().value == pytest.approx(np.log(5))


def test_every_result_displays_with_names_kept_as_text():
    net, name = raybp.BayesianNetwork(), "<script>x</script>"
    net.add_variable(name, ["<b>", "b"])
    net.add_variable("y")
    net.add_table(name, [0.4, 0.6])
    net.add_table("y", [[0.1, 0.9], [0.5, 0.5]], [name])
    engine = raybp.Engine(net)
    asks = [
        engine.marginals,
        engine.most_probable,
        engine.log_z,
        engine.factor_beliefs,
        engine.clique_marginals,
    ]
    results = [ask() for ask in asks] + [
        engine.joint([name, "y"]),
        engine.sample(3),
        engine.effect(name, "y"),
    ]
    for result in [*results, engine.batch_marginals([{"y": 0}])]:
        assert "<script" not in result._repr_html_() and "<b>" not in result._repr_html_()
        assert len(result.to_pandas()) and result.to_dict()["exact"] and "object at" not in repr(result)
    assert "&lt;script" in engine.junction_tree()._repr_html_()
    assert "width" in engine.plan()._repr_html_()


@pytest.fixture
def labels():
    """States that a careless reader would take for booleans, numbers, positions or gaps."""
    net = raybp.BayesianNetwork()
    for name, states in {
        "flag": ["TRUE", "FALSE"],
        "count": ["2", "1", "0"],
        "kind": ["None", "NA", "é"],
    }.items():
        net.add_variable(name, states)
        net.add_table(name, np.full(len(states), 1 / len(states)))
    return raybp.Engine(net)


def test_a_dataframe_means_what_its_owner_expects(labels):
    frame = pd.DataFrame(
        {"id": [7, 8], "flag": [True, False], "Count ": [0.0, np.nan], "kind": ["None", None]},
        index=["a", "b"],
    )
    batch = labels.batch_marginals(frame, keep="id")
    assert_allclose(batch.table, [[1, 0, 0, 0, 1, 1, 0, 0], [0, 1] + [1 / 3] * 6])
    assert batch.to_pandas()["id"].to_dict() == {"a": 7, "b": 8}


@pytest.mark.parametrize(
    ("cases", "cause"),
    [
        ([{"flg": "TRUE"}], "'flg' is not a variable.*Did you mean 'flag'"),
        ([{"kind": 1}], "Case 0.*no state '1'"),
        ([{"flag": "TRUE", "FLAG": "TRUE"}], "the same variable"),
        ([["TRUE"]], "list of dicts"),
    ],
)
def test_bad_cases_name_their_cause(labels, cases, cause):
    with pytest.raises(raybp.InputError, match=cause):
        labels.batch_marginals(cases)


def test_a_long_table_streams_in_constant_memory(labels, tmp_path):
    peaks = []
    for count in (1, 40_000, 160_000):
        (tmp_path / "cases.csv").write_text("flag,count,kind\n" + "TRUE,,NA\n" * count)
        tracemalloc.start()
        assert sum(map(len, labels.stream_marginals(tmp_path / "cases.csv"))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_query_in_this_process_loads_no_heavy_library(cases):
    path = str(cases / "farm.bif")
    script = f"import sys, raybp; raybp.Engine(raybp.load({path!r})).marginals(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "llvmlite" in loaded
    assert not {
        "ray",
        "networkx",
        "matplotlib",
        "pandas",
        "pyarrow",
        "pymetis",
        "raybp.methods.loopy.shard",
    } & set(loaded)


def test_narrow_and_nullable_columns_of_a_dataframe():
    net = raybp.BayesianNetwork()
    net.add_variable("dose", ["0.1", "0.2"])
    net.add_table("dose", [0.5, 0.5])
    frame = pd.DataFrame({"dose": np.float32([0.2, np.nan]), "id": pd.array([4, None], "Int64")})
    batch = raybp.Engine(net).batch_marginals(frame, keep="id")
    assert batch.table.tolist() == [[0, 1], [0.5, 0.5]]
    assert [case["kept"]["id"] for case in json.loads(json.dumps(batch.to_dict()))["cases"]] == [4, None]
