"""The search for the best assignment, and its bound, against enumeration."""

from dataclasses import replace
from functools import wraps
from unittest import mock

import numpy as np
import pytest
from hard_models import (
    LOG,
    any_specs,
    dense_spec,
    patched,
    placement,
    refuses_if_impossible,
    seeds,
    small_clusters,
    spin_glass,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec

import raybp
from raybp.graph.relevance import relevant_subgraph
from raybp.methods.map_search import trws
from raybp.methods.map_search.local_search import LocalSearch
from raybp.methods.map_search.momentum import Momentum
from raybp.methods.map_search.penalised_model import PenalisedModel
from raybp.methods.map_search.shard import SearchShard
from raybp.methods.rewrites.eliminate import max_eliminate
from raybp.methods.rewrites.simplify import simplify
from raybp.request.resolve import resolve
from raybp.request.source import MemorySource
from raybp.runtime.budget import Budget

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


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


@pytest.mark.parametrize("seed", range(3))
def test_momentum_settles_trws_sooner_and_at_the_same_bound(seed):
    """On binary pairs every fixed point has the bound of the linear programme."""
    graph, results = spin_glass(24, 0.6, seed), []
    for momentum in (0.0, 0.95):
        with patched(MOST_MOMENTUM=momentum, LARGEST_BOUND=0, UNTIMED_SECONDS=0.15, SHARE_FOR_TRWS=9):
            results.append(raybp.Engine(graph, method="join-graph").most_probable())
    plain, quick = results
    assert plain.converged and quick.converged and 2 * quick.stats.rounds < plain.stats.rounds
    assert quick.upper_bound == pytest.approx(plain.upper_bound, abs=1e-2)


def test_momentum_does_not_carry_on_a_correction_of_rounding():
    model = PenalisedModel(spin_glass(6, seed=1).freeze())
    dual = model.new_dual()
    summed = dual.beliefs.copy()
    dual.beliefs[:] += 1e-6
    momentum = Momentum(dual)
    momentum.upper_bound(model.scores, model.unary)
    momentum.push()
    assert_allclose(dual.beliefs, summed, rtol=0, atol=1e-12)


def test_a_brief_search_goes_on_until_trws_converges_if_max_sum_has_not():
    graph = spin_glass(30, seed=3)
    constants = {"MOST_VARIABLES_FOR_LONG_SEARCH": 100, "BRIEF_SECONDS_PER_VARIABLE": 0, "AUTO_SECONDS": 1e-6}
    with (
        patched(
            MOST_BUCKET_ENDS=0, CHEAP_SECONDS=0.004, SETUP_SECONDS_PER_FACTOR=0, SETUP_SECONDS_PER_ENTRY=0
        ),
        patched(FIRST_MAX_SUM=(2, 0.0), LAST_MAX_SUM=(2, 0.0), **constants),
    ):
        brief = raybp.Engine(graph).most_probable()
        with patched(SETTLING_SECONDS=0):
            cut_short = raybp.Engine(graph).most_probable()
    assert brief.converged and not cut_short.converged and brief.upper_bound < cut_short.upper_bound


def test_a_search_with_a_narrow_gap_ends_early_only_if_it_has_converged(monkeypatch):
    turns, search, graph = [], SearchShard.search, spin_glass(20, seed=3)

    @wraps(search)
    def timed_search(shard, mail, known, seconds, in_all):
        turns.append(seconds)
        return search(shard, mail, known, seconds, in_all)

    monkeypatch.setattr(SearchShard, "search", timed_search)

    def searched(narrow, evidence=None, **options):
        turns.clear()
        with patched(NARROW_GAP=narrow, LARGEST_BOUND=0, UNTIMED_SECONDS=0.3, CHEAP_SECONDS=0.02):
            assert (
                raybp.Engine(graph, method="join-graph", **options).most_probable(evidence=evidence).gap > 0
            )
        return sum(turns)

    brief = searched(1.0)
    assert 2 * brief < min(searched(1e-6), searched(1.0, max_rounds=2))
    observed = graph.add_variables(2000, states=2)  # They would make this gap seem narrow.
    assert 2 * brief < searched(0.1, dict.fromkeys(observed.tolist(), 0))


def test_local_search_finds_the_ground_state_that_its_bound_cannot_prove():
    graph = spin_glass(14, seed=3)
    with small_clusters(4), patched(UNTIMED_SECONDS=0.3):
        best = raybp.Engine(graph, method="join-graph").most_probable()
    assert not best.optimal and best.gap > 1
    assert best.log_score == pytest.approx(raybp.Engine(graph).most_probable().log_score)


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


@pytest.mark.parametrize("schedule", [None, "residual"])
def test_the_search_says_that_it_follows_no_schedule(schedule, caplog):
    grid = raybp.generate.ising(4, spread=1, seed=0)
    raybp.Engine(grid, method="join-graph", schedule=schedule).most_probable()
    assert ("follows no schedule" in caplog.text) == bool(schedule)
