"""Large forests: against enumeration when small ones are sent the same way, and against plain recursion in logs."""

import math
from functools import partial

import numpy as np
import pytest
from forests import random_forest, recursion
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Spec, log_marginal, marginal, random_spec

import raybp
from raybp import tuning
from raybp.methods.forest.kernels import passes
from raybp.methods.junction_tree.shard import TreeShard
from raybp.model import FactorGroup


@pytest.fixture(autouse=True)
def no_junction_tree(request, monkeypatch):
    """Fail a test whose forest goes to the junction tree."""
    if "tree" not in request.fixturenames:
        monkeypatch.setattr(tuning, "LARGE_FOREST", 1)
        monkeypatch.setattr(tuning, "FOREST_KEPT_WHOLE", 1)
        monkeypatch.setattr(TreeShard, "__init__", None)


@pytest.fixture
def tree():
    """Asking for this allows the junction tree."""


@pytest.fixture
def small_steps(monkeypatch):
    """Pause often, and share any forest among threads."""
    for name, value in {
        "TREE_WORK_PER_STEP": 2000,
        "VARIABLES_AT_ONCE": 100,
        "TREE_WORK_FOR_THREADS": 1,
        "FOREST_ENTRIES_FOR_THREADS": 0,
        "CHAIN_ENTRIES_FOR_THREADS": 0,
        "FOREST_ROW_WORK_FOR_THREADS": 0,
    }.items():
        monkeypatch.setattr(tuning, name, value)


def chain(count=3000, states=3, seed=0):
    random, graph = np.random.default_rng(seed), raybp.FactorGraph()
    ids = graph.add_variables(count, states)
    graph.add_factors(ids[:, None], random.random((count, states)))
    graph.add_factors(np.stack([ids[:-1], ids[1:]], axis=1), random.random((states, states)))
    return graph


