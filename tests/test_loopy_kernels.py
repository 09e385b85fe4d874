"""Loopy kernels on graphs large enough for vectors and threads: their numbers, and that they stay on the fast path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Spec, marginal, textbook_bp
from test_kinds import Count

import raybp
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.loopy.backends import chunks, kind_encoding
from raybp.methods.loopy.backends.cpu import CpuBackend
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels import passes
from raybp.methods.loopy.kernels.work import COMPARE, LOG_Z, SYNCHRONOUS
from raybp.methods.loopy.shard import LoopyShard

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("raybp.tuning.LEAST_WORK_PER_THREAD", 1)
    monkeypatch.setattr("raybp.tuning.WORK_PER_CHUNK", 16)


def grouped_spec(seed):
    """A few shapes with 8 to 19 factors each. State 0 everywhere is possible."""
    random = np.random.default_rng(seed)
    kinds = random.choice([1, 2, 2, 2, 3, 4, 5, 9, 16], random.integers(1, 3))
    sizes = np.repeat(kinds, 7).tolist()
    strengths, zero_share = random.choice([1, 1, 40, 300, 1e4], 2), random.choice([0, 0, 0.03, 0.3])

    def table(shape):
        logs = random.normal(size=shape) * strengths[int(random.random() < 0.2)]
        logs[(random.random(shape) < zero_share) & (np.indices(shape).sum(axis=0) > 0)] = -np.inf
        return logs

    factors = [([v], table([size])) for v, size in enumerate(sizes)]
    for _ in range(random.integers(1, 3)):
        blocks = random.integers(len(kinds), size=random.choice([2, 2, 2, 3] + [4] * (max(sizes) < 5)))
        for _ in range(random.integers(8, 20)):
            scope = (7 * blocks + random.permutation(7)[: blocks.size]).tolist()
            factors.append((scope, table(kinds[blocks])))
    return Spec(sizes, factors, evidence={0: 0} if seed % 2 else {})


@pytest.mark.parametrize(
    "placement", [{"threads": 1}, {"threads": 3}, {"cluster": raybp.SimulatedCluster(3)}]
)
@pytest.mark.parametrize("states", [2, 3])
def test_a_check_in_sections_finds_what_a_whole_one_does(placement, states, small_chunks, monkeypatch):
    random, ring = np.random.default_rng(states), np.arange(1200)
    graph = raybp.FactorGraph()
    graph.add_variables(ring.size, states=states)
    for step in (1, 3):
        scopes = np.stack([ring, (ring + step) % ring.size], axis=1)
        graph.add_factors(scopes, log_tables=random.normal(size=(ring.size, states, states)))
    checks, counts, check, sections_of = [], [], FixedPoint._check, chunks.sections_of
    monkeypatch.setattr(FixedPoint, "_check", lambda self: checks.append(check(self)) or checks[-1])
    monkeypatch.setattr(chunks, "sections_of", lambda *a: counts.append(len(each := sections_of(*a))) or each)

    def run():
        checks.clear()
        for rounds in (1, 2, 5, 500):
            engine = raybp.Engine(graph, schedule="synchronous", damping=0.5, max_rounds=rounds, **placement)
            post = engine.marginals(evidence={7: 1})
        assert post.converged
        return list(checks), post.flat.tolist()

    whole = run()
    assert set(counts) == {1}
    counts.clear()
    monkeypatch.setattr("raybp.tuning.MOST_KEPT_MESSAGE_ENTRIES", 0)
    monkeypatch.setattr("raybp.tuning.MESSAGES_PER_SECTION", 300)
    assert run() == whole
    assert min(counts) > 3


def test_only_scattered_ids_are_fetched_ahead():
    chain = np.stack([np.arange(4999), np.arange(1, 5000)], axis=1)
    for scopes, scattered in ((chain, False), (np.random.default_rng(0).permutation(5000)[chain], True)):
        model = raybp.FactorGraph()
        model.add_variables(5000, states=2)
        model.add_factors(scopes, log_tables=np.eye(2)[None])
        engine = raybp.Engine(model, schedule="synchronous", tolerance=0, max_rounds=1)
        engine.marginals()
        graph = engine._solver.shards.runner._shards[0].backend.host.graph
        assert graph.scattered is scattered
        assert not any(each.ctypes.data % 64 for each in (graph.tables, graph.messages, graph.beliefs))


@pytest.mark.parametrize("maximise", [False, True])
def test_vectors_of_factors_match_the_textbook(maximise, small_chunks):
    placements = [{"threads": 1}, {"threads": 3}, {"cluster": raybp.SimulatedCluster(2)}]
    for seed in range(90):
        spec, damping = grouped_spec(seed), [0.0, 0.4][seed // 3 % 2]
        beliefs, _ = textbook_bp(spec, 3, damping, maximise)
        options = {"damping": damping, "tolerance": 0, "max_rounds": 3, **placements[seed % 3]}
        engine = raybp.Engine(spec.build(), schedule="synchronous", trace="beliefs", **options)
        try:
            result = (engine.most_probable if maximise else engine.marginals)(**spec.query)
        except raybp.RunError:
            assert maximise and any(np.isinf(logs).any() for _, logs in spec.factors)
            continue
        assert_allclose(result.trace.rounds[-1].beliefs, np.concatenate(beliefs), 1e-7, 1e-300, err_msg=seed)


def irregular(name):
    random, graph, count = np.random.default_rng(0), raybp.FactorGraph(), 1600
    states = {"three states": 3, "hubs": 5, "Potts": 8}.get(name, 2)
    x = graph.add_variables(count, states=states)
    graph.add_factors(x[:, None], log_tables=random.normal(size=(count, states)))
    scopes = np.stack([np.tile(x, 2), np.concatenate([np.roll(x, 1), np.roll(x, 40)])], axis=1)
    if name == "hubs":
        scopes = np.stack([np.tile(x[20:], 2), np.concatenate([x[20:] % 10, 10 + x[20:] % 10])], axis=1)
    if name in ("triples", "Parity"):
        scopes = np.column_stack([scopes, np.roll(scopes[:, 0], 77)])
    logs = random.normal(size=(len(scopes), *[states] * scopes.shape[1])) * (12 if name == "strong" else 0.5)
    if name == "zeros":
        logs[random.random(len(logs)) < 0.2, 0, 1] = -np.inf
    if name in ("Potts", "Parity"):
        graph.add_factors(scopes, raybp.kinds.Potts(0.7) if name == "Potts" else raybp.kinds.Parity())
    else:
        graph.add_factors(scopes, log_tables=logs)
    if name == "one triple":
        graph.add_factor([0, 1, 2], log_table=random.normal(size=(2, 2, 2)))
    return graph


@pytest.mark.parametrize("query", ["marginals", "most_probable"])
@pytest.mark.parametrize(
    ("name", "most"),
    [
        *((name, 3) for name in ("plain", "one triple", "zeros", "strong")),
        *{"three states": 8, "triples": 6, "hubs": 13, "Potts": 20, "Parity": 6}.items(),
    ],
)
def test_irregular_graphs_stay_in_vectors_and_out_of_logs(name, most, query, monkeypatch):
    """Kernels count their work. Single factors, or logs, would count about eight times as much."""
    work, run_steps = [], passes.run_steps

    def counted(graph, out, shared, thread, mode, *arguments):
        done = run_steps(graph, out, shared, thread, mode, *arguments)
        work.append(graph.work[fields.DONE] * (mode == SYNCHRONOUS))
        return done

    counted.load = run_steps.load
    monkeypatch.setattr(passes, "run_steps", counted)
    engine = raybp.Engine(irregular(name), schedule="synchronous", damping=0.5, tolerance=0, max_rounds=20)
    try:
        updates = getattr(engine, query)(evidence={5: 0}).stats.updates
    except raybp.RunError:
        assert name in ("zeros", "Parity")
        updates = 20 * 3200 * (2 + (name == "Parity"))
    assert 1 < sum(work) / updates < most


@pytest.mark.parametrize("query", ["marginals", "most_probable"])
@pytest.mark.parametrize("strength", [0.4, 3, 300])
def test_binary_formulas_decide_and_sum_as_the_general_ones_do_in_less_work(strength, query, monkeypatch):
    random, ring, work, run_steps = np.random.default_rng(1), np.arange(64), {}, passes.run_steps
    fields_, tables = random.normal(size=(64, 2)) * 3 * strength, random.normal(size=(128, 2, 2)) * strength
    triples = random.normal(size=(16, 2, 2, 2)) * strength

    def counted(graph, out, shared, thread, mode, *arguments):
        done = run_steps(graph, out, shared, thread, mode, *arguments)
        work[mode] = graph.work[fields.DONE] / graph.targets.size
        return done

    def answer(states, rounds):
        def padded(logs):  # A third state that never happens changes no number.
            return np.pad(logs, [(0, 0)] + [(0, states - 2)] * (logs.ndim - 1), constant_values=-np.inf)

        graph = raybp.FactorGraph()
        graph.add_variables(64, states=states)
        graph.add_factors(ring[:, None], log_tables=padded(fields_))
        graph.add_factors(
            np.c_[np.tile(ring, 2), np.r_[(ring + 1) % 64, (ring + 8) % 64]], log_tables=padded(tables)
        )
        graph.add_factors(ring[:48].reshape(3, 16).T, log_tables=padded(triples))
        return getattr(raybp.Engine(graph, schedule="synchronous", max_rounds=rounds), query)(evidence={3: 1})

    monkeypatch.setattr(passes, "run_steps", counted)
    for rounds in (2, 8, 14, 60):
        general, binary = answer(3, rounds), answer(2, rounds)
        assert binary.converged == general.converged
        total = "log_z" if query == "marginals" else "log_score"
        assert getattr(binary, total) == pytest.approx(getattr(general, total), abs=1e-7)
    if strength < 1:
        assert binary.converged and work[COMPARE] < 3 and work.get(LOG_Z, 0) < 5


@pytest.mark.parametrize(
    ("shape", "states"), {(2, 2, 2): 2, (3, 3): 3, (4, 4): 4, (5, 5): 5, (3, 3, 3): 0, (3, 4): 0}.items()
)
def test_common_shapes_go_to_the_passes_compiled_for_them(shape, states):
    """Counted work would not show the difference."""
    graph = raybp.FactorGraph()
    graph.add_factor([graph.add_variables(1, size)[0] for size in shape], np.ones(shape))
    assert kind_encoding.kernel_for(graph.freeze().groups[0], False).states == states


@pytest.mark.parametrize("schedule", ["synchronous", "frontier"])
@pytest.mark.parametrize("name", ["one triple", "zeros", "hubs"])
def test_threads_and_pauses_change_no_bit(name, schedule, small_chunks, monkeypatch):
    def run(threads, **options):
        return raybp.Engine(irregular(name), schedule=schedule, threads=threads, **options).marginals()

    alone, many = run(1), run(256 if name == "zeros" else 3)
    watched = run(2, callback=lambda _: None)
    monkeypatch.setattr("raybp.tuning.LOOPY_WORK_PER_STEP", 2000)
    for other in (many, watched, run(2)):
        assert other.converged and other.stats.updates == alone.stats.updates
        assert other.log_z == alone.log_z
        assert_array_equal(other.flat, alone.flat)


@pytest.mark.parametrize("placement", [{}, {"cluster": raybp.SimulatedCluster(3)}])
@pytest.mark.parametrize("name", ["plain", "zeros", "hubs"])
def test_the_frontier_reaches_the_synchronous_fixed_point_in_fewer_updates(name, placement):
    whole, frontier = (
        raybp.Engine(irregular(name), schedule=schedule, tolerance=1e-9, **placement).marginals()
        for schedule in ("synchronous", "frontier")
    )
    assert whole.converged and frontier.converged
    assert_allclose(frontier.flat, whole.flat, atol=1e-7)
    assert name == "hubs" or frontier.stats.updates < 0.9 * whole.stats.updates


def odd_pairs(seed):
    """A ring with chords. A few tables are too strong for odds, or have a zero, and a triple shifts their messages."""
    random, count = np.random.default_rng(seed), 37 + seed
    factors = [([v], random.normal(size=2)) for v in range(count)] + [
        ([0, 5, 9], random.normal(size=(2, 2, 2)))
    ]
    for step in (1, 4):
        for variable in range(count):
            logs = random.normal(0, 0.3, (2, 2))
            logs[1] -= random.choice([0, 600, np.inf], p=[0.94, 0.03, 0.03])
            factors.append(([variable, (variable + step) % count], logs))
    return Spec([2] * count, factors)


@pytest.mark.parametrize("options", [{"schedule": "frontier"}, {"schedule": "frontier", "trace": True}, {}])
def test_a_frontier_over_pairs_with_odd_ones_among_them_reaches_the_textbooks_fixed_point(
    options, monkeypatch
):
    monkeypatch.setattr("raybp.tuning.MANY_MESSAGES", 0)
    monkeypatch.setattr("raybp.tuning.DENSE_FRONTIER", 2.0)
    for seed in range(8):
        spec = odd_pairs(seed)
        beliefs, log_z = textbook_bp(spec, 16)
        post = raybp.Engine(spec.build(), method="bp", tolerance=1e-9, **options).marginals()
        assert post.converged and post.stats.schedule == "frontier"
        assert_allclose(post.flat, np.concatenate(beliefs), atol=1e-6)
        assert post.log_z == pytest.approx(log_z, abs=1e-6)


def test_numbering_a_frontiers_steps_afresh_changes_no_bit(monkeypatch):
    def run():
        post = raybp.Engine(irregular("plain"), schedule="frontier", damping=0.7, tolerance=1e-9).marginals()
        return post.stats.updates, post.flat.tolist()

    monkeypatch.setattr("raybp.tuning.DENSE_FRONTIER", 2.0)
    first, stamps, run_steps = run(), [], passes.run_steps
    monkeypatch.setattr(chunks, "MOST_STAMPS", 22)
    monkeypatch.setattr(passes, "run_steps", lambda *given: stamps.append(given[7]) or run_steps(*given))
    assert run() == first
    assert any(map(int.__gt__, stamps, stamps[1:]))


def test_a_frontier_that_lingers_within_the_tolerance_is_checked():
    """Strong news crosses a short chain. News just above the frontier's threshold would cross a long one."""
    graph = raybp.FactorGraph()
    for length, field in ((100, 2.0), (20_000, 1 + 8e-7)):
        x = graph.add_variables(length, states=2)
        graph.add_factors(np.c_[x[:-1], x[1:]], np.eye(2) + 1e-12)
        graph.add_factor([x[0]], [1, field])
    rounds = []
    post = raybp.Engine(graph, schedule="frontier", callback=rounds.append).marginals()
    assert post.converged and 15 < len(rounds) < 25
    assert_allclose(post.probabilities([99, 20_099])[:, 1], [2 / 3, 0.5], atol=1e-6)


