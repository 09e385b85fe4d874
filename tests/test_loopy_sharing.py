"""Ways of sharing out a loopy run that must not change its numbers: renumbering, stages on threads, and overlap."""

import numpy as np
import pytest
from hard_models import patched
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Spec, textbook_bp
from test_kinds import Count
from test_loopy_kernels import grouped_spec, irregular

import raybp
from raybp.methods.loopy.kernels import stages
from raybp.methods.loopy.schedules import residual
from raybp.methods.sharding import locality, partition

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


def grid_pairs(side):
    x = np.arange(side * side).reshape(side, side)
    return np.r_[np.c_[x[:, :-1].ravel(), x[:, 1:].ravel()], np.c_[x[:-1].ravel(), x[1:].ravel()]]


def on_pairs(pairs, states=2):
    model = raybp.FactorGraph()
    model.add_variables(int(pairs.max()) + 1, states=states)
    model.add_factors(pairs, log_tables=np.random.default_rng(0).normal(0, 0.5, (len(pairs), states, states)))
    return model


@pytest.fixture
def renumbered(monkeypatch):
    """Every graph is renumbered. The list gets the parts."""
    parts, renumber = [], partition.renumbered
    monkeypatch.setattr("raybp.tuning.LEAST_ENDS_TO_RENUMBER", 0)
    monkeypatch.setattr("raybp.tuning.WIDEST_FRONT", 1.0)
    monkeypatch.setattr("raybp.tuning.VARIABLES_PER_WINDOW", 4)
    monkeypatch.setattr(locality, "is_scattered", lambda _: True)
    monkeypatch.setattr(partition, "renumbered", lambda *a: parts.append(renumber(*a)) or parts[-1])
    return parts


@pytest.mark.parametrize("placement", [{}, {"cluster": raybp.SimulatedCluster(3)}])
def test_a_renumbered_graph_matches_the_textbook(placement, renumbered):
    for seed in range(12):
        spec = grouped_spec(seed)
        expected = np.concatenate(textbook_bp(spec, 3, 0.4, False)[0])
        options = {"damping": 0.4, "tolerance": 0, "max_rounds": 3, "trace": "beliefs", **placement}
        post = raybp.Engine(spec.build(), schedule="synchronous", **options).marginals(**spec.query)
        assert_allclose(post.flat, expected, 1e-7, 1e-300)
        assert_allclose(post.trace.rounds[-1].beliefs, expected, 1e-7, 1e-300)
    assert sum((np.diff(part.variable_ids) < 0).any() for part in renumbered) >= 12


@pytest.mark.parametrize("placement", [{}, {"cluster": raybp.SimulatedCluster(2)}])
def test_every_answer_of_a_renumbered_graph_is_in_the_models_order(placement, request):
    random, sizes = np.random.default_rng(1), [2, 3, 4] * 12
    scopes = [*random.permutation(36)[grid_pairs(6)].tolist(), *([v] for v in range(36)), []]
    factors = [
        (scope, random.normal(0, 0.2 if scope[1:] else 1, [sizes[v] for v in scope])) for scope in scopes
    ]
    model = Spec(sizes, factors).build()
    given = {"evidence": {7: 1}, "likelihood": {11: [0.2, 0.3, 0.9, 0.1]}}

    def answers():
        engine = raybp.Engine(model, method="bp", tolerance=1e-12, **placement)
        post, best = engine.marginals(**given), engine.most_probable(**given)
        assert best.converged  # Or the order of decoding could matter.
        tables = [each.table.ravel() for each in engine.factor_beliefs(**given).values()]
        visits = (
            raybp.Engine(model, method="bp", trace=True, **placement).marginals().trace.updates_by_variable
        )
        return np.r_[post.flat, post.log_z, best.log_score, best.states(range(36)), *tables, visits]

    expected, parts = answers(), request.getfixturevalue("renumbered")
    assert_allclose(answers(), expected, atol=1e-9)
    assert parts


def test_checkpoints_and_ordered_schedules_keep_the_models_order(renumbered, tmp_path):
    model = on_pairs(grid_pairs(5))
    raybp.Engine(model, method="bp", checkpoint=tmp_path).marginals()
    raybp.Engine(model, schedule="sequential").marginals()
    assert not renumbered


