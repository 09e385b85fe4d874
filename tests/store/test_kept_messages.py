"""Explanations against plain sum-product; warm starts; and results that are opened again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from store_helpers import command, in_parts, shuffled_grid, stored
from typed_graphs import Graph, edge_rows, propagate

import raybp
from raybp.files.folder import Folder
from raybp.files.staging import StagedWrite

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("raybp.methods.loopy.kept._NUMBERS_PER_CHUNK", 16)


def simulated(workers):
    return raybp.SimulatedCluster(workers) if workers > 1 else None


def marginal_of(frame):
    total = frame.iloc[:, 2:].sum().to_numpy()
    return np.exp(total - total.max()) / np.exp(total - total.max()).sum()


@pytest.mark.parametrize("seed", range(12))
def test_an_explanation_has_the_messages_of_plain_sum_product(tmp_path, monkeypatch, seed):
    if seed % 2:
        in_parts(monkeypatch)
    graph = Graph.draw(seed, rows=14, spread=0.25)
    variables, factors = graph.factors()
    seen = {name: variables[name][1] for name in list(variables)[:2]}
    store = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=2)
    engine = raybp.Engine(store, tolerance=1e-11, cluster=simulated(1 + seed // 4))
    engine.marginals(evidence=seen, output=tmp_path / "out", keep_messages=True)
    shutil.rmtree(tmp_path / "m.raybp")
    post, (beliefs, heard) = raybp.load(tmp_path / "out"), propagate(variables, factors, seen)
    assert len(pd.read_parquet(tmp_path / "out")) == sum(map(len, variables.values()))
    for name, states in variables.items():
        frame = post.explain(name).to_pandas()
        assert list(frame.columns) == ["source", "type", *states]
        assert_allclose([marginal_of(frame), post.probabilities(name)], [beliefs[name]] * 2, atol=1e-8)
        found = sorted((source, kind, np.round(logs, 6).tolist()) for source, kind, *logs in frame.to_numpy())
        priors = [logs - logs.max() for scope, _, logs in factors if scope == (name,)] or [
            np.zeros(len(states))
        ]
        expected = [*heard[name], ("prior", "prior", priors[0])]
        expected += [("evidence", "evidence", np.where(np.arange(len(states)) == 1, 0, -np.inf))] * (
            name in seen
        )
        assert found == sorted((source, kind, np.round(logs, 6).tolist()) for source, kind, logs in expected)
        assert frame.iloc[:, 2:].min(axis=1).is_monotonic_increasing


@pytest.mark.parametrize("workers", [1, 3])
def test_any_model_is_explained_under_any_conditions(workers):
    net = raybp.load(Path(__file__).parents[2] / "examples" / "clinic.bif")
    conditions = {"evidence": {"Cough": "yes"}, "do": {"Antiviral": "yes"}, "likelihood": {"Flu": [3, 1]}}
    post = raybp.Engine(net, cluster=simulated(workers)).marginals(keep_messages=True, **conditions)
    for name in net.variables:
        assert_allclose(marginal_of(post.explain(name).to_pandas()), post.probabilities(name), atol=1e-9)
        assert post.explain(name).strongest(1).marginal == pytest.approx(dict(post[name]))
    parents = next(f.scope[:-1] for f in net.factors() if f.scope[-1] == "Antiviral")
    assert ", ".join(parents) not in post.explain("Antiviral").sources
    assert pickle.loads(pickle.dumps(post)).explain("Flu").sources == post.explain("Flu").sources


def test_messages_beyond_the_range_of_floats_keep_their_logs():
    model = raybp.FactorGraph()
    model.add_variables(["a", "b", "c"], states=["off", "on"])
    model.add_factors([["a"], ["c"]], log_tables=[[0, 9000], [5000, 0]])
    model.add_factors([["a", "b"], ["b", "c"]], log_tables=[2000 * np.eye(2), 1999 * np.eye(2)])
    found = raybp.Engine(model).marginals(keep_messages=True).explain("b")
    assert found.sources == ["a", "c", "prior"]
    assert_allclose(found.log_messages, [[-2000, 0], [0, -1999], [0, 0]])


def test_an_explanation_reads_few_of_the_files(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    raybp.Engine(stored(shuffled_grid(12), tmp_path)).marginals(output=tmp_path / "out", keep_messages=True)
    read, honest = [], Folder.read_checked
    monkeypatch.setattr(
        Folder, "read_checked", lambda self, file: read.append(file.name) or honest(self, file)
    )
    assert len(raybp.load(tmp_path / "out").explain(5).sources) in (3, 4, 5)
    assert sum(name.endswith("npz") for name in read) <= 5 < len(list((tmp_path / "out").glob("*.npz"))) / 8


@pytest.mark.parametrize("seed", range(12))
def test_a_warm_start_takes_up_every_message_on_any_shards(tmp_path, monkeypatch, seed):
    if seed % 3:
        in_parts(monkeypatch)
    if seed > 8:  # The driver relays the files.
        monkeypatch.setattr(StagedWrite, "is_in_reach", lambda _: False)
    graph, out = Graph.draw(seed, size=30, rows=40), tmp_path / "out"
    store = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=3)
    seen = {store.variables[0]: store.states(store.variables[0])[0]}
    cold = raybp.Engine(store, tolerance=1e-10, cluster=simulated(1 + seed % 4)).marginals(
        evidence=seen, output=out, keep_messages=True
    )
    again = raybp.import_graph(graph.spec, tmp_path / "other.raybp", parts=2)
    for model, workers in ((store, 1), (store, 5), (again, 2)):
        warm = raybp.Engine(model, warm_start=out, cluster=simulated(workers)).marginals(evidence=seen)
        assert warm.converged and warm.stats.rounds == 1 < cold.stats.rounds
    store = store.update(edges={"kind0": edge_rows(np.random.default_rng(0), 33, 3)})
    warm, fresh = (
        raybp.Engine(store, method="bp", warm_start=start, tolerance=1e-9, cluster=simulated(3)).marginals(
            output=output, keep_messages=True
        )
        for start, output in ((out, out), (False, None))
    )
    assert_allclose(warm.flat, fresh.flat, atol=1e-7)


def test_a_model_in_memory_starts_from_the_messages_of_its_store(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    model = shuffled_grid(12)
    raybp.Engine(stored(model, tmp_path), tolerance=1e-10).marginals(
        output=tmp_path / "out", keep_messages=True
    )
    assert (
        raybp.Engine(model, warm_start=tmp_path / "out", cluster=simulated(2)).marginals().stats.rounds == 1
    )


def test_a_warm_start_works_only_where_something_moved(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    monkeypatch.setattr("raybp.methods.loopy.kept._NUMBERS_PER_CHUNK", 2**14)
    sites = np.arange(120**2).reshape(120, 120)
    pairs = np.vstack([np.stack([a[1:].ravel(), a[:-1].ravel()], 1) for a in (sites, sites.T)])
    scores = {"id": sites.ravel(), "score": np.random.default_rng(0).random(sites.size)}
    store = raybp.import_edges(pairs, tmp_path / "m.raybp", coupling=[[2, 1], [1, 2]], priors=scores)
    raybp.Engine(store).marginals(output=tmp_path / "out", keep_messages=True)
    store = store.update(edges=[(0, 7000), (9, 99_999)])
    warm, cold = (raybp.Engine(store, warm_start=start).marginals() for start in (tmp_path / "out", False))
    assert warm.converged and warm.stats.updates < cold.stats.updates / 5
    assert_allclose(warm.flat, cold.flat, atol=1e-5)


def test_a_zero_of_the_earlier_query_does_not_outlive_its_evidence(tmp_path):
    ring = raybp.FactorGraph()
    ring.add_variables(3, states=3)
    ring.add_factors([[0, 1], [1, 2], [2, 0]], np.eye(3))
    raybp.Engine(ring).marginals(evidence={0: 0}, output=tmp_path / "out", keep_messages=True)
    engine = raybp.Engine(ring, warm_start=tmp_path / "out")
    assert (
        engine.marginals(evidence={1: 2})[0][2] == 1
        and engine.most_probable(evidence={1: 1}).assignment[0] == 1
    )


def test_what_cannot_keep_or_use_messages_says_so(tmp_path):
    grid = raybp.generate.ising(3)
    post = raybp.Engine(grid).marginals(output=tmp_path / "plain")
    raybp.Engine(grid).marginals(output=tmp_path / "kept", keep_messages=True)
    (other := raybp.FactorGraph()).add_variables(["a", "b", "c"])
    other.add_factors([[0, 1], [1, 2], [2, 0]], np.ones((2, 2)))
    for work, message in {
        lambda: post.explain(0): "keep_messages=True",
        lambda: raybp.Engine(grid, warm_start=tmp_path / "plain"): "keep_messages=True",
        lambda: raybp.Engine(grid, warm_start=tmp_path / "none"): "does not exist",
        lambda: raybp.Engine(
            other, warm_start=tmp_path / "kept"
        ).marginals(): "none of this model's variables",
        lambda: raybp.Engine(grid, method="junction-tree").marginals(
            keep_messages=True
        ): "Only belief propagation",
        lambda: raybp.Engine(grid).marginals([0], keep_messages=True): "name none",
        lambda: raybp.load(tmp_path / "kept").explain(9): "no variable '9'",
    }.items():
        with pytest.raises(raybp.InputError, match=message):
            work()
    for file in (tmp_path / "kept").glob("*.npz"):
        file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(raybp.FormatError, match="damaged"):
        raybp.Engine(grid, warm_start=tmp_path / "kept").marginals()
    raybp.Engine(grid).marginals(output=tmp_path / "kept")
    assert len(list((tmp_path / "kept").iterdir())) == 2


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_opens_again_as_it_was(tmp_path, monkeypatch, is_large):
    if is_large:
        in_parts(monkeypatch)
    engine = raybp.Engine(raybp.import_graph(Graph.draw(5).spec, tmp_path / "m.raybp", parts=3), method="bp")
    for query in (engine.marginals, engine.most_probable):
        result = query(output=tmp_path / "out.parquet")
        again = raybp.load(tmp_path / "out.parquet")
        assert (
            type(again) is type(result)
            and again.to_dict() == result.to_dict()
            and repr(again) == repr(result)
        )
        assert again.to_pandas().equals(result.to_pandas())
    assert dict(again.assignment) == dict(result.assignment)


def test_writing_a_result_does_not_change_its_data_frame(tmp_path):
    graph = raybp.FactorGraph()
    graph.add_variable("a", 2)
    graph.add_variable("b", ["x", "y"])
    graph.add_factor(["a", "b"], [[1, 2], [3, 4]])
    engine = raybp.Engine(graph)
    assert engine.marginals(output=tmp_path / "out").to_pandas()["state"].tolist() == [0, 1, "x", "y"]
    assert engine.most_probable(output=tmp_path / "out").to_pandas()["state"].tolist() == [1, "y"]


def test_a_released_result_opens():
    folder = Path(__file__).parents[1] / "released" / "0.1.0" / "payments.parquet"
    post, rows = raybp.load(folder), pd.read_parquet(folder)
    assert (
        [post[name][state] for name, state, _ in rows.to_numpy()]
        == rows["probability"].tolist()
        == post.flat.tolist()
    )
    assert post.log_z == json.loads((folder / "_result.json").read_text())["log_z"]


@pytest.mark.parametrize("is_large", [False, True])
def test_evidence_on_unknown_variables_is_dropped_and_counted_on_request(
    tmp_path, monkeypatch, capsys, is_large
):
    if is_large:
        in_parts(monkeypatch)
    store = raybp.import_edges([("ann", "bob")], tmp_path / "m.raybp", coupling="3,1;1,3")
    (tmp_path / "seen.csv").write_text("id,label\nghost,1\nANN,1\nspook,0\n")
    engine, names = raybp.Engine(store), np.array(["ghost", "ann", "spook"])
    for given in (
        {"evidence": tmp_path / "seen.csv"},
        {"evidence": dict.fromkeys(names.tolist(), 1)},
        {"evidence": (np.array([7, 0, -1]), 1)},
        {"likelihood": (names, [[0, 1]] * 3)},
    ):
        post = engine.marginals(unknown="drop", **given)
        assert post.dropped == 2 and post["bob"][1] == pytest.approx(0.75)
        with pytest.raises(raybp.UnknownNameError):
            engine.marginals(**given)
    with pytest.raises(raybp.UnknownNameError):
        engine.marginals(do={"ghost": 1}, unknown="drop")
    status, out, notes = command(
        capsys,
        "marginals",
        store.folder.given,
        "--evidence-file",
        tmp_path / "seen.csv",
        "--unknown",
        "drop",
        "--format",
        "json",
    )
    assert status == 0 and json.loads(out)["dropped"] == 2 and "variables: 2." in notes


def test_explaining_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    star = [("hub", f"=${leaf}$", leaf / 50) for leaf in range(1, 31)]
    raybp.import_edges(star, "m.raybp", coupling="3,1;1,3", weight="w", states="ok,bad", default_prior=[2, 1])
    assert command(capsys, "marginals", "m.raybp", "--keep-messages")[0] == 2
    assert command(capsys, "marginals", "m.raybp", "--keep-messages", "-o", "out")[0] == 0
    lines = command(capsys, "explain", "out", "hub")[1].splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["source", "prior", "=$30$"] and lines[-2].startswith(
        "11 others"
    )
    found = json.loads(command(capsys, "explain", "out", "hub", "--format", "json")[1])
    assert len(found["rows"]) == 31 and found["marginal"] == pytest.approx(dict(raybp.load("out")["hub"]))
    assert "\n'=$30$," in command(capsys, "explain", "out", "hub", "--format", "csv")[1]
    assert command(capsys, "explain", "out", "hub", "--top", "3", "-o", "why.svg")[0] == 0
    assert all(text in Path("why.svg").read_text() for text in ("=$30$", "28 others", "P(ok) = 0.9"))
    assert command(capsys, "marginals", "m.raybp", "--warm-start", "out", "-o", "next")[0] == 0
    assert (
        command(capsys, "marginals", "m.raybp", "--warm-start", "out", "--keep-messages", "-o", "out")[0] == 0
    )
    assert raybp.load("out").stats.rounds == 1
    assert "lies within" in command(capsys, "marginals", "m.raybp", "--warm-start", "out", "-o", "out/in")[2]
