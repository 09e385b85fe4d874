"""Traces, callbacks, and the diagnosis of runs that do not converge."""

import csv
import gzip
import json
from collections import Counter

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, random_spec, textbook_bp

import raybp
from raybp.schedules import LOOPY_SCHEDULES

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

GRID = raybp.generate.ising(5)  # 80 messages.
SHARDS = raybp.SimulatedCluster(3)
PLACEMENTS = pytest.mark.parametrize("cluster", [None, SHARDS], ids=["process", "shards"])


def chain(names=("A", "B", "C")):
    graph = raybp.FactorGraph()
    for name in names:
        graph.add_variable(name)
    graph.add_factor(names[:2], [[1, 2], [3, 4]], name="left")
    graph.add_factor(names[1:], [[5, 1], [1, 1]], name="right")
    return graph


@PLACEMENTS
def test_each_round_has_the_textbook_beliefs_and_the_last_its_free_energy(cluster):
    for seed in range(12):
        spec = random_spec(seed, shape="pairwise", zeros=False, strengths=(1.0,))
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 3, "trace": "beliefs"}
        trace = raybp.Engine(spec.build(), cluster=cluster, **options).marginals(**spec.query).trace
        messages = sum(len(scope) for scope, _ in spec.factors if len(scope) > 1)
        assert [row.updates for row in trace.rounds] == [messages * n for n in (1, 2, 3) if messages]
        for number, row in enumerate(trace.rounds, 1):
            assert row.round == number
            assert_allclose(row.beliefs, np.concatenate(textbook_bp(spec, number)[0]), atol=1e-12)
        engine = raybp.Engine(spec.build(), schedule="synchronous", trace=True, cluster=cluster)
        for row in engine.marginals(**spec.query).trace.rounds[-1:]:
            assert row.free_energy == pytest.approx(-textbook_bp(spec, 40)[1]) and row.beliefs is None


@PLACEMENTS
@pytest.mark.parametrize("schedule", LOOPY_SCHEDULES)
def test_a_trace_adds_up_and_changes_nothing(schedule, cluster):
    plain, traced = (
        raybp.Engine(GRID, schedule=schedule, trace=level, cluster=cluster).marginals()
        for level in (False, "messages")
    )
    assert plain.trace is None
    assert_allclose(traced.flat, plain.flat, atol=1e-5 if cluster else 1e-12)
    trace, table = traced.trace, traced.trace.to_pandas()
    assert table.updates.iloc[-1] == traced.stats.updates
    assert all(table[name].is_monotonic_increasing for name in ("round", "time", "updates", "bytes"))
    assert (table.schedule == schedule).all() and (table.simulated == bool(cluster)).all()
    assert table.free_energy.iloc[-1] == pytest.approx(-traced.log_z)
    assert (table.bytes.iloc[-1] > 0) == bool(cluster)
    for shard in range(3 if cluster else 1):
        assert_allclose(table[f"busy_{shard}"] + table[f"waiting_{shard}"], table.time, atol=2e-3)
        spans = [(start, end) for owner, start, end in trace.spans if owner == shard]
        assert (np.diff(np.ravel(spans)) > -1e-9).all()

    into = Counter(target for source, target in (sent.ends for sent in trace.messages) if source < 0)
    assert trace.updates_by_variable.tolist() == [into[v] for v in range(25)]
    assert into.total() == traced.stats.updates


@PLACEMENTS
@pytest.mark.parametrize("schedule", ["synchronous", "sequential", "random", "residual", "asynchronous"])
def test_each_traced_message_is_computed_from_those_traced_towards_its_factor(schedule, cluster):
    tables = {~number: factor for number, factor in enumerate(GRID.factors())}
    trace = raybp.Engine(GRID, schedule=schedule, trace="messages", cluster=cluster).marginals().trace
    last = {}
    for sent in trace.messages:
        source, target = sent.ends
        last[sent.ends] = sent.probabilities
        if source < 0:
            scope, table = tables[source].scope, tables[source].table
            other, table = (scope[1], table) if target == scope[0] else (scope[0], table.T)
            expected = table @ last[other, source]
            assert_allclose(sent.probabilities, expected / expected.sum(), atol=1e-12)
            assert (sent.source, sent.target) == (f"f{~source}", str(target))
    assert len(last) == 160