@pytest.mark.parametrize(("name", "share"), [("plain", 0.7), ("hubs", 1.15)])
def test_the_default_skips_what_has_settled_and_checks_as_soon_as_all_may_have(name, share, monkeypatch):
    monkeypatch.setattr("raybp.tuning.MANY_MESSAGES", 0)
    whole, default = (
        raybp.Engine(irregular(name), method="bp", schedule=each).marginals()
        for each in ("synchronous", None)
    )
    assert default.converged and default.stats.updates < share * whole.stats.updates


@pytest.mark.parametrize(
    "placement", [{"threads": 1}, {"threads": 3}, {"cluster": raybp.SimulatedCluster(2)}]
)
def test_a_batch_on_loops_matches_the_textbook_without_a_run_for_each_case(placement, monkeypatch):
    monkeypatch.setattr("raybp.methods.loopy.method._propagate", None)
    monkeypatch.setattr("raybp.tuning.ENTRIES_AT_ONCE", 40)
    random, sizes = np.random.default_rng(0), [2, 3, 2, 3, 4]
    scopes = [[0, 1], [1, 2], [2, 3, 4], [4, 0], [3, 0]]
    factors = [(scope, random.normal(0, 0.4, [sizes[v] for v in scope])) for scope in scopes]
    weights = random.random((9, 2, 3))
    weights[2, 0, 1], weights[4, 1] = 0.0, 0.0
    cases = [{0: case % 2} if case % 3 else {} for case in range(9)]
    engine = raybp.Engine(Spec(sizes, factors).build(), method="bp", tolerance=1e-10, **placement)
    batch = engine.batch_marginals(cases, likelihoods=([3, 1], weights), evidence={2: 1})
    assert batch.converged and not batch.exact
    for case, evidence in enumerate(cases):
        if case == 4:
            assert batch.log_z[case] == -np.inf
            continue
        spec = Spec(sizes, factors, False, evidence | {2: 1}, {3: weights[case, 0], 1: weights[case, 1]})
        beliefs, log_z = textbook_bp(spec, 40)
        assert batch.log_z[case] == pytest.approx(log_z, abs=1e-8)
        for variable, belief in enumerate(beliefs):
            assert_allclose(batch.probabilities(variable)[case], belief, atol=1e-8)


