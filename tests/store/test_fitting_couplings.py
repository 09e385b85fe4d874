"""Couplings fitted to labels, against plain numpy and against couplings counted from the planted truth."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from planted import market
from store_helpers import command, files_under, in_parts

import raybp
from raybp.learning.couplings.block_model import _log_lift
from raybp.learning.couplings.graph import Graph
from raybp.learning.couplings.labels import Labels
from raybp.learning.couplings.scores import score
from raybp.learning.couplings.validation import Validation
from raybp.request.resolve import resolve
from raybp.request.stored import StoredSource

QUICK = {"max_iterations": 4, "tolerance": 0, "threads": 1}


def fitted(graph, folder, **options):
    store = raybp.import_graph(graph.spec, folder / "m.raybp")
    return raybp.fit(store, graph.labels, **{"threads": 1} | options)


def chains(count=30, length=4, **settings):
    """Paths whose nodes are alike, with the first two of each labelled."""
    nodes = np.arange(count * length).reshape(count, length)
    edges = pd.DataFrame({"source": nodes[:, :-1].ravel(), "target": nodes[:, 1:].ravel()} | settings)
    return edges, {int(node): int(node // length % 2) for node in nodes[:, :2].ravel()}


@pytest.mark.parametrize("workers", [None, 3])
def test_sums_on_the_shards_are_those_of_numpy(tmp_path, workers):
    graph = market(0, users=400, rates=(0.2, 0.5, 0.5), weighted=True)
    store = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=2)
    source, random = StoredSource(store), np.random.default_rng(0)
    engine = raybp.Engine(source, method="bp", cluster=workers and raybp.SimulatedCluster(workers))
    ours, evidence = Graph(engine, store, 0, lambda _: False), resolve(source, graph.labels)
    ours.fitted, schema = ours.with_edges, store.manifest.schema
    keys = [(schema.edges[each.edge_type].name, each.value) for each in schema.couplings]
    logs = [0.2 * random.normal(size=each.shape) for each in ours.ones]
    logs = [each + each.T if each.shape == (2, 2) else each for each in logs]
    tables = dict(zip(keys, ours.tables(logs), strict=True))
    couplings = {name: tables.get((name, None)) for name, _ in keys} | {
        "rated": {v: tables["rated", v] for v in "+-"}
    }
    ours.fields = [np.zeros(2), np.log([0.2, 0.3, 0.5])]
    priors = {"shop": [0.2, 0.3, 0.5]}

    for step in range(8):  # Each goes on from the messages of the last, though the tables change.
        tally = ours.step([each * (1 + 1e-9 * step) for each in logs], ours.fields, evidence)
    beliefs, pairs = graph.propagate(couplings, default_priors=priors)
    assert_allclose(tally.totals[0], beliefs[:400, :2].sum(axis=0), rtol=1e-6)
    assert_allclose(tally.totals[1], beliefs[400:].sum(axis=0), rtol=1e-6)
    for name, value, _, weights, size in graph.groups():
        counts, own = tally.counts[keys.index((name, value))], pairs[name, value]
        own = (own + own.swapaxes(1, 2)) / 2 if size == 2 else own
        assert_allclose(counts.weights, np.unique(weights) / weights.mean())
        assert_allclose(
            counts.pairs, [own[weights == each].sum(axis=0) for each in np.unique(weights)], rtol=1e-5
        )

    # Cross-validation: each label's chance, had states been sampled as unevenly as these were.
    ids, types, own_priors = ours.priors(evidence.fixed)
    labels = Labels(ids, types, evidence.states, own_priors)
    validation = Validation(ours, labels, [0], random)
    trial, (_, model, rows) = validation.attempt(logs), source.at(ids[types == 0])
    users = np.array([int(model.names.variable(row)[5:]) for row in rows])
    for _, rows in validation._folds:
        given = np.setdiff1d(graph.labelled, users[rows])
        odds = graph.propagate(couplings, given, priors)[0][users[rows], :2]
        odds *= np.bincount(graph.states[users]) / [0.94, 0.06]
        chances = odds[np.arange(rows.size), graph.states[users[rows]]] / odds.sum(axis=1)
        assert_allclose(np.exp(-trial.losses[rows]), chances, atol=2e-3)
    steps = [1e-6 * random.normal(size=each.shape) for each in logs]
    moved = validation.losses([each + step for each, step in zip(logs, steps, strict=True)], trial.ends)[0]
    slopes = validation.losses(logs, trial.ends)[1]
    assert moved.sum() - trial.loss == pytest.approx(sum(map(np.vdot, slopes, steps)), rel=1e-3)


def test_weighted_counts_give_back_the_coupling_that_made_them():
    coupling, chance = np.array([[1, 0.5, 2], [3, 1, 0.2]]), np.outer([0.9, 0.1], [0.5, 0.3, 0.2])
    weights = np.array([-1.5, 0.25, 2.0])
    pairs = chance * coupling ** weights[:, None, None]
    logs = _log_lift(weights, 1e7 * pairs / pairs.sum(axis=(1, 2), keepdims=True), chance, 1.0)
    assert_allclose(np.exp(logs - logs[0, 0]), coupling, rtol=1e-3)


def test_scores_weigh_states_by_their_share_of_all_nodes():
    chances = np.array([0.1, 0.4, 0.4, 0.8])
    found = score(np.c_[1 - chances, chances], np.array([0, 0, 1, 1]), np.array([0.9, 0.1]))
    assert (found.auc, found.accuracy) == pytest.approx((3.5 / 4, 0.95))
    assert found.log_loss == pytest.approx(-0.45 * np.log(0.9 * 0.6) - 0.05 * np.log(0.4 * 0.8))


def test_the_fitted_store_has_the_couplings_and_the_input_is_untouched(tmp_path, monkeypatch):
    graph = market(1, weighted=True)
    store = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=3)
    before = files_under(tmp_path / "m.raybp")
    with monkeypatch.context() as patch:
        for method in ("read", "factors_of", "all_variables"):
            patch.setattr(raybp.StoredModel, method, None)
        fit = raybp.fit(store, graph.labels, output=tmp_path / "f.raybp", threads=1)
    assert files_under(tmp_path / "m.raybp") == before
    assert fit.converged and not fit.default_priors and fit.couplings["rated"]["-"].shape == (2, 3)
    assert (fit.couplings["paid"] == fit.couplings["paid"].T).all()
    assert graph.auc(fit.couplings) > graph.auc(graph.counted()) - 0.003
    post = raybp.Engine(raybp.load(tmp_path / "f.raybp"), method="bp").marginals(evidence=graph.labels)
    expected = graph.propagate(fit.couplings, rounds=100)[0][graph.tested, :2]
    assert_allclose(post.probabilities(graph.names(graph.tested)), expected, atol=1e-4)
    assert 0.04 < expected[:, 1].mean() < 0.08
    assert store.update(couplings=fit.couplings).fingerprint == fit.model.fingerprint
    held = fit.held_out["user"]
    assert held.priors.auc == 0.5 and held.fitted.auc > 0.8 and "priors alone 0.500" in repr(fit)


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"rates": (0.08, 0.08, 0)}, "No label of 'shop' is good, fair, bad"),
        ({"rates": (0.02, 0.4, 0.08)}, ""),
        ({"rates": (0, 0.2, 0)}, "compared with unlabelled nodes"),
        ({"rates": (0.15, 0.15, 0.2), "default_prior": None}, "default prior of 'user' was left out"),
        ({"rates": (0.15, 0.15, 0.2), "towns": 100}, ""),
    ],
    ids=["unlabelled shops", "oversampled", "one class", "no prior", "towns"],
)
def test_awkward_labels_rank_as_well_as_counts_from_the_truth(tmp_path, settings, note):
    graph = market(2, **settings)
    fit = fitted(graph, tmp_path)
    assert note in (fit.note or "")
    truth = max(graph.auc(graph.counted(power), default_priors={"user": [0.94, 0.06]}) for power in (1, 0.6))
    assert graph.auc(fit.couplings, default_priors=fit.default_priors) > truth - 0.01
    post = raybp.Engine(fit.model, method="bp").marginals(evidence=graph.labels)
    assert 0.03 < post.probabilities(graph.names(graph.tested))[:, 1].mean() < 0.09


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_em_neither_fades_nor_crawls_on_unlabelled_nodes_with_few_edges(tmp_path, seed):
    random = np.random.default_rng(seed)
    fraud, stolen = random.random(1200) < 0.15, random.random(400) < 0.1
    ends = random.integers([1200, 400], size=(16_000, 2))
    ends = ends[random.random(16_000) < np.where(fraud[ends[:, 0]] & stolen[ends[:, 1]], 1, 0.1)]
    nodes = {"user": {"states": 2, "default_prior": [0.85, 0.15]}, "device": {"states": 2}}
    edges = {"used": {"table": ends, "source_type": "user", "target_type": "device"}}
    store = raybp.import_graph({"nodes": nodes, "edges": edges}, tmp_path / "m.raybp")
    labels = {f"user:{user}": int(fraud[user]) for user in np.unique(ends[:, 0])[::2]}
    fit = raybp.fit(store, labels, threads=1)
    (a, b), (c, d) = np.log(fit.couplings["used"])
    assert fit.converged and abs(a - b - c + d) == pytest.approx(np.log(10), abs=0.6)


def test_a_missing_prior_is_fitted_and_not_made_up_for_by_degrees(tmp_path):
    random = np.random.default_rng(0)
    fraud, ends = random.random(600) < 0.15, random.integers(600, size=(12_000, 2))
    ends = ends[random.random(12_000) < np.where(fraud[ends].all(axis=1), 1, 0.15)]
    labels, others = (np.unique(ends)[::3], fraud[np.unique(ends)[::3]]), np.unique(ends)[1::3]
    fit = raybp.fit(raybp.import_edges(ends, tmp_path / "m.raybp", states=2, parts=2), labels, threads=1)
    prior = fit.default_priors["node"][1]
    assert prior == pytest.approx(labels[1].mean(), abs=0.005)  # The held-out labels may not be counted.
    scores = raybp.Engine(fit.model, method="bp").marginals(evidence=labels).probabilities(others)[:, 1]
    assert np.mean(scores[fraud[others], None] > scores[~fraud[others]]) > 0.8
    model = fit.model.update(
        edges=[(1000, 1001)], couplings=np.ones((2, 2)), priors={"id": [0], "score": [0.7]}
    )
    chances = raybp.Engine(model, method="bp").marginals().probabilities([0, 1, 599, 1000])[:, 1]
    assert_allclose(chances, [0.7, prior, prior, prior])


def test_the_held_out_score_does_not_flatter_labels_that_mean_nothing(tmp_path):
    random = np.random.default_rng(0)
    ends = random.integers(1000, size=(3000, 2))
    edges = {"source": ends[:, 0], "target": ends[:, 1], "kind": random.integers(12, size=3000)}
    store = raybp.import_edges(edges, tmp_path / "m.raybp", states=2, by="kind")
    fit = raybp.fit(store, (np.unique(ends)[:500], random.integers(2, size=500)), **QUICK)
    held = fit.held_out["node"]
    assert held.count == 100 and abs(held.fitted.auc - 0.5) < 2.5 * held.fitted.auc_error < 0.16
    assert held.fitted.log_loss == pytest.approx(held.priors.log_loss, abs=0.05)


def test_direction_values_without_labels_and_couplings_out_of_reach(tmp_path):
    # An edge leads from state a to a + 1. Only the far, unlabelled end of each path has the value "last".
    nodes, random = np.arange(1200).reshape(300, 4), np.random.default_rng(0)
    states = (random.integers(3, size=(300, 1)) + np.arange(4)) % 3
    table = {
        "source": nodes[:, :-1].ravel(),
        "target": nodes[:, 1:].ravel(),
        "step": ["a", "a", "last"] * 300,
    }
    ones, odd = np.ones((3, 3)), np.eye(3) + 1
    follows = {
        "table": table,
        "by": "step",
        "directed": True,
        "coupling": {"a": ones, "last": ones, "never": odd},
    }
    links = {"table": [(1, 2)], "source_type": "page", "target_type": "page", "coupling": [[2, 1], [1, 2]]}
    edges = {"follows": follows | {"source_type": "node", "target_type": "node"}, "links": links}
    store = raybp.import_graph(
        {"nodes": {"node": {"states": 3}, "page": {}}, "edges": edges}, tmp_path / "m.raybp"
    )
    fit = raybp.fit(store, {f"node:{n}": int(states.flat[n]) for n in nodes[:, :2].ravel()}, threads=1)
    found = fit.couplings["follows"]
    assert found["a"].argmax(axis=1).tolist() == [1, 2, 0] and np.ptp(np.log(found["last"])) < 0.3
    assert (found["never"] == odd).all() and fit.couplings["links"].tolist() == links["coupling"]
    assert "'never' is unchanged: it has no edges" in fit.note and "no label bears on it" in fit.note


@pytest.mark.parametrize("unit", [1e-2, -1.0, 1e6])
def test_the_unit_of_the_weights_does_not_matter(tmp_path, unit):
    found = []
    for scale in (1.0, unit):
        edges, labels = chains(weight=np.tile([1.0, 2.0, 0.0], 30) * scale)
        store = raybp.import_edges(edges, tmp_path / "m.raybp", states=2, weight="weight")
        found.append(np.log(raybp.fit(store, labels, **QUICK).couplings["edge"]) * scale)
    assert found[0][0, 0] > 0.5
    assert_allclose(*found, rtol=0.05)


def test_priors_that_were_trained_on_the_labels_leave_the_edges_a_say(tmp_path):
    edges, labels = chains(100)
    scores = {"id": list(labels), "score": [0.15 + 0.7 * state for state in labels.values()]}
    fit = raybp.fit(raybp.import_edges(edges, tmp_path / "m.raybp", states=2, priors=scores), labels, **QUICK)
    assert "trained on these labels" in fit.note and fit.held_out["node"].priors.auc == 1
    assert fit.couplings["edge"][0, 0] > 5 * fit.couplings["edge"][0, 1]


def test_in_place_is_all_or_nothing(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    (edges, labels), path = chains(), tmp_path / "m.raybp"
    stale = raybp.import_edges(edges, path, states=2).update(edges=[(0, 1000)])
    store, before = stale.update(edges=[(0, 5)]), files_under(path)
    with pytest.raises(raybp.RunError, match="has changed since it was opened"):
        raybp.fit(stale, labels, output=path)
    with pytest.raises(ZeroDivisionError):
        raybp.fit(store, labels, output=path, callback=lambda _: 1 / 0)
    with pytest.raises(raybp.InputError, match="one within the other"):
        raybp.fit(store, labels, output=path / "inner.raybp")
    assert files_under(path) == before
    raybp.fit(path, labels, output=path, **QUICK)
    assert {name for name, content in files_under(path).items() if before[name] != content} == {
        "manifest.json"
    }
    assert raybp.Engine(raybp.load(path), method="bp").marginals(evidence=labels)[1000]["0"] > 0.8


@pytest.mark.parametrize("limit", [{"time_limit": 1e-9}, {"callback": lambda progress: progress.rounds > 9}])
def test_a_stopped_search_still_gives_checked_couplings(tmp_path, limit):
    edges, labels = chains()
    store = raybp.import_edges(edges, tmp_path / "m.raybp", states=2)
    fit = raybp.fit(store, labels, **limit)
    assert not fit.converged and "stopped" in fit.note and fit.held_out
    assert fit.stats.rounds < raybp.fit(store, labels).stats.rounds / 2


def test_what_cannot_be_fitted_is_refused_by_its_cause(tmp_path):
    edges, labels = chains()
    lone = {"id": [0, 900, 901], "score": [0.5] * 3}
    store = raybp.import_edges(edges, tmp_path / "m.raybp", states=2)
    with_loners = raybp.import_edges(edges, tmp_path / "lone.raybp", states=2, priors=lone)
    shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/payments.raybp", tmp_path / "old.raybp")
    for model, given, options, cause in [
        (store, {}, {}, "no labels"),
        (store, {0: 1, 1: 1}, {}, "nothing says how common"),
        (store, {5000: 1}, {}, "no variable '5000'"),
        (store, labels, {"restarts": 2}, "only for fitting a belief network"),
        (store, labels, {"time_limit": -1}, "time_limit"),
        (with_loners, {900: 0, 901: 1}, {}, "No labelled node has an edge"),
        (raybp.load(tmp_path / "old.raybp"), labels, {}, "Import it again"),
    ]:
        with pytest.raises(raybp.RaybpError, match=cause):
            raybp.fit(model, given, output=tmp_path / "f.raybp", **options)
        assert not (tmp_path / "f.raybp").exists()
    fit = raybp.fit(store, {0: 0, 4: 1, 5000: 1}, unknown="drop", **QUICK)
    assert not fit.held_out and "too few to hold any out" in fit.note and "dropped: 1" in fit.note


def test_the_command_prints_couplings_and_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edges, labels = chains(sign="=1+1")
    raybp.import_edges(edges, "m.raybp", states=["ok", "bad"], by="sign")
    Path("seen.csv").write_text(
        "id;label\n" + "".join(f"{n};{['OK', 'Bad'][s]}\n" for n, s in labels.items())
    )
    status, out, notes = command(capsys, "fit", "m.raybp", "seen.csv", "-o", "f.raybp", "--format", "csv")
    assert not status and out.startswith("type,by,source,target,coupling\nedge,'=1+1,ok,ok,")
    assert "(priors alone 0.500)" in notes
    found = json.loads(command(capsys, "fit", "m.raybp", "seen.csv", "-o", "m.raybp", "--format", "json")[1])
    assert found["couplings"]["edge"]["=1+1"] == raybp.load("m.raybp").manifest.schema.couplings[0].rows
    assert found["held_out"]["node"]["fitted"]["auc"] > 0.7
    assert "ends in .raybp" in command(capsys, "fit", "m.raybp", "seen.csv", "-o", "f.bif")[2]
