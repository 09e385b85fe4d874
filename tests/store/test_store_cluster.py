"""Stores on Ray tasks and actors, and on a real S3-compatible server: SeaweedFS, if `weed` is at hand."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from planted import market
from pyarrow import fs
from store_helpers import command, content, files_under, in_parts
from typed_graphs import Graph, propagate

import raybp
from raybp.cluster.tasks import RayTasks

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

SETTINGS = {"coupling": "3,2;2,3", "states": ["ok", "bad"], "parts": 3}


@pytest.fixture(scope="module")
def cluster(local_credentials):
    with raybp.Cluster(2) as started:
        yield started


@pytest.fixture
def edges(tmp_path):
    ends = np.random.default_rng(0).integers(300, size=(400, 2))
    (tmp_path / "edges.csv").write_text("source,target\n" + "".join(f"n{a},n{b}\n" for a, b in ends))
    return tmp_path / "edges.csv"


def test_tasks_build_the_same_stores_as_one_process(cluster, edges, tmp_path):
    for build in (
        lambda **where: raybp.import_edges(edges, tmp_path / "m.raybp", **SETTINGS, **where),
        lambda **where: raybp.generate.to_store("potts", tmp_path / "m.raybp", size=9, parts=3, **where),
    ):
        assert build(cluster=cluster).fingerprint == build().fingerprint
    before = files_under(tmp_path / "m.raybp")
    with pytest.raises(raybp.FormatError, match="to itself"):
        raybp.import_edges(
            {"u": [1], "v": [1]}, tmp_path / "m.raybp", self_loops="error", cluster=cluster, **SETTINGS
        )
    assert files_under(tmp_path / "m.raybp") == before


def test_a_task_whose_worker_dies_is_run_again_but_not_for_ever(cluster, tmp_path):
    def fragile(mark, deaths):
        with open(mark, "a") as file:
            file.write("x")
        return os._exit(1) if os.path.getsize(mark) <= deaths else deaths

    assert RayTasks(cluster, lambda: True).map(fragile, [(tmp_path / "a", 0), (tmp_path / "b", 1)]) == [0, 1]
    with pytest.raises(raybp.ClusterError, match="A task failed"):
        RayTasks(cluster, lambda: True).map(fragile, [(tmp_path / "c", 99)])
    assert not RayTasks(cluster, lambda: False).hosts


def test_actors_read_and_write_their_own_parts(cluster, tmp_path, monkeypatch):
    in_parts(monkeypatch)
    store = raybp.generate.to_store(
        "ising", tmp_path / "m.raybp", size=12, spread=0.15, field_spread=1, parts=3
    )
    options = {"schedule": "synchronous", "tolerance": 1e-10}
    expected, sites = raybp.Engine(store.read(), **options), np.arange(144)
    with raybp.Engine(store, cluster=cluster, **options) as engine:
        post, best, plan = engine.marginals(evidence={3: 1}), engine.most_probable(), engine.plan()
    assert post.stats.actors == plan.shards == 2 and plan.mirrors > 0
    assert_allclose(
        post.probabilities(sites), expected.marginals(evidence={3: 1}).probabilities(sites), atol=1e-9
    )
    assert best.converged and best.log_score == pytest.approx(expected.most_probable().log_score)


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs a path that differs by process")
def test_folders_that_only_the_driver_sees_work_all_the_same(cluster, edges, tmp_path, monkeypatch):
    in_parts(monkeypatch)
    monkeypatch.chdir(tmp_path)
    here = Path("/proc/self/cwd")
    store = raybp.import_edges(edges, here / "m.raybp", cluster=cluster, **SETTINGS)
    assert any("No worker could reach" in note for note in store.report.notes)
    query = {"evidence": {store.variables[0]: "bad"}}
    for start in (False, here / "out"):
        with raybp.Engine(store, warm_start=start, cluster=cluster) as engine:
            post = engine.marginals(output=here / "out", keep_messages=True, **query)
    assert post.stats.rounds == 1 and post.explain(store.variables[0]).sources[0] == "evidence"
    expected = raybp.Engine(store).marginals(**query).to_pandas()
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), expected, atol=1e-6)


def test_a_killed_actors_parts_are_read_again(cluster, tmp_path, monkeypatch):
    import ray

    in_parts(monkeypatch)
    store = raybp.generate.to_store("ising", tmp_path / "m.raybp", size=12, spread=0.4, parts=3)
    victims = [1]

    def kill(progress):
        if victims and progress.rounds >= 3:
            ray.kill(engine._solver.shards.runner.actors[victims.pop()])

    with raybp.Engine(store, cluster=cluster, callback=kill) as engine:
        post = engine.marginals()
    assert post.stats.recoveries == 1
    pd.testing.assert_frame_equal(post.to_pandas(), raybp.Engine(store).marginals().to_pandas(), atol=1e-9)


def test_from_edges_to_marginals_on_an_object_store(s3, cluster, edges, tmp_path, monkeypatch, capsys):
    in_parts(monkeypatch)
    system, path = fs.FileSystem.from_uri(s3("edges.csv"))
    fs.copy_files(str(edges), path, destination_filesystem=system)
    local = raybp.import_edges(edges, tmp_path / "m.raybp", **SETTINGS)
    remote = raybp.import_edges(s3("edges.csv"), s3("m.raybp"), cluster=cluster, **SETTINGS)
    assert remote.fingerprint == local.fingerprint and not any(
        "No worker" in note for note in remote.report.notes
    )
    node = local.variables[0]
    with raybp.Engine(remote, cluster=cluster) as engine:
        for state in ("ok", "bad"):  # The second result replaces the first.
            post = engine.marginals(evidence={node: state}, output=s3("out"))
    expected = raybp.Engine(local).marginals(evidence={node: "bad"}).to_pandas()
    pd.testing.assert_frame_equal(
        pq.read_table("graphs/out", filesystem=system).to_pandas(), expected, atol=1e-9
    )
    assert post[node]["bad"] == 1
    assert command(capsys, "logz", s3("m.raybp"), "-o", s3("z.json"))[0] == 0
    assert json.loads(system.open_input_file("graphs/z.json").read())["log_z"] > 0


def test_an_object_store_keeps_one_version_and_names_its_faults(s3, cases):
    net, system = raybp.load(cases / "farm.bif"), fs.FileSystem.from_uri(s3(""))[0]
    for parts in (3, 1):
        raybp.save(net, s3("farm.raybp"), parts=parts)
    assert content(raybp.load(s3("farm.raybp")).read()) == content(net)
    files = [
        f.path
        for f in system.get_file_info(fs.FileSelector("graphs/farm.raybp", recursive=True))
        if f.is_file
    ]
    assert len(files) == 3
    with system.open_output_stream(next(path for path in files if path.endswith(".npz"))) as stream:
        stream.write(b"rubbish")
    with pytest.raises(raybp.FormatError, match=r"^s3://graphs/farm.raybp/.*npz: The part is damaged"):
        raybp.load(s3("farm.raybp")).read()
    with pytest.raises(raybp.FormatError, match="not a stored model"):
        raybp.load(s3("none.raybp"))
    with pytest.raises(raybp.FormatError, match="Cannot read") as refusal:
        raybp.load(s3("farm.raybp").replace("s3://", "s3://tester:hunter2@"))
    assert "hunter2" not in str(refusal.value)


def test_the_fraud_example_finds_far_more_fraud_than_chance(cluster, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "cluster" / "fraud.py"))
    example["write_files"](tmp_path, 30_000)
    outcome = example["report"](example["in_this_program"](tmp_path, cluster), tmp_path)
    assert outcome.converged and outcome.precision > 0.5 and outcome.updates[1] < outcome.updates[0]


def test_actors_fit_the_couplings_that_one_process_does_though_one_is_killed(cluster, tmp_path, monkeypatch):
    import ray

    graph = market(3, users=1500, default_prior=None)
    store, engines, victims = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=3), [], [1]
    expected = raybp.fit(store, graph.labels, max_iterations=20, tolerance=0)
    enter = raybp.Engine.__enter__
    monkeypatch.setattr(raybp.Engine, "__enter__", lambda engine: engines.append(engine) or enter(engine))
    for method in ("read", "factors_of"):  # In the driver alone.
        monkeypatch.setattr(raybp.StoredModel, method, None)

    def kill(progress):
        if victims and progress.rounds > 10:
            ray.kill(engines[0].solver.shards.runner.actors[victims.pop()])

    settings = {"max_iterations": 20, "tolerance": 0, "callback": kill, "cluster": cluster}
    fit = raybp.fit(store, graph.labels, output=tmp_path / "f.raybp", **settings)
    assert (fit.stats.actors, fit.stats.recoveries) == (2, 1)
    assert_allclose(fit.default_priors["user"], expected.default_priors["user"])
    for name in ("paid", "shared"):
        assert_allclose(fit.couplings[name], expected.couplings[name], rtol=0.02)
    assert fit.held_out["user"].fitted.auc == pytest.approx(expected.held_out["user"].fitted.auc, abs=0.01)


@pytest.mark.parametrize("seed", [5, 11])
def test_a_typed_graph_on_two_actors_is_the_model_in_memory(cluster, tmp_path, monkeypatch, seed):
    in_parts(monkeypatch)
    graph = Graph.draw(seed, size=30, rows=40, spread=0.25)
    first, more = graph.edges["kind0"]["table"][:30], graph.edges["kind0"]["table"][30:]
    spec = graph.spec | {"edges": graph.edges | {"kind0": graph.edges["kind0"] | {"table": first}}}
    store = raybp.import_graph(spec, tmp_path / "m.raybp", parts=3, cluster=cluster)
    for start in (False, tmp_path / "out"):
        store = store.update(edges={"kind0": more}, cluster=cluster) if start else store
        with raybp.Engine(store, warm_start=start, tolerance=1e-10, cluster=cluster) as engine:
            post = engine.marginals(output=tmp_path / "out", keep_messages=True)
    for name, expected in propagate(*graph.factors(), {})[0].items():
        assert_allclose(
            [post.probabilities(name), list(post.explain(name).marginal.values())], [expected] * 2, atol=1e-8
        )


def test_a_ray_dataset_is_a_table(cluster, edges, tmp_path):
    import ray.data

    dataset = ray.data.from_pandas([rows for _, rows in pd.read_csv(edges).groupby(lambda row: row % 3)])
    found, expected = (
        raybp.import_edges(each, tmp_path / "m.raybp", **SETTINGS) for each in (dataset, edges)
    )
    assert found.fingerprint == expected.fingerprint


def test_days_on_an_object_store(s3, edges, tmp_path, monkeypatch):
    in_parts(monkeypatch)
    answers = []
    for place in (s3, lambda name: tmp_path / name):
        store = raybp.import_edges(edges, place("days.raybp"), **SETTINGS)
        query = {"evidence": {"n1": "bad"}, "output": place("day.parquet"), "keep_messages": True}
        raybp.Engine(store).marginals(**query)
        store = store.update(edges=[("n1", "new")], priors={"id": ["n1"], "bad": [0.9]})
        raybp.Engine(store, warm_start=query["output"]).marginals(**query)
        answers.append(raybp.load(query["output"]).explain("new").to_dict()["rows"])
    assert answers[0] == answers[1] and answers[0][0]["source"] == "n1"
