"""Simplifying, slicing, join graphs and the search for the best assignment, against enumeration."""

import itertools
import os
import signal
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, specs

import raybp
from raybp import tuning
from raybp.errors import ActorLostError
from raybp.graph.incidence import Incidence
from raybp.graph.order_annealing import Annealer
from raybp.graph.ordering import Eliminator, search_order
from raybp.graph.relevance import relevant_subgraph
from raybp.methods.join_graph import mini_buckets
from raybp.methods.junction_tree import search
from raybp.methods.map_search import trws
from raybp.methods.map_search.local_search import LocalSearch
from raybp.methods.map_search.penalised_model import PenalisedModel
from raybp.methods.rewrites.eliminate import max_eliminate
from raybp.methods.rewrites.simplify import simplify
from raybp.request.resolve import resolve
from raybp.request.source import MemorySource
from raybp.runtime.budget import Budget
from raybp.runtime.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

LOG = {"rtol": 1e-11, "atol": 1e-8}
seeds = st.integers(0, 10**6)


def dense_spec(seed):
    """Many loops, with hard constraints, variables that determine each other, and tables that factorise."""
    random = np.random.default_rng(seed)
    sizes = random.choice([2, 2, 3], random.integers(4, 8)).tolist()
    strength, zero_share, factors = random.choice([0.5, 2, 1e3]), random.choice([0, 0.05, 0.15]), []
    for _ in range(random.integers(8, 16)):
        scope = random.permutation(len(sizes))[: random.choice([2, 2, 3])].tolist()
        shape, draw = [sizes[v] for v in scope], random.random()
        logs = random.normal(size=shape) * strength
        logs[random.random(shape) < zero_share] = -np.inf
        if draw < 0.1 and shape == shape[:1] * 2:
            logs = np.where(random.permutation(np.eye(shape[0])), random.normal(size=shape), -np.inf)
        elif draw < 0.2:
            logs = np.add.outer(random.normal(size=shape[0]), logs[0])
        factors.append((scope, logs))
    evidence = {0: 1} if random.random() < 0.3 else {}
    return Spec(sizes, factors, evidence=evidence, likelihood={1: random.random(sizes[1])})


any_specs = specs() | seeds.map(dense_spec) | seeds.map(lambda seed: dense_spec(seed + 1))


def placement(seed):
    random = np.random.default_rng(seed)
    cluster = raybp.SimulatedCluster(int(random.integers(1, 4)), jitter=3, reordering=0.5, seed=seed)
    return {"threads": int(random.integers(1, 3)), "cluster": cluster if random.random() < 0.5 else None}


def patched(**constants):
    return mock.patch.multiple(tuning, **constants)


def always_sliced(seed):
    """Send every query through the search, and take any of its sliced plans."""
    price = search.Search._price

    def any_slicing(self, *arguments):
        candidate = price(self, *arguments)
        plans = (self._asked.task in search._SLICED and self._sliced(candidate.whole)) or [candidate.whole]
        return replace(candidate, fitting=plans[seed % len(plans)], price=0.0)

    stack = ExitStack()
    stack.enter_context(mock.patch.object(search.Search, "_price", any_slicing))
    stack.enter_context(patched(MOST_BUCKET_ENDS=0, QUICK_SECONDS=0, SLICE_SECONDS_PER_BATCH=1e-3))
    return stack


def small_clusters(bound):
    return patched(FIRST_BOUND=bound, LARGEST_BOUND=bound, UNTIMED_SECONDS=0.01 if bound < 100 else 1.0)


def refuses_if_impossible(joint, ask, errors=raybp.ImpossibleEvidenceError):
    if joint.max() == -np.inf:
        with pytest.raises(errors, match=r"probability (above )?zero"):
            ask()
    return joint.max() == -np.inf


def assert_exact(post, joint):
    assert post.exact and post.converged
    assert_allclose([post.log_z, post.log_z_upper_bound], log_marginal(joint, []), **LOG)
    for variable in post:
        assert_allclose(post.probabilities(variable), marginal(joint, [variable]), atol=1e-9)