def test_a_case_that_synchronous_rounds_do_not_settle_gets_the_adaptive_schedule():
    grid, cases = raybp.generate.ising(6, spread=3, field_spread=0.2, seed=1), [{0: 0}, {7: 1}, {}]
    stuck = raybp.Engine(grid, schedule="synchronous", max_rounds=200).batch_marginals(cases)
    assert not stuck.converged
    engine = raybp.Engine(grid, method="bp")
    batch, alone = engine.batch_marginals(cases), [engine.marginals(evidence=case) for case in cases]
    assert batch.converged
    assert_allclose(batch.probabilities(20), [post.probabilities(20) for post in alone], atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "hubs", "triples"])
def test_a_queue_in_regions_reaches_the_same_fixed_point_with_few_more_updates(name, monkeypatch):
    def run():
        return raybp.Engine(irregular(name), schedule="residual", tolerance=1e-8).marginals()

    strict = run()
    monkeypatch.setattr("raybp.tuning.MOST_MESSAGES_IN_ONE_QUEUE", 0)
    monkeypatch.setattr("raybp.tuning.MESSAGES_PER_REGION", 500)
    relaxed = run()
    assert relaxed.converged and 0 < abs(relaxed.stats.updates / strict.stats.updates - 1) < 0.5
    assert_allclose(relaxed.flat, strict.flat, atol=1e-6)


