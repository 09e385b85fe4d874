"""Loopy propagation against a textbook implementation, and every schedule against enumeration on trees."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, random_spec, specs, textbook_bp

import raybp
from raybp.schedules import LOOPY_SCHEDULES

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

PLUG_IN = f"{Path(__file__).parents[1] / 'scheduler' / 'top_tenth.py'}:TopTenth"
SCHEDULES = [*LOOPY_SCHEDULES, pytest.param(PLUG_IN, id="plug-in")]
seeds = st.integers(0, 10**6)


def any_placement(seed):
    random = np.random.default_rng(seed)
    if random.random() < 0.3:
        return {}
    workers = int(random.integers(1, 6))
    slow = {int(random.integers(workers)): float(random.choice([1, 5, 100]))}
    network = raybp.SimulatedCluster(workers, jitter=2, reordering=0.3, stragglers=slow, seed=seed)
    return {"cluster": network, "actor_per_node": bool(random.random() < 0.3)}


def loopy_specs(**kinds):
    return specs(**kinds) | specs(shape="pairwise", **kinds | {"zeros": False})


def assert_beliefs(post, beliefs, atol=1e-9):
    for variable, expected in enumerate(beliefs):
        assert_allclose(post.probabilities(variable), expected, atol=atol)


@settings(max_examples=300)
@given(
    spec=loopy_specs(),
    seed=seeds,
    damping=st.sampled_from([0, 0.3]),
    sequential=st.booleans(),
    maximise=st.booleans(),
)
def test_early_rounds_match_the_textbook_in_every_placement(spec, seed, damping, sequential, maximise):
    assume(spec.log_joint().max() > -np.inf)
    model = spec.build()
    order = [f for group in model.freeze().groups if group.arity > 1 for f in group.ids.tolist()]
    order = [f - sum(v < f for v in spec.do) for f in order if f not in spec.do]
    beliefs, _ = textbook_bp(spec, 1 if maximise else 2, damping, maximise, order if sequential else None)
    engine = raybp.Engine(
        model,
        schedule="sequential" if sequential else "synchronous",
        damping=damping,
        tolerance=0,
        max_rounds=1 if maximise else 2,
        trace="beliefs",
        **any_placement(seed),
    )
    try:
        result = (engine.most_probable if maximise else engine.marginals)(**spec.query)
    except raybp.RunError:
        assume(False)  # One round of max-sum may not find a possible assignment.
    messages = sum(len(scope) for scope, _ in spec.factors if len(scope) > 1)
    assert result.stats.updates == (1 if maximise else 2) * messages
    assert not result.exact and not result.converged
    if messages:
        assert_allclose(result.trace.rounds[-1].beliefs, np.concatenate(beliefs), atol=1e-8)


@pytest.mark.parametrize("schedule", [*SCHEDULES, None])
@settings(max_examples=25)
@given(spec=loopy_specs(strengths=(0.3,), zeros=False), seed=seeds, damping=st.sampled_from([0, 0.4]))
def test_every_schedule_reaches_the_bethe_fixed_point(schedule, spec, seed, damping):
    assume(spec.log_joint().max() > -np.inf)
    beliefs, log_z = textbook_bp(spec, 60)
    engine = raybp.Engine(
        spec.build(), method="bp", schedule=schedule, damping=damping, tolerance=1e-10, **any_placement(seed)
    )
    post = engine.marginals(**spec.query)
    assert post.converged and post.stats.residual < 1e-10
    assert_beliefs(post, beliefs, 1e-7)
    assert_allclose(post.log_z, log_z, atol=1e-7)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_on_trees_every_schedule_is_exact_whatever_the_network_does(schedule):
    """2,250 runs in all, with delay, reordering, stragglers, damping, zeros and energies of 1e4."""
    first = 1000 * len(str(schedule).rpartition("/")[2])
    for seed in range(first, first + 250):
        spec = random_spec(seed, shape="forest")
        joint, options = (
            spec.log_joint(),
            {"damping": [0, 0.5, 0.8][seed % 3], "tolerance": 1e-9, **any_placement(seed)},
        )
        engine = raybp.Engine(spec.build(), schedule=schedule, **options)
        if joint.max() == -np.inf:
            with pytest.raises(raybp.ImpossibleEvidenceError):
                engine.marginals(**spec.query)
        elif seed % 4:
            post = engine.marginals(**spec.query)
            assert post.converged, seed
            assert_beliefs(post, [marginal(joint, [v]) for v in range(joint.ndim)], 1e-7)
            assert_allclose(post.log_z, log_marginal(joint, []), atol=1e-6)
        else:
            best = engine.most_probable(**spec.query)
            assert best.converged, seed
            assert_allclose([best.log_score, joint[tuple(best.assignment.values())]], joint.max(), atol=1e-6)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_convergence_is_never_claimed_falsely_on_loops(schedule):
    """Restart the textbook update from the traced messages of each converged run: nothing may move."""
    claims = 0
    for seed in range(40):
        spec = random_spec(seed, shape="pairwise", strengths=(1.0, 3.0), zeros=False, most=6)
        options = {"tolerance": 1e-5, "max_rounds": 60, "damping": 0.3 * (seed % 2), **any_placement(seed)}
        post = raybp.Engine(spec.build(), schedule=schedule, trace="messages", **options).marginals()
        if not post.converged:
            continue
        claims += 1
        last = {(sent.source, sent.target): sent.probabilities for sent in post.trace.messages}
        for number, (scope, logs) in enumerate(spec.factors):
            for a, b, table in [(*scope, logs), (*scope[::-1], logs.T)] if len(scope) == 2 else []:
                to_a, to_b = (
                    last.get((f"f{number}", str(v)), np.full(spec.sizes[v], 1 / spec.sizes[v]))
                    for v in (a, b)
                )
                fresh = np.exp(table) @ (post.probabilities(b) / to_b)
                assert np.abs(fresh / fresh.sum() - to_a).sum() < 1e-5
    assert claims > 25


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_settled_messages_are_not_enough(schedule):
    """Equal variables with log-odds +100 and -60, and a loop elsewhere so that no rule for trees applies."""
    same = np.where(np.eye(2), 0.0, -np.inf)
    loop = [([a, b], np.eye(2)) for a, b in ((2, 3), (3, 4), (4, 2))]
    spec = Spec([2] * 5, [([0], np.array([0.0, 100])), ([1], np.array([0.0, -60])), ([0, 1], same), *loop])
    post = raybp.Engine(spec.build(), schedule=schedule, damping=0.5).marginals()
    assert post.converged
    assert_allclose(post.probabilities([0, 1])[:, 1], 1, atol=1e-6)


def test_on_a_tree_saturated_waves_are_followed_to_the_end():
    """Neither end's evidence alone outweighs the middle, and no message visibly moves while it travels."""
    fields, same = np.zeros(41), np.where(np.eye(2), 0.0, -np.inf)
    fields[[0, 40]], fields[[14, 26]], fields[20] = 300, 200, -900
    factors = [([v], np.array([0, field])) for v, field in enumerate(fields)] + [
        ([v, v + 1], same) for v in range(40)
    ]
    post = raybp.Engine(Spec([2] * 41, factors).build(), schedule="synchronous").marginals()
    assert post.converged
    assert_allclose(post.probabilities(np.arange(41))[:, 1], 1, atol=1e-9)