def test_kept_messages_do_not_depend_on_the_numbering(request, tmp_path):
    model, evidence = on_pairs(np.random.default_rng(0).permutation(36)[grid_pairs(6)], 3), {4: 1}

    def answer(name, **options):
        engine = raybp.Engine(model, method="bp", **options)
        return engine.marginals(evidence=evidence, output=tmp_path / name, keep_messages=True)

    plain, parts = answer("plain"), request.getfixturevalue("renumbered")
    found = answer("renumbered")
    for variable in (4, 9, 30):
        ours, theirs = (each.explain(variable).to_pandas().select_dtypes("number") for each in (found, plain))
        assert_allclose(ours, theirs, atol=1e-9)
    for name in ("plain", "renumbered"):
        assert answer(f"after {name}", warm_start=tmp_path / name).stats.rounds <= 1 < plain.stats.rounds
    assert len(parts) == 3


def test_renumbering_leaves_the_default_room_for_its_queue(renumbered):
    model = on_pairs(grid_pairs(20), 4)
    needed = raybp.Engine(model, schedule="synchronous").plan().memory
    for schedule in (None, "synchronous"):
        raybp.Engine(model, method="bp", schedule=schedule, memory_limit=int(needed) + 1).marginals()
        assert len(renumbered) == bool(schedule)


def test_only_a_graph_with_hidden_locality_is_renumbered():
    random, pairs = np.random.default_rng(0), grid_pairs(100)
    ids = random.permutation(10_000)
    hub = np.c_[np.arange(1, 10_000), np.zeros(9_999, int)]
    for plain in (pairs, np.c_[np.tile(ids, 2), np.r_[np.roll(ids, 1), np.roll(random.permutation(ids), 1)]]):
        assert locality.locality_order(on_pairs(plain[plain[:, 0] != plain[:, 1]]).freeze()) is None
    for hidden in (pairs, np.r_[pairs, hub]):
        engine = raybp.Engine(on_pairs(ids[random.permutation(hidden)]), method="bp", max_rounds=1)
        engine.marginals()
        scopes = engine._solver.shards.runner._shards[0].part.groups[0].scopes
        assert np.quantile(np.ptp(scopes, axis=1), 0.6) < 1024


