"""What `auto` does when no exact plan fits."""

import itertools
import os
import signal
from unittest import mock

import numpy as np
import pytest
from hard_models import (
    patched,
    small_clusters,
    spin_glass,
)
from numpy.testing import assert_allclose

import raybp
from raybp.graph.ordering import Eliminator
from raybp.runtime.budget import Budget

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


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


@pytest.mark.parametrize("large", [100, 10**4])
def test_max_sum_that_converges_late_still_makes_the_searched_answer_converged(large):
    graph = spin_glass(12, 0.2)
    plain = raybp.Engine(graph, method="bp").most_probable()
    constants = {"FIRST_MAX_SUM": (2, 0.0), "SHARE_FOR_TRWS": 0, "STEP_SHARE": 0, "UNTIMED_SECONDS": 0.05}
    with patched(MOST_BUCKET_ENDS=0, AUTO_SECONDS=1e-6, MOST_VARIABLES_FOR_LONG_SEARCH=large, **constants):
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
