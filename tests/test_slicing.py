"""The search for an exact plan: simplifying, orders and slicing, against enumeration."""

from unittest import mock

import numpy as np
import pytest
from hard_models import (
    LOG,
    always_sliced,
    any_specs,
    assert_exact,
    patched,
    placement,
    refuses_if_impossible,
    seeds,
    spin_glass,
)
from hypothesis import given, settings
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal

import raybp
from raybp.errors import ActorLostError
from raybp.graph.incidence import Incidence
from raybp.graph.order_annealing import Annealer
from raybp.graph.ordering import Eliminator, search_order
from raybp.graph.relevance import relevant_subgraph
from raybp.methods.rewrites.simplify import simplify
from raybp.request.resolve import resolve
from raybp.request.source import MemorySource
from raybp.runtime.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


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


def test_an_exact_run_that_overruns_still_leaves_an_answer():
    graph = spin_glass(12, 0.5)
    slow = raybp.SimulatedCluster(2, update_time=1e-3)
    with always_sliced(1), patched(TREE_WORK_PER_STEP=10_000):
        engine = raybp.Engine(graph, time_limit=5, cluster=slow)
        assert engine.plan().exact
        post = engine.marginals()
    assert not post.exact and "would not have finished" in post.note
    assert post.log_z_upper_bound > raybp.Engine(graph).log_z().value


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
