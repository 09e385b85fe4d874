"""Real actors, one per shard or one per node, give the answers that one process gives."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rigging import ROOT

import raybp


class SameActors:
    """A cluster whose engines take turns on one set of actors, since starting them is most of a test."""

    def __init__(self, cluster):
        self._cluster, self._runner = cluster, cluster.runner()
        self._runner.close = lambda lend=True: None

    def __getattr__(self, name):
        return getattr(self._cluster, name)

    def runner(self):
        return self._runner


@pytest.fixture(scope="module")
def cluster():
    with raybp.Cluster(workers=2) as started:
        yield SameActors(started)


def pairwise(edges):
    graph, random = raybp.FactorGraph(), np.random.default_rng(0)
    graph.add_variables(np.max(edges) + 1, states=3)
    graph.add_factors(edges, tables=random.uniform(0.2, 1, (len(edges), 3, 3)))
    return graph


GRID = raybp.generate.ising(7, seed=1)
RING = pairwise([[i, (i + 1) % 6] for i in range(6)])
TRIANGLE = pairwise([[0, 1], [1, 2], [2, 0]])
PLUG_INS = {
    "TopTenth": "top_tenth.py",
    "WeightDecay": "weight_decay.py",
    "BoundedStaleness": "bounded_staleness.py",
}


def query_on(model):
    weights = {"likelihood": {1: np.linspace(0.2, 0.7, len(model.states(1)))}}
    return weights | ({"evidence": {3: 1}} if model is GRID else {})


@pytest.mark.parametrize("schedule", ["collect-distribute", "dataflow"])
@pytest.mark.parametrize(("model", "per_node"), [(GRID, False), (RING, True)], ids=["shards", "cliques"])
def test_exact_answers(cluster, model, per_node, schedule):
    options, query = {"method": "junction-tree", "schedule": schedule}, query_on(model)
    here = raybp.Engine(model, **options)
    there = raybp.Engine(model, cluster=cluster, actor_per_node=per_node, **options)
    result, expected = there.marginals(**query), here.marginals(**query)
    assert result.exact and result.stats.bytes > 0
    assert result.stats.actors == (len(here.junction_tree().cliques) if per_node else 2)
    assert_allclose(result.flat, expected.flat, atol=1e-12)
    assert result.log_z == pytest.approx(expected.log_z, rel=1e-12)
    assert there.most_probable(**query).assignment == here.most_probable(**query).assignment
    assert_array_equal(there.sample(50, seed=1, **query).drawn, here.sample(50, seed=1, **query).drawn)
    cases = [{0: 1}, {}, {5: 0, 2: 1}]
    assert_allclose(there.batch_marginals(cases).table, here.batch_marginals(cases).table, atol=1e-12)


@pytest.mark.parametrize("schedule", ["synchronous", "sequential", "asynchronous", "residual", *PLUG_INS])
@pytest.mark.parametrize(("model", "actors"), [(GRID, 2), (TRIANGLE, 6)], ids=["shards", "nodes"])
def test_loopy_answers(cluster, tmp_path, model, actors, schedule):
    file = Path(shutil.copy(ROOT / "scheduler" / PLUG_INS.get(schedule, "top_tenth.py"), tmp_path))
    options = {"schedule": f"{file}:{schedule}" if schedule in PLUG_INS else schedule, "tolerance": 1e-10}
    here, query = raybp.Engine(model, **options), query_on(model)
    there = raybp.Engine(model, cluster=cluster, actor_per_node=actors > 2, **options)
    file.unlink()  # The workers never had it.
    result, expected = there.marginals(**query), here.marginals(**query)
    assert result.converged
    assert (result.stats.actors, result.stats.recoveries, result.stats.schedule) == (actors, 0, schedule)
    assert_allclose(result.flat, expected.flat, atol=1e-8)
    assert result.log_z == pytest.approx(expected.log_z, abs=1e-8)
    if schedule == "synchronous":
        assert there.most_probable(**query).assignment == here.most_probable(**query).assignment


def test_errors_on_actors_are_ours_and_are_not_retried(cluster, caplog):
    class Faulty:
        def select(self, messages):
            return 1 // 0

    schedule = Faulty()
    with raybp.Engine(GRID, schedule=schedule, cluster=cluster) as engine:
        with pytest.raises(raybp.RunError, match=r"Faulty failed .* ZeroDivisionError"):
            engine.marginals()
        schedule.state = threading.Lock()
        with pytest.raises(raybp.InputError, match="cannot be sent to actors"):
            engine.marginals()
    assert "Recovering" not in caplog.text