@settings(max_examples=80)
@given(spec=any_specs, seed=seeds)
def test_simplifying_and_slicing_never_change_an_answer(spec, seed):
    joint, few = spec.log_joint(), sorted({0, len(spec.sizes) - 1})
    with always_sliced(seed):
        engine = raybp.Engine(spec.build(), method="junction-tree", **placement(seed))
        if refuses_if_impossible(joint, lambda: engine.marginals(**spec.query)):
            return
        assert_exact(engine.marginals(**spec.query), joint)
        assert_exact(engine.marginals(few, **spec.query), joint)
        assert_allclose(engine.log_z(**spec.query).value, log_marginal(joint, []), **LOG)
        best = engine.most_probable(**spec.query)
        assert best.optimal and best.gap == 0
        assert_allclose([best.log_score, joint[tuple(best.chosen)]], joint.max(), **LOG)
        assert_allclose(engine.joint(few, **spec.query).table, marginal(joint, few), atol=1e-9)
        beliefs = engine.factor_beliefs(**spec.query)
        for number, (scope, _) in enumerate(spec.factors):
            assert_allclose(beliefs[number].table, marginal(joint, scope), atol=1e-9)
        scores = [each.log_score for each in engine.k_best(4, **spec.query)]
        assert_allclose(scores, np.sort(joint[joint > -np.inf])[::-1][:4], **LOG)
        assert (joint[tuple(engine.sample(20, **spec.query).drawn.T)] > -np.inf).all()
        assert_allclose(
            engine.most_probable(few, **spec.query).log_score, log_marginal(joint, few).max(), **LOG
        )


@settings(max_examples=120)
@given(spec=any_specs, seed=seeds, bound=st.sampled_from([1, 8, 20]))
def test_the_bound_on_log_z_always_bounds(spec, seed, bound):
    joint = spec.log_joint()
    schedule = [None, None, "sequential", "synchronous", "random", "residual", "active-set"][seed % 7]
    with small_clusters(bound):
        engine = raybp.Engine(spec.build(), method="join-graph", schedule=schedule, **placement(seed))
        try:
            post = engine.marginals(**spec.query)
        except raybp.ImpossibleEvidenceError:
            assert joint.max() == -np.inf
            return
    assert post.log_z_upper_bound >= log_marginal(joint, []) - 1e-8
    if post.exact:
        assert_exact(post, joint)
    for variable in post:
        assert post.probabilities(variable).sum() == pytest.approx(1)


@settings(max_examples=120)
@given(spec=any_specs, seed=seeds, bound=st.sampled_from([1, 8, 20]))
def test_the_bound_on_the_best_score_always_bounds(spec, seed, bound):
    joint = spec.log_joint()
    with small_clusters(bound):
        engine = raybp.Engine(spec.build(), method="join-graph", **placement(seed))
        errors = (raybp.ImpossibleEvidenceError, raybp.RunError)
        if refuses_if_impossible(joint, lambda: engine.most_probable(**spec.query), errors):
            return
        best = engine.most_probable(**spec.query)
    assert best.log_score > -np.inf
    assert_allclose(best.log_score, joint[tuple(best.chosen)], **LOG)
    assert best.upper_bound >= joint.max() - 1e-7 and best.gap >= 0
    if best.optimal:
        assert_allclose(best.log_score, joint.max(), **LOG)


@settings(max_examples=60)
@given(spec=any_specs, seed=seeds)
def test_a_join_graph_grows_until_it_is_exact(spec, seed):
    joint = spec.log_joint()
    engine = raybp.Engine(spec.build(), method="join-graph", time_limit=600, **placement(seed))
    if not refuses_if_impossible(joint, lambda: engine.marginals(**spec.query)):
        assert_exact(engine.marginals(**spec.query), joint)
        best = engine.most_probable(**spec.query)
        assert best.optimal
        assert_allclose(best.log_score, joint.max(), **LOG)


@settings(max_examples=60)
@given(seed=seeds)
def test_max_elimination_and_one_large_neighbourhood_each_keep_the_best_score(seed):
    spec = dense_spec(seed)
    joint, model = spec.log_joint(), spec.build().freeze()
    assume(joint.max() > -np.inf)
    query = resolve(MemorySource(model), **spec.query)
    simplified = simplify(model, query, relevant_subgraph(model, query, None))
    smaller = max_eliminate(simplified.model, 2 + seed % 5)
    lane = LocalSearch(PenalisedModel(smaller.model), seed, 2**13)
    states = lane.states.copy()
    list(lane._optimise(states, lane._everything, 2**13))
    found = simplified.restore_states(smaller.restore_states(states[None])[0])
    score = lane.score_of(states) + smaller.log_constant + simplified.log_constant
    assert_allclose([joint[tuple(found)], score], joint.max(), **LOG)