def test_small_forests_agree_with_enumeration():
    for seed in range(300):
        spec = random_spec(seed, shape="forest")
        engine, joint = raybp.Engine(spec.build(), method=("auto", "bp")[seed % 2]), spec.log_joint()
        if joint.max() == -np.inf:
            for ask in (engine.marginals, engine.log_z, engine.most_probable):
                with pytest.raises(raybp.ImpossibleEvidenceError):
                    ask(**spec.query)
            continue
        post, best = engine.marginals(**spec.query), engine.most_probable(**spec.query)
        expected = np.concatenate([marginal(joint, [v]) for v in range(joint.ndim)])
        assert_allclose(post.flat, expected, rtol=1e-9, atol=1e-300)
        assert_allclose([post.log_z, engine.log_z(**spec.query).value], log_marginal(joint, []), atol=1e-9)
        assert_allclose([joint[tuple(best.chosen)], best.log_score], joint.max(), atol=1e-9)
        beliefs = engine.factor_beliefs(**spec.query)
        assert len(beliefs) == len(spec.factors)
        for belief in [*beliefs.values(), *engine.factor_beliefs(list(beliefs)[::2], **spec.query).values()]:
            assert_allclose(belief.table, marginal(joint, belief.ids.tolist()), rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize(
    ("shape", "sizes", "strength", "zeros", "directed"),
    [
        ("chain", [3], 1, 0, False),
        ("chain", [13, 24, 29], 60, 0.3, False),
        ("tree", [1, 2, 4, 5, 17], 1, 0.3, False),
        ("hub", [2, 6], 5, 0, False),
        ("islands", [2, 3], 1e4, 0.2, False),
        ("larger factors", [1, 2, 3, 5], 1, 0.2, False),
        ("larger factors", [2, 3, 5], 100, 0.2, False),
        ("larger factors", [2, 3, 5], 1, 0.2, True),
        ("islands", [2, 7], 50, 0, True),
    ],
    ids=str,
)
def test_forests_agree_with_recursion_on_any_threads(
    small_steps, monkeypatch, shape, sizes, strength, zeros, directed
):
    monkeypatch.setattr(tuning, "MOST_UNUSED_STATES", 0 if len(sizes) % 2 else 64)
    spec = random_forest(len(sizes), 300, shape, sizes, strength, zeros, directed)
    model, (log_z, beliefs), (score, _) = spec.build(), recursion(spec), recursion(spec, np.maximum.reduce)
    engines = [raybp.Engine(model, threads=threads) for threads in (1, 2, 3)]
    posts = [engine.marginals(**spec.query) for engine in engines]
    for engine, post in zip(engines, posts, strict=True):
        assert_allclose(post.flat, np.exp(np.concatenate(beliefs)), rtol=1e-9, atol=1e-300)
        assert_array_equal(post.flat, posts[0].flat)
        assert_allclose(post.log_z, log_z, rtol=1e-12)
        assert_allclose(engine.most_probable(**spec.query).log_score, score, rtol=1e-12)
        assert all(post[v][state] == 1 for v, state in spec.evidence.items())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("unused", [0, 64])
def test_hidden_trees_with_shared_and_stacked_tables_agree_with_recursion(
    small_steps, monkeypatch, seed, unused
):
    monkeypatch.setattr(tuning, "MOST_UNUSED_STATES", unused)
    random, count = np.random.default_rng(seed), 120
    (states, symbols), strength = random.choice([2, 3, 4, 6, 14], 2).tolist(), [1, 30, 1e3][seed % 3]
    graph, factors = raybp.FactorGraph(), []
    x, y = random.permutation(graph.add_variables(count, states)), graph.add_variables(count, symbols)
    above = x[random.integers(np.arange(1, count)) if seed % 2 else np.arange(count - 1)]
    for scopes in (np.c_[above, x[1:]], np.c_[x, y][:60], np.c_[y, x][60:], np.c_[x], np.c_[y][::3]):
        logs = (
            random.normal(size=(random.choice([1, len(scopes)]), *graph.cardinalities[scopes[0]])) * strength
        )
        if scopes.shape[1] == 2:
            logs[..., -1, -1] = -np.inf
        graph.add_factors(
            scopes, **{"tables": np.exp(logs)} if seed % 4 == 0 and strength < 99 else {"log_tables": logs}
        )
        factors += zip(scopes.tolist(), np.broadcast_to(logs, (len(scopes), *logs.shape[1:])), strict=True)
    evidence = {int(v): int(random.integers(symbols)) for v in y[random.random(count) < 0.8]}
    spec = Spec(graph.cardinalities.tolist(), factors, evidence=evidence | {int(x[7]): 0})
    (log_z, expected), (score, _) = recursion(spec), recursion(spec, np.maximum.reduce)
    engine = raybp.Engine(graph, threads=1 + seed // 6)
    post, best = engine.marginals(**spec.query), engine.most_probable(**spec.query)
    assert_allclose(post.flat, np.exp(np.concatenate(expected)), rtol=1e-9, atol=1e-300)
    assert_allclose([post.log_z, best.log_score], [log_z, score], rtol=1e-12)
    assert all(best.chosen[v] == state for v, state in spec.evidence.items())
    for belief in engine.factor_beliefs(**spec.query).values():
        for axis, v in enumerate(belief.ids):
            found = np.moveaxis(belief.table, axis, 0).reshape(spec.sizes[v], -1).sum(axis=1)
            assert_allclose(found, np.exp(expected[v]), rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("seed", range(24))
def test_a_chain_whose_ids_follow_it_is_not_searched_for_leaves(small_steps, monkeypatch, seed):
    monkeypatch.setattr("raybp.methods.forest.layout.order_steps", None)
    random, graph, factors = np.random.default_rng(seed), raybp.FactorGraph(), []
    count, (states, symbols) = [3, 4, 5, 6, 120, 121][seed % 6], random.choice([2, 3, 4, 6], 2).tolist()
    low, high = np.sort(random.choice(count + 1, 2, replace=False))
    before, x = graph.add_variables(high - low, 7), graph.add_variables(count, states)
    y = graph.add_variables(count, symbols)
    groups = [np.c_[x[:-1], x[1:]], np.c_[x[low:high], before], np.c_[x, y], np.c_[x]]
    for scopes in (groups[at][:, :: random.choice([1, -1])] for at in random.permutation(4)):
        logs = random.normal(size=(random.choice([1, len(scopes)]), *graph.cardinalities[scopes[0]]))
        graph.add_factors(scopes, log_tables=logs * (strength := [1, 300][seed % 5 == 0]))
        tables = np.broadcast_to(logs * strength, (len(scopes), *logs.shape[1:]))
        factors += zip(scopes.tolist(), tables, strict=True)
    monkeypatch.setattr("raybp.model.factors._SMALL_GROUP_ENTRIES", 0)
    observed = np.r_[y[random.random(count) < [1, 0.8][seed % 2]], x[1:2][: seed % 3]].tolist()
    spec = Spec(
        graph.cardinalities.tolist(), factors, evidence={v: int(random.integers(2)) for v in observed}
    )
    (log_z, expected), (score, _) = recursion(spec), recursion(spec, np.maximum.reduce)
    for engine in (raybp.Engine(graph, threads=threads) for threads in (1, 2)):
        post, best = engine.marginals(**spec.query), engine.most_probable(**spec.query)
        assert_allclose(post.flat, np.exp(np.concatenate(expected)), rtol=1e-9, atol=1e-300)
        assert_array_equal(post.flat, raybp.Engine(graph, threads=1).marginals(**spec.query).flat)
        path = sum(logs[tuple(best.chosen[scope])] for scope, logs in factors)
        assert_allclose([post.log_z, best.log_score, path], [log_z, score, score], rtol=1e-12)
        for belief in engine.factor_beliefs(**spec.query).values():
            for axis, v in enumerate(belief.ids):
                found = np.moveaxis(belief.table, axis, 0).reshape(spec.sizes[v], -1).sum(axis=1)
                assert_allclose(found, np.exp(expected[v]), rtol=1e-9, atol=1e-300)


def test_runs_of_scopes_are_taken_for_a_chain_only_if_they_are_a_tree():
    from raybp.methods.forest.chain import chain_steps

    random, taken = np.random.default_rng(0), 0
    for _ in range(4000):
        count, firsts = (
            random.integers(3, 8),
            [random.choice(6, 2, replace=False) for _ in range(random.integers(1, 4))],
        )
        runs = [first + np.arange(random.integers(1, 4))[:, None] for first in firsts]
        if max(run.max() for run in runs) < count:
            groups = [FactorGroup(np.arange(len(run)), run, np.ones((1, 2, 2)), False) for run in runs]
            if found := chain_steps(groups, count, 1):
                scopes, sent, taken = np.concatenate(runs).tolist(), set(), taken + 1
                *steps, root = found[0].steps.reshape(-1, 3).tolist()
                assert sorted(step[0] for step in steps) == list(range(len(scopes)))
                for factor, parent, child in steps:
                    assert sorted([parent, child]) == sorted(scopes[factor]) and not {parent, child} & sent
                    sent.add(child)
                assert sent | {root[2]} == set(range(count))
    assert taken > 10


@pytest.mark.parametrize("stacked", [False, True])
def test_small_pairs_are_taken_in_runs(monkeypatch, stacked):
    """Outside a run, a step is also charged for its table, and so fewer fit in the budget."""
    done, graph = {}, raybp.FactorGraph()
    ids = graph.add_variables(3000, 4)
    graph.add_factors(np.c_[ids[:-1], ids[1:]], log_tables=np.full((2999 if stacked else 1, 4, 4), -1.0))
    monkeypatch.setattr(tuning, "TREE_WORK_PER_STEP", 50 * passes.STEP_WORK)

    def counted(name, kernel, *arguments):
        reached = kernel(*arguments)
        done[name] = max(done.get(name, 0), abs(np.ravel(reached)[0] - arguments[5]))
        return reached

    for name in ("collect", "distribute", "backtrack"):
        monkeypatch.setattr(passes, name, partial(counted, name, getattr(passes, name)))
    raybp.Engine(graph).marginals()
    raybp.Engine(graph).most_probable()
    assert len(done) == 3 and min(done.values()) >= 50


@pytest.mark.parametrize("logarithmic", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_runs_of_unary_factors_break_at_evidence_repeats_and_strong_rows(logarithmic, shared):
    random, graph = np.random.default_rng(0), raybp.FactorGraph()
    graph.add_variables(5, 2)
    x = graph.add_variables(3000, 3)
    rows, logs = np.r_[x[:2000], x[7], x[2000:]], random.normal(-30, 2, (1 if shared else 3001, 3))
    logs[::700, 0], logs[::1100, 1] = -600, -np.inf
    graph.add_factors(rows[:, None], **{"log_tables": logs} if logarithmic else {"tables": np.exp(logs)})
    totals = np.zeros((3005, 3))
    np.add.at(totals, rows, logs)
    totals[x[11], 1:] = -np.inf
    post, log_z = raybp.Engine(graph).marginals(evidence={x[11]: 0}), np.logaddexp.reduce(totals[5:], axis=1)
    assert_allclose(post.log_z, log_z.sum() + 5 * np.log(2), rtol=1e-13)
    assert_allclose(post.probabilities(x), np.exp(totals[5:] - log_z[:, None]), rtol=1e-10)
    assert "state_starts" not in vars(post.model)  # A range of ids is read as a slice.
    for wrong in (np.int8(-1), np.int32(-1), np.uint16(3005)):
        with pytest.raises(raybp.UnknownNameError):
            post.probabilities(np.array([0, wrong], wrong.dtype))


def test_tables_are_not_copied_and_observed_leaves_get_no_block(monkeypatch):
    seen, collect, graph = [], passes.collect, raybp.FactorGraph()
    monkeypatch.setattr(passes, "collect", lambda *given: seen.append(given) or collect(*given))
    x, y = graph.add_variables(1000, 8), graph.add_variables(1000, 4)
    graph.add_factors(np.c_[x[:-1], x[1:]], np.ones((999, 8, 8)))
    graph.add_factors(np.c_[x, y], np.ones((8, 4)))
    assert_allclose(raybp.Engine(graph, threads=1).log_z(evidence=(y, y % 4)).value, 1000 * np.log(8))
    _, variables, blocks, *_ = seen[0]
    assert not variables.begun[y].any() and blocks.weights.size < 13_000


def test_observed_words_take_no_memory_for_their_other_states():
    random, graph = np.random.default_rng(0), raybp.FactorGraph()
    x, y = graph.add_variables(3000, 3), graph.add_variables(3000, 20_000)
    emissions, words = random.random((3, 20_000)), random.integers(20_000, size=3000)
    graph.add_factors(np.c_[x[:-1], x[1:]], np.ones((3, 3)))
    graph.add_factors(np.c_[x, y], emissions)
    engine, rows = raybp.Engine(graph, memory_limit="20MB"), emissions.T[words]
    assert_allclose(engine.log_z(evidence=(y, words)).value, np.log(rows.sum(axis=1)).sum())
    assert_array_equal(engine.most_probable(evidence=(y, words)).states(x), rows.argmax(axis=1))
    post = raybp.Engine(graph, memory_limit="500MB").marginals(x, evidence=(y, words))
    assert_allclose(post.probabilities(x), rows / rows.sum(axis=1, keepdims=True))


def test_observed_leaves_are_left_out_of_both_passes(monkeypatch):
    seen, collect, graph = [], passes.collect, raybp.FactorGraph()
    monkeypatch.setattr(passes, "collect", lambda *given: seen.append(given[5]) or collect(*given))
    x, y = graph.add_variables(1000, 3), graph.add_variables(1000, 2)
    graph.add_factor([0], [1, 2, 3])
    graph.add_factors(np.c_[x[:-1], x[1:]], np.ones((3, 3)))
    graph.add_factors(np.c_[x, y], [[1, 2], [3, 4], [5, 0]])
    best = raybp.Engine(graph).most_probable(evidence=(y, y % 2))
    assert seen[0] == 1000 and best.states(x).tolist() == [2, 1] * 500
    assert_allclose(best.log_score, np.log(3) + 500 * np.log(20))


def test_two_threads_take_half_of_a_chain_each(monkeypatch):
    done, collect = {}, passes.collect

    def counted(*arguments):
        reached, taken = collect(*arguments)
        done[arguments[4]] = done.get(arguments[4], 0) + reached - arguments[5]
        return reached, taken

    monkeypatch.setattr(passes, "collect", counted)
    raybp.Engine(chain(10_000, 24), threads=2).log_z()
    assert_allclose(list(done.values()), [5000, 5000], atol=5)


def test_only_the_variables_near_a_strong_factor_get_exponents(monkeypatch):
    seen, collect, graph = [], passes.collect, chain()
    monkeypatch.setattr(passes, "collect", lambda *given: seen.append(given[2].wide) or collect(*given))
    graph.add_factor([700], log_table=[0, -1e4, 1e4])
    assert raybp.Engine(graph).marginals()[700][2] == 1
    assert np.flatnonzero(seen[-1][:3000]).tolist() == [700]


@pytest.mark.parametrize("strength", [2.0, 1e4, 1e12])
def test_opposed_factors_cancel_exactly_along_a_chain_of_equal_variables(strength):
    graph = raybp.FactorGraph()
    ids = graph.add_variables(4000)
    graph.add_factors(np.stack([ids[:-1], ids[1:]], axis=1), np.eye(2))
    graph.add_factors(ids[:, None], log_tables=np.repeat([[0, strength], [strength, 0]], 2000, axis=0))
    graph.add_factor([17], [0.3, 0.7])
    assert_allclose(raybp.Engine(graph).marginals().probabilities(ids)[:, 1], 0.7, rtol=1e-11)


def test_a_penalty_of_any_size_is_not_a_zero():
    graph = raybp.FactorGraph()
    ids = graph.add_variables(3)
    graph.add_factors([[0, 1], [1, 2]], log_tables=[[0, -1e100], [-1e30, 0]])
    engine = raybp.Engine(graph)
    assert_allclose(engine.log_z(evidence={0: 1, 2: 0}).value, -1e30)
    assert_allclose(engine.log_z(evidence={0: 0, 2: 1}).value, -1e100)
    assert engine.marginals(evidence={0: 1}).probabilities(ids).tolist() == [[0, 1]] * 3


def test_ties_give_one_consistent_assignment():
    graph = raybp.FactorGraph()
    ids = np.random.default_rng(0).permutation(graph.add_variables(1000, 3))
    graph.add_factors(np.stack([ids[:-1], ids[1:]], axis=1), 1 - np.eye(3))
    assert np.diff(raybp.Engine(graph).most_probable().states(ids)).all()


@given(seed=st.integers(0, 2**32))
def test_a_loop_is_never_taken_for_a_forest(seed):
    from raybp.methods.forest.layout import order_steps

    spec = random_spec(seed)
    leader, has_loop = list(range(len(spec.sizes))), False
    for scope, _ in spec.factors:
        joined = {leader[v] for v in scope}
        has_loop |= len(joined) < len(scope)
        leader = [min(joined) if each in joined else each for each in leader]
    assert (order_steps(spec.build().freeze()) is None) == has_loop


def test_likelihoods_in_any_order_are_unary_factors_and_are_copied():
    random, graph = np.random.default_rng(0), chain(20_000)
    ids, rows = random.permutation(20_000), random.random((20_000, 3)) ** 200
    engine, both = raybp.Engine(graph), graph.copy()
    both.add_factors(ids[:, None], rows)
    post = raybp.Engine(both).marginals()
    assert_allclose(engine.marginals(likelihood=(ids, rows)).flat, post.flat, rtol=1e-9, atol=1e-300)
    ordered = rows[np.argsort(ids)]
    best = engine.most_probable(likelihood=(np.sort(ids), ordered))
    terms = [each.log_table[tuple(best.chosen[list(each.scope)])] for each in both.factors()]
    ordered[:] = 1
    assert_allclose([best.log_score, best.log_z.value], [math.fsum(terms), post.log_z], rtol=1e-13)


def test_new_numbers_keep_the_order_of_steps(monkeypatch):
    engine, expected = raybp.Engine(chain()), raybp.Engine(chain(seed=1)).marginals()
    engine.marginals()
    monkeypatch.setattr("raybp.methods.forest.layout.lay_out", None)
    engine.set_model(chain(seed=1))
    assert_array_equal(engine.marginals().flat, expected.flat)


def test_kinds_are_written_as_tables():
    graphs = chain(300, 5), chain(300, 5)
    ids = graphs[0].add_variables(1, 5), graphs[1].add_variables(1, 5)
    graphs[0].add_factor([0, int(ids[0][0])], raybp.kinds.Potts(0.5))
    graphs[1].add_factor([0, int(ids[1][0])], list(graphs[0].factors())[-1].table)
    assert_allclose(*(raybp.Engine(graph).marginals().flat for graph in graphs))


@pytest.mark.parametrize(
    "options",
    [
        {"trace": True},
        {"trace": "beliefs"},
        {"callback": lambda progress: None},
        {"time_limit": 60},
        {"checkpoint": "unused"},
        {"schedule": "collect-distribute"},
        {"cluster": raybp.SimulatedCluster(3)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_watching_a_run_leaves_it_the_same(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, post = (raybp.Engine(chain(), **each).marginals() for each in ({}, options))
    assert_array_equal(post.flat, plain.flat)
    assert (post.stats.method, post.stats.updates, post.exact) == ("bp", 2 * 2999, True)
    assert "trace" not in options or post.trace.rounds[-1].free_energy == -post.log_z


def test_a_callback_sees_progress_and_can_stop_the_run(small_steps):
    seen, graph = [], chain()
    raybp.Engine(graph, callback=lambda progress: seen.append(progress.fraction)).marginals()
    assert seen == sorted(seen) and seen[-1] == 1 and len(set(seen)) > 10
    for fraction in (0, 0.2, 0.7):
        stops = [fraction]
        engine = raybp.Engine(graph, callback=lambda progress, stops=stops: progress.fraction >= stops[0])
        with pytest.raises(raybp.RunError, match="callback stopped"):
            engine.marginals()
        stops[0] = 2
        assert_allclose(engine.marginals().flat, raybp.Engine(graph).marginals().flat)


def test_the_junction_tree_reports_the_same_and_takes_what_needs_its_messages(tree, monkeypatch):
    monkeypatch.setattr(tuning, "LARGE_FOREST", 1)
    spec = random_forest(0, 400, "larger factors", [2, 3])
    model = spec.build()

    def answers(**options):
        asks = [("marginals",), ("marginals", [3, 7]), ("log_z",), ("most_probable",)]
        found = [getattr(raybp.Engine(model, **options), ask)(*ids, **spec.query) for ask, *ids in asks]
        stats = [(r.exact, r.stats.method, r.stats.schedule, r.stats.rounds, r.stats.updates) for r in found]
        plan = raybp.Engine(model, **options).plan()
        numbers = [*found[0].flat, *found[1].flat, found[2].value, found[3].log_score]
        return stats, (plan.method, plan.width, plan.nodes, plan.entries), numbers

    ours, theirs = answers(), answers(trace="messages")
    assert ours[:2] == theirs[:2]
    assert_allclose(ours[2], theirs[2], rtol=1e-10)
    assert raybp.Engine(model).sample(2).stats.method == "bp"
    monkeypatch.setattr(TreeShard, "__init__", None)
    assert answers()[0] == ours[0]


def test_workers_share_a_tree_unless_it_is_large_and_no_schedule_is_named(tree, monkeypatch):
    def shards(**options):
        return raybp.Engine(chain(), cluster=raybp.SimulatedCluster(3), **options).log_z().stats.actors

    assert shards() == 3
    monkeypatch.setattr(tuning, "FOREST_KEPT_WHOLE", 3000)
    assert (shards(), shards(schedule="collect-distribute")) == (1, 3)


def test_many_cases_go_to_the_junction_tree_only_if_it_can_leave_most_out(tree, monkeypatch):
    net, step, calls, collect = (
        raybp.BayesianNetwork(),
        np.array([[0.9, 0.1], [0.3, 0.7]]),
        [],
        passes.collect,
    )
    x = net.add_variables(6000, 2)
    net.add_tables([[0]], [0.5, 0.5])
    net.add_tables(np.c_[x[:-1], x[1:]], step)
    monkeypatch.setattr(passes, "collect", lambda *given: calls.append(1) or collect(*given))
    engine = raybp.Engine(net)
    # What follows the asked variable is barren, and what precedes the observed one is cut off.
    for observed, asked, copies, is_pruned in (
        (5, 6, 1, False),
        (5, 6, 5, True),
        (5000, 5001, 5, True),
        (5, 5000, 5, False),
    ):
        calls.clear()
        found = engine.batch_marginals([{observed: 0}, {observed: 1}] * copies, [asked])
        assert_allclose(found.table, np.tile(np.linalg.matrix_power(step, asked - observed), (copies, 1)))
        assert bool(calls) != is_pruned


@pytest.mark.parametrize("asked", [slice(700, 2000), slice(1, 2400, 2)])
def test_each_case_on_a_long_chain_gives_the_marginals_of_its_own_query(asked):
    random, graph = np.random.default_rng(0), raybp.FactorGraph()
    x = graph.add_variables(2400, 3)
    graph.add_factors(np.c_[x[:-1], x[1:]], random.random((3, 3)))
    engine, weights = raybp.Engine(graph), random.random((2, 2400, 3))
    found = engine.batch_marginals(variables=x[asked], likelihoods=(x, weights)).table
    expected = [engine.marginals(likelihood=(x, own)).probabilities(x[asked]).ravel() for own in weights]
    assert_allclose(found, expected)


def test_a_forest_past_the_memory_limit_is_refused(tree):
    plan = raybp.Engine(chain(100_000)).plan()
    assert raybp.Engine(chain(100_000), memory_limit=int(plan.memory) + 1).marginals().exact
    with pytest.raises(raybp.TooLargeError):
        raybp.Engine(chain(100_000), memory_limit="1MB").marginals()


def test_a_long_chain_is_read_once_and_its_path_is_not_scored_again(monkeypatch):
    count, model = tuning.FACTORS_WORTH_A_KERNEL + 1, raybp.BayesianNetwork()
    ids, table = model.add_variables(count), np.array([[0.9, 0.1], [0.3, 0.7]])
    model.add_table(0, [0.2, 0.8])
    for name in ("model.copies.are_weights", "model.query.Query.log_score"):
        monkeypatch.setattr(f"raybp.{name}", None)
    monkeypatch.setattr("raybp.model.scopes.as_index", lambda ids: ids if ids.size == 1 else 1 / 0)
    model.add_tables(np.c_[ids[:-1], ids[1:]], np.tile(table, (count - 1, 1, 1)))
    with pytest.raises(raybp.ModelError, match="Variable 1 is given a table twice"):
        model.add_tables(np.c_[ids[:-1], ids[1:]], table)
    assert_allclose(
        raybp.Engine(model).most_probable().log_score, np.log(0.8 * 0.3) + (count - 2) * np.log(0.9)
    )


def test_the_best_score_keeps_its_digits_beside_a_huge_log():
    graph = raybp.FactorGraph()
    graph.add_variables(2)
    graph.add_factors([[0, 1]], log_tables=[[1e17, 1e17], [0.5, 0.5]])
    assert raybp.Engine(graph).most_probable(evidence={0: 1}).log_score == 0.5