@pytest.mark.parametrize("copies", [1, 9])
@pytest.mark.parametrize("shape", [(40, 1, 1, 1, 2), (3, 3, 3, 3, 1, 2), (200, *[1] * 20, 2)])
def test_tables_with_variables_of_one_state_are_exact(shape, copies):
    random, arity = np.random.default_rng(0), len(shape)
    own = [(list(range(arity)), random.normal(size=shape))]
    own += [([v], random.normal(size=size)) for v, size in enumerate(shape)]
    factors = [([v + copy * arity for v in scope], logs) for copy in range(copies) for scope, logs in own]
    post = raybp.Engine(Spec([*shape] * copies, factors).build(), schedule="synchronous").marginals()
    joint = Spec([*shape], own).log_joint()
    assert_allclose(post.flat, np.tile(np.concatenate([marginal(joint, [v]) for v in range(arity)]), copies))


@pytest.mark.parametrize("schedule", ["synchronous", "frontier"])
@pytest.mark.parametrize("states", [2, 3])
def test_larger_trees_with_energies_of_1e4_are_exact(states, schedule):
    for seed in range(30):
        random, count = np.random.default_rng(seed), 60
        factors = [([v], random.normal(size=states) * random.choice([1, 1e4])) for v in range(count)]
        for child in range(1, count):
            logs = random.normal(size=(states, states)) * random.choice([1, 1e4])
            factors.append(([int(random.integers(max(child - 6, 0), child)), child], logs))
        spec = Spec([states] * count, factors)
        post, exact = (
            raybp.Engine(spec.build(), schedule=each).marginals() for each in (schedule, "dataflow")
        )
        assert post.converged, seed
        assert_allclose(post.flat, exact.flat, atol=1e-5)