def test_the_ising_torus_has_its_known_bethe_free_energy():
    post = raybp.Engine(raybp.generate.ising(120, coupling=0.3, field=0.1, torus=True)).log_z
    with pytest.warns(raybp.ApproximationWarning, match="approximate"):
        log_z = post()
    assert not log_z.exact and log_z.converged
    assert log_z.value / 120**2 == pytest.approx(0.81776786, abs=1e-8)


def test_deterministic_loops_saturate_and_never_give_nan_or_false_zeros():
    same = np.where(np.eye(3), 0.0, -np.inf)
    factors = [([a, b], same) for a in range(5) for b in range(a)] + [([0], np.log([0.5, 0.3, 0.2]))]
    engine = raybp.Engine(
        Spec([3] * 5, factors).build(), schedule="synchronous", tolerance=0, max_rounds=2000
    )
    post = engine.marginals()
    assert post.stats.rounds == 2000 and np.isfinite(post.log_z)
    assert (post.probabilities(np.arange(5)) > 0).all()


@settings(max_examples=60)
@given(spec=specs(shape="forest", strengths=(1.0,)), seed=seeds)
def test_loopy_factor_beliefs_are_exact_on_trees(spec, seed):
    joint = spec.log_joint()
    assume(joint.max() > -np.inf)
    beliefs = raybp.Engine(
        spec.build(), schedule="sequential", tolerance=1e-12, **any_placement(seed)
    ).factor_beliefs(**spec.query)
    for number, (scope, _) in enumerate(spec.factors):
        assert_allclose(beliefs[number].table, marginal(joint, scope), atol=1e-9)