@pytest.mark.parametrize("placement", [{}, {"cluster": SHARDS}, {"cluster": SHARDS, "actor_per_node": True}])
@pytest.mark.parametrize("schedule", ["collect-distribute", "dataflow", "sequential"])
def test_a_tree_is_traced_in_both_directions(schedule, placement):
    post = raybp.Engine(chain(), method="bp", schedule=schedule, trace="messages", **placement).marginals()
    weights = {
        ("A", "left"): [1, 1],
        ("left", "B"): [4, 6],
        ("B", "right"): [4, 6],
        ("right", "C"): [26, 10],
        ("C", "right"): [1, 1],
        ("right", "B"): [6, 2],
        ("B", "left"): [6, 2],
        ("left", "A"): [10, 26],
    }
    last = {(sent.source, sent.target): sent for sent in post.trace.messages}
    assert last.keys() == weights.keys()
    for ends, expected in weights.items():
        assert_allclose(last[ends].probabilities, np.divide(expected, sum(expected)))
    assert str(last["left", "B"]) == "left -> B: [0.4000 0.6000]"
    assert post.trace.rounds[-1].free_energy == pytest.approx(-np.log(36))


@PLACEMENTS
def test_a_junction_tree_sends_once_each_way(cluster):
    spec = random_spec(3, shape="pairwise", zeros=False, strengths=(1.0,))
    ring = Spec([2] * 7, [([v, (v + 1) % 7], np.eye(2) * v / 4) for v in range(7)])
    for each in (spec, ring):
        post = raybp.Engine(
            each.build(), method="junction-tree", trace="messages", cluster=cluster
        ).marginals(**each.query)
        assert post.trace.rounds[-1].free_energy == pytest.approx(-log_marginal(each.log_joint(), []))
    ends = [sent.ends for sent in post.trace.messages]
    assert len(ends) == len(set(ends)) == post.stats.updates > 0
    assert set(ends) == {pair[::-1] for pair in ends}


@pytest.mark.parametrize("options", [{"method": "junction-tree"}, {"schedule": "residual"}])
@pytest.mark.parametrize("ask", ["marginals", "most_probable"])
def test_a_chrome_trace_is_strict_json_with_every_event(options, ask, tmp_path):
    engine = raybp.Engine(GRID, trace="messages", cluster=SHARDS, max_rounds=8, **options)
    trace = getattr(engine, ask)(evidence={0: 1}).trace
    trace.save(tmp_path / "run.JSON.gz")
    document = json.loads(
        gzip.decompress((tmp_path / "run.JSON.gz").read_bytes()), parse_constant=pytest.fail
    )
    assert document["otherData"] == {"format_version": 1, "simulated": True}
    events = pandas.DataFrame(document["traceEvents"])
    by_phase = dict(list(events.groupby("ph")))
    assert "simulated" in by_phase["M"].args.iloc[0]["name"]
    assert set(by_phase["X"].tid) == {0, 1, 2} and (by_phase["X"].dur >= 0).all() and (events.ts >= 0).all()
    assert by_phase["X"].dur.sum() == pytest.approx(
        1e6 * sum(end - start for _, start, end in trace.spans), abs=1
    )
    sent, received = (by_phase[phase].set_index("id") for phase in "sf")
    assert (
        len(sent) == len(trace.deliveries)
        and (received.ts > sent.ts).all()
        and (received.tid != sent.tid).all()
    )
    assert by_phase["i"].name.tolist() == [f"{each.source} -> {each.target}" for each in trace.messages]
    assert ("free energy" in set(by_phase["C"].name)) == (ask == "marginals")


def test_tables_are_saved_with_a_version_and_names_stay_text(tmp_path):
    engine = raybp.Engine(
        chain(("=1+1", "B", 'C,"')), schedule="sequential", trace="messages", cluster=SHARDS
    )
    trace = engine.marginals().trace
    for table in ("rounds", "messages", "deliveries"):
        trace.save(tmp_path / "table.parquet", table)
        saved = pandas.read_parquet(tmp_path / "table.parquet")
        assert len(saved) and (saved.pop("format_version") == 1).all()
        pandas.testing.assert_frame_equal(saved, trace.to_pandas(table))
    trace.save(tmp_path / "messages.csv", "messages")
    with open(tmp_path / "messages.csv", newline="") as stream:
        assert {row["source"] for row in csv.DictReader(stream)} == {"'=1+1", "B", 'C,"', "left", "right"}
    with pytest.raises(raybp.InputError, match="Did you mean 'messages'"):
        trace.to_pandas("message")
    with pytest.raises(raybp.InputError, match="no table format"):
        trace.save(tmp_path / "trace.txt")


def test_a_trace_with_no_rounds_still_has_its_columns(tmp_path):
    graph = raybp.FactorGraph()
    graph.add_variable("alone")
    raybp.Engine(graph, schedule="residual", trace=True).marginals().trace.save(tmp_path / "empty.csv")
    assert {"residual", "format_version"} < set(pandas.read_csv(tmp_path / "empty.csv").columns)