@settings(max_examples=40)
@given(seed=seeds)
def test_no_sweep_of_trws_raises_its_bound_or_takes_it_below_the_best_score(seed):
    spec = replace(dense_spec(seed), evidence={}, likelihood={})
    joint = spec.log_joint()
    assume(joint.max() > -np.inf)
    model, none, count = PenalisedModel(spec.build().freeze()), np.empty(0, np.int32), len(spec.sizes)
    dual, bounds = model.new_dual(), []
    for span in [(0, count, 1), (count - 1, -1, -1)] * 4:
        bounds.append(trws.upper_bound(model.scores, dual, model.unary, none))
        trws.sweep(model.scores, dual, *span, none)
    assert (np.diff(bounds) < 1e-9).all() and bounds[-1] >= joint.max() - 1e-9


@pytest.mark.parametrize("sizes", [[2] * 7, [2, 2, 3, 2, 2, 1, 4]])
def test_trws_solves_a_chain_and_measures_how_far_its_messages_moved(sizes):
    random = np.random.default_rng(len(set(sizes)))
    scopes = [[v, v + 1][:: 1 if v % 2 else -1] for v in range(6)]
    spec = Spec(sizes, [(scope, random.normal(0, 2, [sizes[v] for v in scope])) for scope in scopes])
    model, joint, states = PenalisedModel(spec.build().freeze()), spec.log_joint(), np.full(7, -1, np.int32)
    dual = model.new_dual()
    before = random.normal(0, 0.1, dual.messages.size)
    trws.sweep(model.scores, dual, 6, -1, -1, states[:0])
    trws.sweep(model.scores, dual, 0, 7, 1, states)
    assert_allclose(
        [joint[tuple(states)], trws.upper_bound(model.scores, dual, model.unary, states[:0])], joint.max()
    )
    old, new = (np.split(np.exp(logs), dual.message_starts[1:-1]) for logs in (before, dual.messages))
    moves = [np.abs(a / a.sum() - b / b.sum()).sum() for a, b in zip(old, new, strict=True)]
    assert trws.largest_move(dual, before) == pytest.approx(max(moves))


def test_rules_like_min_fill_are_not_tried_where_it_is_far_out_of_reach(monkeypatch):
    runs, run = [], Eliminator.run
    monkeypatch.setattr(Eliminator, "run", lambda *given: runs.append(1) or run(*given))
    incidence = Incidence.of(raybp.generate.ising(40).freeze())
    assert search_order(incidence, np.zeros(1600, np.int32), 100.0, 0, 0.05, 2.0) and len(runs) == 2


def test_simplifying_removes_states_merges_variables_and_splits_tables():
    never = -np.inf
    factors = [
        ([0, 1], np.array([[0, never, never], [never, 0, 0]])),  # With 0 observed as 1, 1 loses its state 0.
        ([1, 2], np.array([[0, 0], [never, 1], [2, never]])),  # Then 1 and 2 determine each other.
        ([2, 3], np.add.outer([1.0, 2.0], [3.0, 5.0])),  # This table is a product.
    ]
    model = Spec([2, 3, 2, 2], factors).build().freeze()
    query = resolve(MemorySource(model), evidence={0: 1})
    simplified = simplify(model, query, relevant_subgraph(model, query, None)).model
    assert simplified.cardinalities.tolist() == [1, 2, 1, 2]
    assert all(group.arity == 1 for group in simplified.groups)


def test_annealing_and_dissection_give_whole_orders_and_annealing_beats_min_fill():
    graph = Incidence.of(raybp.generate.ising(18, seed=1).freeze())
    eliminator = Eliminator(graph, np.zeros(graph.variable_count, np.int32))
    greedy = eliminator.run(next(eliminator.rules(0)), np.inf)
    order = Annealer(graph, greedy, np.array([7], np.int32)).anneal(0.5, 0.2, 0, bool)
    assert sorted(order) == sorted(eliminator.dissect(0).order) == list(range(18 * 18)) and order[-1] == 7
    assert eliminator.follow(order).entries < greedy.entries / 2


