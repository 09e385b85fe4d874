"""Join graphs and their bounds on log Z, against enumeration."""

import signal
from unittest import mock

import numpy as np
import pytest
from hard_models import (
    LOG,
    any_specs,
    assert_exact,
    patched,
    placement,
    refuses_if_impossible,
    seeds,
    small_clusters,
    spin_glass,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import log_marginal

import raybp
from raybp.methods.join_graph import mini_buckets

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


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


def test_a_stop_ends_the_building_of_a_join_graph():
    build, built = mini_buckets.join_graph, []

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        built.append((yield from build(*arguments)))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(mini_buckets, "join_graph", interrupted), patched(GREEDY_SECONDS_ALONE=0.1):
        post = raybp.Engine(spin_glass(75, 0.1), time_limit=60).marginals()
    assert post.converged and post.stats.method == "bp" and not built


def test_a_sample_of_slices_stands_in_for_a_join_graph_that_keeps_changing():
    graph = spin_glass(15)
    truth = raybp.Engine(graph).marginals()
    with small_clusters(4), patched(MOST_BUCKET_ENDS=0, AUTO_SECONDS=0.01, UNTIMED_SECONDS=0.1):
        post = raybp.Engine(graph, threads=1).marginals()
        rough = raybp.Engine(graph, method="join-graph").marginals()
    assert not post.exact and post.stats.schedule == "sampled-slices" and "should make it exact" in post.note
    assert np.abs(post.flat - truth.flat).mean() < np.abs(rough.flat - truth.flat).mean() / 2
    assert abs(post.log_z - truth.log_z) < 0.7 and post.log_z_upper_bound > truth.log_z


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