@pytest.mark.parametrize("placement", [{}, {"cluster": raybp.SimulatedCluster(3)}])
def test_clear_states_are_those_that_conditioning_would_choose(placement, monkeypatch):
    clear_states, shares = CpuBackend.clear_states, []

    def watched(backend):
        clear = yield from clear_states(backend)
        shares.append(np.mean(clear >= 0))
        return clear if is_trusted else np.full_like(clear, -1)

    monkeypatch.setattr(CpuBackend, "clear_states", watched)
    for seed in range(24):
        spec, found = grouped_spec(seed), []
        if seed % 3 == 0:  # Ties.
            spec = Spec(spec.sizes, [(scope, np.round(logs)) for scope, logs in spec.factors])
        rounds = {"tolerance": 0, "max_rounds": (1, 3, 8, 40)[seed // 2 % 4], "damping": 0.3}
        engine = raybp.Engine(spec.build(), schedule="synchronous", **rounds, **placement)
        for is_trusted in (True, False):  # noqa: B007
            try:
                found.append(engine.most_probable(evidence=spec.evidence).to_dict()["assignment"])
            except raybp.RunError as error:
                found.append(str(error))
        assert found[0] == found[1]
    assert min(shares) < 0.3 and max(shares) > 0.9 and np.mean(shares) > (0.05 if placement else 0.4)


@pytest.fixture
def divisible(monkeypatch):
    monkeypatch.setattr("raybp.tuning.LEAST_ENDS_PER_THREAD", 50)
    return raybp.generate.ising(12, coupling=0.2, field_spread=1.0, seed=1)


@pytest.mark.parametrize(
    "schedule", ["random", "active-set", "asynchronous", "residual", "splash", "spanning-tree"]
)
def test_threads_take_a_shard_each_under_a_serial_schedule_and_runs_repeat(schedule, divisible):
    whole = raybp.Engine(divisible, schedule="synchronous", tolerance=1e-10)
    engines = [
        raybp.Engine(divisible, schedule=schedule, tolerance=1e-10, threads=3, trace=t) for t in (False, True)
    ]
    plain, traced = (engine.marginals(evidence={5: 1}) for engine in engines)
    assert engines[0].plan().shards == 3 and plain.converged and not plain.stats.actors
    assert_allclose(plain.flat, whole.marginals(evidence={5: 1}).flat, atol=1e-8)
    assert_array_equal(plain.flat, traced.flat)
    assert engines[0].most_probable().log_score == pytest.approx(whole.most_probable().log_score)


def test_a_graph_stays_whole_where_shards_would_change_a_promise(divisible, tmp_path):
    def shards(**options):
        return raybp.Engine(divisible, **{"schedule": "residual", "threads": 3} | options).plan().shards

    alone = raybp.Engine(divisible, schedule="residual", threads=1).plan().memory
    assert (
        shards(checkpoint=tmp_path)
        == shards(schedule="sequential")
        == shards(memory_limit=int(alone) + 1)
        == 1
    )
    divisible.add_factor([0, 1, 2], Count([0.1]))  # Its Python may not be safe on threads.
    assert shards() == 1


def test_an_error_or_an_interrupt_on_one_thread_ends_all_and_leaves_the_engine_usable(divisible, monkeypatch):
    engine, check = raybp.Engine(divisible, schedule="residual", threads=3), LoopyShard.check
    expected = engine.marginals().flat
    for index, error in ((0, KeyboardInterrupt), (2, MemoryError)):

        def failing(shard, mail, index=index, error=error):
            if mail.shard == index:
                raise error
            return check(shard, mail)

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(LoopyShard, "check", failing)
            engine.marginals()
        assert_array_equal(engine.marginals().flat, expected)