def spin_glass(side, strength=1.0, seed=0):
    random, graph = np.random.default_rng(seed), raybp.FactorGraph()
    x = graph.add_variables((side, side), states=2)
    pairs = np.concatenate(
        [np.stack([a.ravel(), b.ravel()], 1) for a, b in ((x[1:], x[:-1]), (x.T[1:], x.T[:-1]))]
    )
    graph.add_factors(x.reshape(-1, 1), log_tables=random.normal(size=(side * side, 2)) * 0.3)
    graph.add_factors(
        pairs, log_tables=random.normal(size=(len(pairs), 1, 1)) * strength * np.array([[1, -1], [-1, 1]])
    )
    return graph


def test_a_tight_memory_limit_slices_the_tree_and_the_plan_says_so():
    graph = spin_glass(12)
    whole = raybp.Engine(graph)
    limit = int(whole.plan().memory / 4)
    engine = raybp.Engine(
        graph, method="junction-tree", memory_limit=limit, cluster=raybp.SimulatedCluster(2)
    )
    plan, post = engine.plan(), engine.marginals()
    assert plan.exact and plan.fits and plan.slices > 1 and plan.memory <= limit
    assert post.exact and post.stats.rounds == plan.slices and post.stats.actors == plan.shards == 2
    assert_allclose(post.flat, whole.marginals().flat, atol=1e-12)


def test_a_quick_tree_that_slices_badly_is_searched_until_it_fits():
    engine = raybp.Engine(
        raybp.generate.ising(14, seed=1), memory_limit="1MiB", cluster=raybp.SimulatedCluster(2)
    )
    assert engine.plan().exact


def test_a_forced_tree_that_no_slicing_can_save_is_refused():
    engine = raybp.Engine(spin_glass(60), method="junction-tree")
    assert not engine.plan().fits
    with pytest.raises(raybp.TooLargeError, match="memory limit"):
        engine.marginals()


def test_larger_clusters_are_more_accurate_and_bound_more_tightly():
    graph = spin_glass(10)
    truth, errors, bounds = raybp.Engine(graph).marginals(), [], []
    for bound in (4, 2**10):
        with small_clusters(bound), patched(UNTIMED_SECONDS=1.0):
            post = raybp.Engine(graph, method="join-graph").marginals()
        errors.append(np.abs(post.flat - truth.flat).mean())
        bounds.append(post.log_z_upper_bound - truth.log_z)
    assert post.converged and not post.exact
    assert errors[1] < errors[0] / 4 and 0 < bounds[1] < bounds[0] / 4


def test_local_search_finds_the_ground_state_that_its_bound_cannot_prove():
    graph = spin_glass(14, seed=3)
    with small_clusters(4), patched(UNTIMED_SECONDS=0.3):
        best = raybp.Engine(graph, method="join-graph").most_probable()
    assert not best.optimal and best.gap > 1
    assert best.log_score == pytest.approx(raybp.Engine(graph).most_probable().log_score)


@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_auto_without_a_limit_repeats_exactly_and_says_what_more_time_would_buy(task):
    graph, results = spin_glass(45, 0.25 if task == "marginals" else 0.5), []
    with patched(UNTIMED_SECONDS=0.3):
        for threads in (1, 2):
            engine = raybp.Engine(graph, threads=threads)
            with pytest.warns(raybp.ApproximationWarning, match="More time"):
                results.append(getattr(engine, task)())
    assert engine.plan(task="map" if task == "most_probable" else task).method == "join-graph"
    first, second = (each.to_dict() for each in results)
    assert first.pop("stats")["method"] == second.pop("stats")["method"] == "join-graph"
    assert first.pop("note") and second.pop("note") and first == second


@pytest.mark.parametrize("task", ["marginals", "log_z", "most_probable"])
def test_auto_without_a_limit_goes_on_from_converged_propagation_only_while_that_is_cheap(task):
    graph = spin_glass(60, 0.1)
    plain = getattr(raybp.Engine(graph, method="bp"), task)()
    with (
        patched(CHEAP_SECONDS=0.01),
        mock.patch.object(Eliminator, "run", autospec=True, side_effect=Eliminator.run) as rules,
        mock.patch.object(Budget, "count") as refined,
    ):
        result = getattr(raybp.Engine(graph), task)()
    assert (
        plain.converged and result.converged and result.stats.method == "bp" and "time limit" in result.note
    )
    assert result.stats.rounds == plain.stats.rounds and rules.call_count <= 11 and not refined.called