class Listed:
    """Random messages, with repeats and with runs of neighbours."""

    def select(self, messages):
        firsts = messages.random.integers(messages.count, size=messages.count // 2)
        return np.minimum(firsts[:, None] + np.arange(3), messages.count - 1)[
            messages.random.random((firsts.size, 3)) < 0.7
        ]


class Largest:
    parallel = True

    def select(self, messages):
        return np.argsort(messages.residuals().round(9), kind="stable")[-messages.count // 10 :]


@pytest.fixture
def dealt(monkeypatch):
    """Every list is shared among threads. This one gets the speed that each could gain."""
    speeds, deal = [], stages.deal
    monkeypatch.setattr("raybp.tuning.LEAST_WORK_PER_THREAD", 1)
    monkeypatch.setattr("raybp.tuning.LEAST_BATCH_WORK_PER_THREAD", 1)
    monkeypatch.setattr("raybp.tuning.LEAST_GAIN_OF_STAGES", 0)
    monkeypatch.setattr("raybp.tuning.WORK_PER_BIN", 400)
    monkeypatch.setattr(stages, "deal", lambda *a: speeds.append((found := deal(*a))[2]) or found)
    return speeds


def test_a_sequential_sweep_on_threads_matches_the_textbook(dealt):
    for seed in range(12):
        spec = grouped_spec(seed)
        order = np.concatenate(
            [group.ids for group in spec.build().freeze().groups if group.arity > 1]
        ).tolist()
        expected = np.concatenate(textbook_bp(spec, 2, 0.3, False, order)[0])
        engine = raybp.Engine(
            spec.build(), schedule="sequential", damping=0.3, tolerance=0, max_rounds=2, threads=3
        )
        assert_allclose(engine.marginals(**spec.query).flat, expected, 1e-7, 1e-300)
    assert max(dealt) > 1


@pytest.mark.parametrize("schedule", ["sequential", Listed, Largest])
@pytest.mark.parametrize("name", ["one triple", "zeros", "hubs", "Parity"])
def test_threads_keep_the_order_of_any_list(name, schedule, dealt, monkeypatch):
    def run(threads):
        engine = raybp.Engine(irregular(name), schedule=schedule, tolerance=0, max_rounds=2, threads=threads)
        return engine.marginals().flat

    alone = run(1)
    assert not dealt
    assert_allclose(run(2), alone, atol=1e-12)
    monkeypatch.setattr("raybp.tuning.LOOPY_WORK_PER_STEP", 5000)
    assert_allclose(run(5), alone, atol=1e-12)
    assert dealt or schedule is Largest


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_sweep_of_a_grid_keeps_two_threads_busy_and_is_dealt_once(by_rows, dealt):
    pairs = grid_pairs(60)
    model = on_pairs(pairs[np.argsort(pairs[:, 0], kind="stable")] if by_rows else pairs)
    raybp.Engine(model, schedule="sequential", tolerance=0, max_rounds=3, threads=2).marginals()
    assert len(dealt) == 1 and dealt[0] > 1.55  # Of 1.71 at most, since threads meet after each stage.


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("schedule", ["synchronous", "frontier"])
@pytest.mark.parametrize("query", ["marginals", "most_probable"])
def test_shards_work_while_envelopes_travel_and_change_no_bit(query, schedule, shards, monkeypatch):
    model = on_pairs(grid_pairs(48))
    cluster = raybp.SimulatedCluster(shards, latency=1e-4, jitter=0.0, update_time=1e-6)
    monkeypatch.setattr("raybp.tuning.WORK_PER_CHUNK", 64)

    def run():
        engine = raybp.Engine(model, schedule=schedule, damping=0.3, max_rounds=60, cluster=cluster)
        result = getattr(engine, query)(evidence={5: 1})
        return result, result.flat if query == "marginals" else result.states(range(48 * 48))

    waiting, expected = run()
    monkeypatch.setattr("raybp.tuning.LEAST_MESSAGES_TO_OVERLAP", 8)
    working, found = run()
    assert_array_equal(found, expected)
    assert working.stats.updates == waiting.stats.updates
    assert working.stats.seconds < waiting.stats.seconds - 3e-4


@pytest.mark.parametrize("name", ["one triple", "zeros", "triples"])
def test_the_defaults_queue_runs_in_parts_to_the_same_numbers_on_any_threads(name, monkeypatch):
    jobs, run_jobs = [], residual.in_any_order
    monkeypatch.setattr(residual, "in_any_order", lambda *a: jobs.append(len(a[0])) or run_jobs(*a))
    constants = {
        "QUICK_ROUNDS": 1,
        "MOST_MESSAGES_IN_ONE_QUEUE": 0,
        "MESSAGES_PER_REGION": 50,
        "MOST_BETWEEN_PARTS": 0.7,
    }
    with patched(LEAST_REGIONS_PER_PART=8, **constants):
        alone, shared = (
            raybp.Engine(irregular(name), method="bp", tolerance=1e-9, threads=threads).marginals(
                evidence={3: 1}
            )
            for threads in (1, 4)
        )
    assert shared.converged and shared.stats.schedule == "residual" and max(jobs) > 3
    assert_array_equal(shared.flat, alone.flat)
    expected = raybp.Engine(irregular(name), schedule="synchronous", tolerance=1e-10).marginals(
        evidence={3: 1}
    )
    assert_allclose(shared.flat, expected.flat, atol=1e-7)


def test_the_overlap_does_not_call_a_users_kind_again(monkeypatch):
    model, calls, compute = raybp.FactorGraph(), [], Count.log_messages
    model.add_variables(400, states=2)
    model.add_factors(grid_pairs(20), Count([0.1]))
    monkeypatch.setattr("raybp.tuning.WORK_PER_CHUNK", 64)
    monkeypatch.setattr(Count, "log_messages", classmethod(lambda _, *a: calls.append(1) or compute(*a)))
    counts = []
    for least in (10**9, 8):
        monkeypatch.setattr("raybp.tuning.LEAST_MESSAGES_TO_OVERLAP", least)
        options = {"tolerance": 0, "max_rounds": 3, "cluster": raybp.SimulatedCluster(2)}
        raybp.Engine(model, schedule="synchronous", **options).marginals()
        counts.append(len(calls))
    assert counts[1] == 2 * counts[0] > 0