@PLACEMENTS
@pytest.mark.parametrize("schedule", ["synchronous", "random", "residual", "asynchronous", None])
def test_a_callback_watches_and_stops(schedule, cluster):
    def run(callback):
        options = {"schedule": schedule, "trace": "messages", "callback": callback, "cluster": cluster}
        return raybp.Engine(GRID, method="bp", **options).marginals()

    seen = []
    whole = run(seen.append)
    assert whole.converged and seen[-1].updates == whole.stats.updates
    assert [each.updates for each in seen] == sorted(each.updates for each in seen)
    assert all(each.rounds == each.updates / 80 and each.fraction is None for each in seen)
    assert sum(len(each.messages) for each in seen) == len(whole.trace.messages)

    stopped = run(lambda progress: np.bool_(progress.rounds >= 2))
    assert not stopped.converged and stopped.stats.diagnosis == "stopped" and "stopped" in stopped.note
    assert 160 <= stopped.stats.updates < whole.stats.updates
    assert_allclose(stopped.probabilities(np.arange(25)).sum(axis=1), 1)


@PLACEMENTS
@pytest.mark.parametrize("schedule", ["synchronous", "asynchronous"])
def test_a_callbacks_error_reaches_the_caller_and_spares_the_engine(schedule, cluster):
    faults = [KeyboardInterrupt(), KeyError("mine")]

    def callback(progress):
        if faults and progress.rounds > 1:
            raise faults.pop()

    engine = raybp.Engine(GRID, schedule=schedule, callback=callback, cluster=cluster)
    for kind in (KeyError, KeyboardInterrupt):
        with pytest.raises(kind):
            engine.marginals()
    assert (
        engine.marginals().flat == raybp.Engine(GRID, schedule=schedule, cluster=cluster).marginals().flat
    ).all()


def test_a_callback_follows_an_exact_method_and_stopping_it_is_an_error():
    seen, network = [], raybp.SimulatedCluster(3, update_time=1.0)
    assert raybp.Engine(GRID, callback=seen.append, cluster=network).marginals().exact
    assert seen[-1].fraction == 1 and all(each.residual is None for each in seen)
    with pytest.raises(raybp.RunError, match="callback stopped"):
        raybp.Engine(GRID, callback=lambda _: True, cluster=network).marginals()


def clique(coupling, fields):
    spins = np.array([-1.0, 1.0])
    pairs = [([a, b], coupling * np.outer(spins, spins)) for a in range(len(fields)) for b in range(a)]
    return Spec([2] * len(fields), [([v], field * spins) for v, field in enumerate(fields)] + pairs)


@PLACEMENTS
@pytest.mark.parametrize("rounds", [30, 31, 200])
def test_beliefs_that_flip_for_ever_are_called_oscillating(rounds, cluster):
    spec = clique(-1.5, [0.3, 0.2, 0.4, 0.1])
    late = [textbook_bp(spec, n)[0][0][0] for n in (60, 61, 62)]
    assert abs(late[0] - late[1]) > 0.9 and late[0] == pytest.approx(late[2])
    post = raybp.Engine(spec.build(), schedule="synchronous", max_rounds=rounds, cluster=cluster).marginals()
    assert post.stats.diagnosis == "oscillating" and "damping" in post.note


@PLACEMENTS
@pytest.mark.parametrize("schedule", LOOPY_SCHEDULES)
def test_a_run_that_more_rounds_would_finish_is_called_slow(schedule, cluster):
    def run(rounds):
        model = clique(0.4, [0.3, 0.2, 0.4, 0.1]).build()
        return raybp.Engine(
            model, schedule=schedule, damping=0.95, max_rounds=rounds, cluster=cluster
        ).marginals()

    post = run(40)
    assert post.stats.diagnosis == "slow" and "more rounds" in post.note
    assert run(3000).converged


@pytest.mark.parametrize("schedule", ["synchronous", "sequential"])
def test_the_diagnosis_foretells_whether_more_rounds_would_help(schedule):
    verdicts = Counter()
    for seed in range(60):
        grid = raybp.generate.ising(7, spread=2.0, field_spread=0.3, seed=seed)
        early = raybp.Engine(grid, schedule=schedule, max_rounds=150).marginals()
        if not early.converged:
            late = raybp.Engine(grid, schedule=schedule, tolerance=0, max_rounds=1500).marginals()
            verdicts[early.stats.diagnosis, late.stats.residual < 1e-6] += 1
    assert verdicts["slow", True] >= 3 * verdicts["slow", False] and verdicts["slow", True] >= 5, verdicts
    assert verdicts["oscillating", False] >= max(3 * verdicts["oscillating", True], 5), verdicts