def test_a_join_graph_that_does_not_converge_leaves_the_converged_answer_and_adds_its_bound():
    graph = spin_glass(12, 0.3)
    plain, truth = raybp.Engine(graph, method="bp").marginals(), raybp.Engine(graph).log_z().value
    with (
        small_clusters(8),
        patched(AUTO_SECONDS=1e-6, JOIN_LADDER=((0.99, 1),), SAMPLED_REACH=0, UNTIMED_SECONDS=1),
        patched(MOST_BUCKET_ENDS=0),
    ):
        post = raybp.Engine(graph).marginals()
    assert post.converged and post.stats.method == "bp" and truth <= post.log_z_upper_bound < np.inf
    assert_allclose(post.flat, plain.flat, atol=1e-12)


def test_a_large_model_is_searched_briefly_and_a_range_at_a_time():
    graph = spin_glass(14, seed=3)
    constants = {"MOST_VARIABLES_FOR_LONG_SEARCH": 100, "MOST_MOVED_VARIABLES": 50, "AUTO_SECONDS": 1e-6}
    with (
        patched(MOST_BUCKET_ENDS=0, FIRST_BOUND=4, LARGEST_BOUND=4, CHEAP_SECONDS=0.02, **constants),
        mock.patch.object(Budget, "count", autospec=True, side_effect=Budget.count) as counted,
    ):
        best = raybp.Engine(graph, max_rounds=20).most_probable()
    assert sum(call.args[1] for call in counted.call_args_list) < 0.2
    truth = raybp.Engine(graph).most_probable().log_score
    assert 0.97 * truth < best.log_score <= truth + 1e-9 < best.upper_bound


@pytest.mark.parametrize("large", [100, 10**4])
def test_max_sum_that_converges_late_still_makes_the_searched_answer_converged(large):
    graph = spin_glass(12, 0.2)
    plain = raybp.Engine(graph, method="bp").most_probable()
    constants = {"FIRST_MAX_SUM": (2, 0.0), "SHARE_FOR_TRWS": 0, "STEP_SHARE": 0, "UNTIMED_SECONDS": 0.05}
    with patched(
        MOST_BUCKET_ENDS=0, AUTO_SECONDS=1e-6, MOST_VARIABLES_FOR_LONG_SEARCH=large, WIDE_GAP=9, **constants
    ):
        results = [raybp.Engine(graph, max_rounds=rounds).most_probable() for rounds in (2, 1000)]
    assert plain.converged and [each.converged for each in results] == [False, True]
    assert results[1].log_score >= max(plain.log_score, results[0].log_score) - 1e-9 and results[1].gap > 0


def test_sum_product_that_converges_late_replaces_a_join_graph_that_does_not():
    graph = spin_glass(12, 0.3)
    with (
        small_clusters(8),
        patched(AUTO_SECONDS=1e-6, JOIN_LADDER=((0.99, 1),), SAMPLED_REACH=0, FIRST_SUM_PRODUCT=(2, 0.0)),
        patched(MOST_BUCKET_ENDS=0),
    ):
        post = raybp.Engine(graph).marginals()
    assert post.converged and post.log_z_upper_bound < np.inf
    assert_allclose(post.flat, raybp.Engine(graph, method="bp").marginals().flat, atol=1e-12)


def test_a_dense_minor_spares_the_greedy_rules_and_a_narrow_graph_has_none():
    def order(pairs):
        graph = raybp.FactorGraph()
        graph.add_variables(2000, states=2)
        graph.add_factors(pairs[pairs[:, 0] != pairs[:, 1]], log_tables=np.eye(2)[None])
        return search_order(Incidence.of(graph.freeze()), np.zeros(2000, np.int32), 2**25 / 1e6, 0, 10 * 0.1)

    band = np.array([(i, j) for i in range(2000) for j in range(max(i - 12, 0), i)])
    assert order(band).entries <= 2000 * 2**13
    with mock.patch.object(Eliminator, "run", side_effect=AssertionError):
        assert order(np.random.default_rng(0).integers(2000, size=(9000, 2))) is None


