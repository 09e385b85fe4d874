"""What a schedule can do besides choosing a sequence: parallel batches, values, clocks, waiting and priorities."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import random_spec
from plug_ins import Decay, Flood, InStep, Returns
from test_plug_ins import GRID, PLACEMENTS, PlainMessages, ends, undirected_specs

import raybp

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

METHODS = pytest.mark.parametrize("method", ["bp", "join-graph"])
WIDE = raybp.generate.ising(14, spread=0.5)


def engine(schedule, method="bp", model=WIDE, **options):
    limit = {"memory_limit": "600KiB"} if method == "join-graph" else {}
    return raybp.Engine(model, schedule=schedule, method=method, **limit, **options)


@pytest.fixture(autouse=True)
def first_join_graph_only(monkeypatch):
    monkeypatch.setattr("raybp.methods.join_graph.method.GrowingGraphs._next_graph", lambda *_: (0, None))


def schedule_of(select, **attributes):
    schedule = Returns(select)
    vars(schedule).update(attributes)
    return schedule


@PLACEMENTS
@pytest.mark.parametrize("dense_batch", [0.0, 2.0])
def test_a_flood_gives_the_numbers_of_synchronous(cluster, dense_batch, monkeypatch):
    monkeypatch.setattr("raybp.tuning.DENSE_BATCH", dense_batch)
    for seed in range(25):
        spec, found = random_spec(seed, most=12), []
        options = {"damping": 0.3 * (seed % 2), "tolerance": 0, "max_rounds": 4, "cluster": cluster}
        for schedule in (Flood, "synchronous"):
            try:
                post = raybp.Engine(spec.build(), schedule=schedule, **options).marginals(**spec.query)
                found.append([*post.flat, post.stats.updates])
            except raybp.ImpossibleEvidenceError:
                found.append([-1])
        assert_allclose(*found, rtol=0, atol=1e-12, err_msg=seed)


@PLACEMENTS
def test_a_flood_on_a_join_graph_is_synchronous_too(cluster):
    ours, theirs = (
        engine(each, "join-graph", cluster=cluster).marginals() for each in (Flood, "synchronous")
    )
    assert ours.converged and not ours.exact and ours.stats.updates == theirs.stats.updates
    assert_array_equal(ours.flat, theirs.flat)


@pytest.mark.parametrize("parallel", [False, True])
def test_values_beliefs_counts_and_changes_follow_updates_and_replacements(parallel):
    looks = []
    for spec in undirected_specs(20):
        plain, sent, seen = PlainMessages(spec, 0.3), {}, {}

        def select(messages, plain=plain, spec=spec, sent=sent, seen=seen):
            keys, random = ends(messages), messages.random
            if random.random() < 0.3:
                message = random.integers(messages.count)
                row = random.random(plain.stored[keys[message]].size)
                messages.set_values([message], [[*row * 7, 0.0]])
                plain.stored[keys[message]] = row / row.sum()
            rows, beliefs = messages.values(range(messages.count)), messages.beliefs(messages.variables)
            changed, backwards = (
                messages.changed().tolist(),
                messages.residuals(range(messages.count)[::-1])[::-1],
            )
            for i, key in enumerate(keys):
                size, terms = spec.sizes[key[1]], [np.exp(t) for on, t in spec.terms() if on == [key[1]]]
                belief = np.prod(
                    terms + [row for (_, to), row in plain.stored.items() if to == key[1]], axis=0
                )
                assert_allclose(rows[i], [*plain.stored[key], *[0] * (rows.shape[1] - size)], atol=1e-12)
                assert_allclose(beliefs[i, :size], belief / belief.sum(), atol=1e-12)
                residual = np.abs(plain.fresh(*key) - plain.stored[key]).sum()
                assert backwards[i] == pytest.approx(residual, abs=1e-12)
                assert i in changed or seen[i] == pytest.approx(residual, abs=1e-12)
                assert messages.sent[i] == sent.get(i, 0)
                seen[i] = residual
            assert messages.clock == seen.setdefault("clock", 0) and not messages.on_cut.any()
            looks.append(len(changed) / messages.count)
            chosen = random.integers(messages.count, size=random.choice([1, 1, 2, 9])).tolist()
            fresh = {i: plain.fresh(*keys[i]) for i in chosen}
            for i in fresh if parallel else chosen:
                new = fresh[i] if parallel else plain.fresh(*keys[i])
                plain.stored[keys[i]], sent[i] = 0.3 * plain.stored[keys[i]] + 0.7 * new, sent.get(i, 0) + 1
            seen["clock"] += 1
            return chosen

        schedule = schedule_of(select, parallel=parallel)
        raybp.Engine(spec.build(), schedule=schedule, damping=0.3, tolerance=0, max_rounds=3).marginals(
            **spec.query
        )
    assert len(looks) > 100 and min(looks) < 0.5


@PLACEMENTS
@METHODS
def test_no_value_that_a_schedule_sets_changes_the_answer(method, cluster):
    cuts = []

    def select(messages):
        every = np.arange(messages.count)
        rows, beliefs = messages.values(every), messages.beliefs(messages.variables)
        assert_allclose([rows.sum(axis=1), beliefs.sum(axis=1)], 1)
        assert set(messages.changed()) >= set(np.flatnonzero(messages.sent == 0))
        if messages.clock == 2:
            certain = np.eye(rows.shape[1])[0]
            messages.set_values(every, certain)
            assert_allclose(messages.values(every), np.broadcast_to(certain, rows.shape), atol=1e-300)
            cuts.append((messages.on_cut.any(), bool(messages.peer_clocks)))
        return every

    post, plain = (
        engine(each, method, cluster=cluster).marginals() for each in (Returns(select), "sequential")
    )
    assert post.converged and set(cuts) == {(bool(cluster),) * 2}
    assert_allclose(post.flat, plain.flat, atol=1e-5)


def test_a_state_that_the_model_rules_out_stays_so():
    model, seen = raybp.FactorGraph(), []
    model.add_variables(2, states=3)
    model.add_factor([0, 1], [[1, 2, 0], [3, 1, 0], [1, 1, 0]])

    def select(messages):
        if messages.clock == 1:
            messages.set_values([1], [1, 1, 2])
            seen.append(messages.values([1]))
        return [0, 1]

    assert raybp.Engine(model, schedule=Returns(select)).marginals()[1][2] == 0
    assert_allclose(seen[0], [[0.5, 0.5, 0]])


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda m: m.set_values([0], [1]), "a weight for each state"),
        (lambda m: m.set_values([0], [1, 1, 1]), "only zeros"),
        (lambda m: m.set_values([0, 1], np.ones((3, 2))), "needs 2 rows"),
        (lambda m: m.set_values([0], "even"), "rows of numbers"),
        *((lambda m, row=row: m.set_values([0], row), "finite") for row in ([0, 0], [-1, 2], [np.nan, 1])),
        (lambda m: m.values([m.count]), "integers from 0"),
        (lambda m: m.beliefs([99]), "99 is not the id of a variable"),
        (lambda m: m.beliefs(["x"]), "'x' is not the id"),
    ],
)
def test_bad_values_are_refused_by_name(use, cause):
    with pytest.raises(raybp.InputError, match=f"schedule Returns: .*{cause}"):
        raybp.Engine(GRID, schedule=Returns(use)).marginals()


@pytest.mark.parametrize("skips", [0, 0.25])
@pytest.mark.parametrize("bound", [0, 2])
def test_a_trace_shows_that_bounded_staleness_keeps_its_bound(bound, skips):
    network = raybp.SimulatedCluster(2, stragglers={0: 40}, reordering=0.2, update_time=1e-6)

    def leads(bound):
        post = engine(InStep(bound, skips), cluster=network, trace=True).marginals()
        assert post.converged and post.stats.rounds < 300
        assert_allclose(post.flat, raybp.Engine(WIDE, method="bp").marginals().flat, atol=1e-5)
        begun, found = [-1, -1], []
        for batch in sorted(post.trace.batches, key=lambda each: each.time):
            assert batch.clock == begun[batch.shard] + 1 and batch.slowest_peer <= begun[1 - batch.shard] + 1
            begun[batch.shard] = batch.clock
            found.append(batch.clock - batch.slowest_peer)
        assert len(post.trace.rows("batches")) == len(found)
        return max(found)

    assert leads(bound) == bound and leads(math.inf) > 2


@METHODS
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_shard_that_has_settled_or_has_no_messages_holds_up_no_other(method, asynchronous):
    schedule = InStep(0, 0.25)
    schedule.asynchronous = asynchronous
    settled_half = {"evidence": dict.fromkeys(range(90), 0)}
    assert engine(schedule, method, cluster=raybp.SimulatedCluster(4)).marginals(**settled_half).converged
    assert (
        engine(schedule, model=GRID, cluster=raybp.SimulatedCluster(), actor_per_node=True)
        .marginals()
        .converged
    )


@PLACEMENTS
@METHODS
@pytest.mark.parametrize("asynchronous", [False, True])
def test_shards_that_all_wait_are_diagnosed(method, asynchronous, cluster, caplog):
    schedule = schedule_of(lambda m: raybp.WAIT if m.clock else [0], asynchronous=asynchronous)
    post = engine(schedule, method, cluster=cluster).marginals()
    assert not post.converged and post.stats.diagnosis == "stalled"
    assert f"returned WAIT on {3 if cluster else 1} of" in caplog.text


class Weighted:
    floor = 1

    def __init__(self, weight):
        self._weight = weight

    def priority(self, residual, sent):
        return math.log(residual) - self._weight * sent * self.floor


@pytest.mark.parametrize(
    ("schedule", "priority"),
    [(Decay(), Decay.priority), (Weighted(2.0), Weighted(2.0).priority), (Weighted(0), Weighted(0).priority)],
)
def test_the_queue_takes_the_largest_priority_to_within_its_buckets(schedule, priority):
    taken = 0
    for spec in undirected_specs(10):
        options = {
            "schedule": schedule,
            "damping": 0.4,
            "trace": "messages",
            "max_rounds": 8,
            "tolerance": 1e-9,
        }
        post = raybp.Engine(spec.build(), **options).marginals(**spec.query)
        plain = PlainMessages(spec, 0.4)
        sent = dict.fromkeys(plain.stored, 0)
        for key in [(~a, b) for a, b in (each.ends for each in post.trace.messages) if a < 0][
            : 3 * len(sent)
        ]:
            residuals = {k: np.abs(plain.fresh(*k) - plain.stored[k]).sum() for k in sent}
            best = max(priority(residual, sent[k]) for k, residual in residuals.items() if residual > 1e-9)
            assert priority(residuals[key], sent[key]) >= best - abs(best) / 8
            plain.update(key)
            sent[key], taken = sent[key] + 1, taken + 1
    assert taken > 100


@PLACEMENTS
@METHODS
def test_a_priority_reaches_the_fixed_point(method, cluster):
    post, plain = (
        engine(each, method, cluster=cluster).marginals() for each in ("plug_ins:Decay", "residual")
    )
    assert post.converged and post.stats.schedule == "Decay" and post.stats.updates != plain.stats.updates
    assert_allclose(post.flat, plain.flat, atol=1e-5)


def raises(residual, sent):
    if sent:
        raise ValueError
    return residual


@pytest.mark.parametrize(
    ("priority", "error", "cause"),
    [
        (raises, raybp.RunError, "returned NaN or raised"),
        (lambda residual: residual, raybp.InputError, r"function of \(residual, sent\)"),
        (lambda residual, sent: open("file"), raybp.InputError, "numba can compile: .*open"),  # noqa: SIM115
        (max, raybp.InputError, "must be a function"),
    ],
)
def test_a_faulty_priority_is_named(priority, error, cause):
    schedule = type("Mine", (), {"priority": staticmethod(priority)})
    with pytest.raises(error, match=f"priority of Mine .*{cause}"):
        raybp.Engine(GRID, schedule=schedule).marginals()