def test_a_warm_start_needs_fewer_updates_and_forgets_old_zeros():
    graph = raybp.generate.ising(12, spread=0.5)
    graph.add_factor([0, 1], [[1, 0], [0, 1]])
    cold, warm = (
        raybp.Engine(graph, schedule="residual", tolerance=1e-9, warm_start=flag) for flag in (False, True)
    )
    warm.marginals(evidence={0: 0})
    again, afresh = warm.marginals(evidence={0: 1}), cold.marginals(evidence={0: 1})
    assert again.stats.updates < afresh.stats.updates / 2
    assert_allclose(again.flat, afresh.flat, atol=1e-7)


@pytest.mark.parametrize("schedule", ["synchronous", "frontier", "residual", "active-set"])
def test_a_contradiction_on_one_shard_ends_the_run_on_all(schedule):
    rule_out = [np.where(np.eye(3)[[state]].T * [1, 0, 0], -np.inf, 0.0) for state in (0, 1, 2, 0, 1, 2)]
    star, seen = Spec([3] * 7, [([0, leaf + 1], logs) for leaf, logs in enumerate(rule_out)]), []
    engine = raybp.Engine(
        star.build(), schedule=schedule, cluster=raybp.SimulatedCluster(2), callback=seen.append
    )
    with pytest.raises(raybp.ImpossibleEvidenceError):
        engine.marginals(evidence=dict.fromkeys(range(1, 7), 0))
    assert all(progress.rounds <= 3 for progress in seen)
    assert engine.marginals(evidence={1: 0, 2: 0}).probabilities(0)[2] == pytest.approx(1)


def test_the_default_gives_up_early_on_one_spot_that_never_settles():
    model, spins = raybp.generate.ising(60, coupling=0.1, field_spread=1.0, seed=1), np.array([-1.0, 1.0])
    spot, random = model.add_variables(8, states=2), np.random.default_rng(4)
    model.add_factors(spot[:, None], log_tables=np.outer(random.normal(size=8), spins))
    couplings = random.normal(0, 3, (28, 1, 1)) * np.outer(spins, spins)
    model.add_factors(spot[np.c_[np.triu_indices(8, 1)]], log_tables=couplings)
    best = raybp.Engine(model, method="bp", max_rounds=200, trace=True).most_probable()
    assert best.stats.diagnosis == "oscillating" and best.stats.rounds < 100
    assert {row.damping for row in best.trace.rounds if row.schedule == "residual"} == {0.6, 0.3, 0.8, 0.0}


def test_the_default_does_not_give_up_on_a_spot_that_only_drifts():
    model = raybp.generate.ising(60, coupling=0.1, field_spread=1.0, seed=1)
    ring = model.add_variables(30, states=2)
    model.add_factors(np.c_[ring, np.roll(ring, 1)], log_tables=12 * np.eye(2)[None])
    model.add_factor([ring[0]], log_table=[0, 1e-3])
    post = raybp.Engine(model, method="bp", max_rounds=200, trace=True).marginals()
    assert post.converged and len(post.trace.rounds) > 600