def test_a_stop_ends_the_building_of_a_join_graph():
    build, built = mini_buckets.join_graph, []

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        built.append((yield from build(*arguments)))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(mini_buckets, "join_graph", interrupted), patched(GREEDY_SECONDS_ALONE=0.1):
        post = raybp.Engine(spin_glass(75, 0.1), time_limit=60).marginals()
    assert post.converged and post.stats.method == "bp" and not built


@pytest.mark.parametrize("calls", [1, 12])
@pytest.mark.parametrize("task", ["marginals", "most_probable"])
def test_ctrl_c_returns_the_best_answer_so_far(task, calls):
    count = itertools.count(1)

    def interrupt(_):
        if next(count) == calls:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    result = getattr(raybp.Engine(spin_glass(45), time_limit=60, callback=interrupt), task)()
    assert result.stats.seconds < 60
    assert not result.exact and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    value, bound = (
        (result.log_z, result.log_z_upper_bound)
        if task == "marginals"
        else (result.log_score, result.upper_bound)
    )
    assert 0 < value < bound


def test_an_exact_run_that_overruns_still_leaves_an_answer():
    graph = spin_glass(12, 0.5)
    slow = raybp.SimulatedCluster(2, update_time=1e-3)
    with always_sliced(1), patched(TREE_WORK_PER_STEP=10_000):
        engine = raybp.Engine(graph, time_limit=5, cluster=slow)
        assert engine.plan().exact
        post = engine.marginals()
    assert not post.exact and "would not have finished" in post.note
    assert post.log_z_upper_bound > raybp.Engine(graph).log_z().value


def test_a_sample_of_slices_stands_in_for_a_join_graph_that_keeps_changing():
    graph = spin_glass(15)
    truth = raybp.Engine(graph).marginals()
    with small_clusters(4), patched(MOST_BUCKET_ENDS=0, AUTO_SECONDS=0.01, UNTIMED_SECONDS=0.1):
        post = raybp.Engine(graph, threads=1).marginals()
        rough = raybp.Engine(graph, method="join-graph").marginals()
    assert not post.exact and post.stats.schedule == "sampled-slices" and "should make it exact" in post.note
    assert np.abs(post.flat - truth.flat).mean() < np.abs(rough.flat - truth.flat).mean() / 2
    assert abs(post.log_z - truth.log_z) < 0.7 and post.log_z_upper_bound > truth.log_z


def test_a_lost_actor_costs_one_batch_of_slices():
    graph, command, calls = spin_glass(8), Run.call, []

    def lose_the_second(run, commands, *arguments):
        calls.append(len(commands[0].arguments[-1]))
        if len(calls) == 2:
            run.shards.runner.close()
            raise ActorLostError("An actor was lost.")
        return command(run, commands, *arguments)

    with always_sliced(5), mock.patch.object(Run, "call", lose_the_second):
        post = raybp.Engine(graph, threads=1).marginals()
    assert post.exact and post.stats.recoveries == 1 and sum(calls) == post.stats.rounds + calls[1]
    assert_allclose(post.flat, raybp.Engine(graph).marginals().flat, atol=1e-12)


def test_a_plug_in_schedule_runs_on_a_join_graph():
    class Dependents:
        last = None

        def select(self, messages):
            moving = np.flatnonzero(messages.residuals() >= messages.tolerance / 10)
            if self.last is not None:
                assert np.isin(moving, np.union1d(messages.dependents(self.last), self.last)).all()
            self.last = moving
            return moving

    with small_clusters(2**7):
        own, usual = (
            raybp.Engine(spin_glass(9, 0.3), method="join-graph", schedule=schedule).marginals()
            for schedule in (Dependents(), None)
        )
    assert own.converged and own.stats.schedule == "Dependents"
    assert_allclose(own.flat, usual.flat, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"schedule": "splash"}, {"schedule": "dataflow"}, {"warm_start": True}, {"trace": "messages"}]
)
def test_options_that_mean_nothing_on_a_join_graph_are_refused(options):
    with pytest.raises(raybp.InputError, match="join-graph"):
        raybp.Engine(spin_glass(2), method="join-graph", **options)
