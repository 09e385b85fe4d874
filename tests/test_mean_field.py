"""Mean field, against its definition on the enumerated joint."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import log_marginal, specs

import raybp

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")


def expectation(weights, logs, axis=None):
    return (weights * np.where(weights > 0, logs, 0.0)).sum(axis=axis)


def placed(seed):
    cluster = raybp.SimulatedCluster(1 + seed % 3, jitter=3, reordering=0.5, seed=seed)
    return [{}, {"cluster": cluster}, {"cluster": cluster, "actor_per_node": True}][seed // 3 % 3]


@settings(max_examples=150)
@given(spec=specs(strengths=(0.5, 1.0, 30.0)), seed=st.integers(0, 10**6))
def test_the_bound_is_that_of_the_beliefs_and_no_variable_can_raise_it(spec, seed):
    joint, engine = (
        spec.log_joint(),
        raybp.Engine(spec.build(), method="mean-field", tolerance=1e-10, **placed(seed)),
    )
    try:
        post = engine.marginals(**spec.query)
    except (raybp.RunError, raybp.ImpossibleEvidenceError) as error:
        assert (joint.min() if isinstance(error, raybp.RunError) else joint.max()) == -np.inf
        return
    q = [post.probabilities(variable) for variable in range(joint.ndim)]
    entropy = -sum(expectation(each, np.log(np.maximum(each, 1e-300))) for each in q)
    assert not post.exact and post.log_z_upper_bound is None
    assert post.log_z == post.log_z_lower_bound <= log_marginal(joint, []) + 1e-9
    assert_allclose(post.log_z, expectation(reduce(np.multiply.outer, q), joint) + entropy, atol=1e-8)
    for variable in range(joint.ndim if post.converged and joint.min() > -np.inf else 0):
        others = reduce(
            np.multiply.outer, [np.ones_like(each) if v == variable else each for v, each in enumerate(q)]
        )
        logs = expectation(others, joint, tuple(v for v in range(joint.ndim) if v != variable))
        assert_allclose(q[variable], np.exp(logs - np.logaddexp.reduce(logs)), atol=1e-8)


def test_no_round_lowers_the_bound():
    trace = raybp.Engine(raybp.generate.ising(8, spread=2), method="mean-field", trace=True).log_z().trace
    energies = [row.free_energy for row in trace.rounds]
    assert len(energies) > 5 and (np.diff(energies) <= 1e-12).all() and energies[-1] < energies[0]


def test_shards_that_overshoot_together_still_converge():
    graph = raybp.generate.ising(4, coupling=-2.0, field=0.5)
    post = raybp.Engine(
        graph, method="mean-field", cluster=raybp.SimulatedCluster(), actor_per_node=True
    ).marginals()
    assert post.converged and post.stats.damping > 0


def test_a_large_store_with_kinds_gives_the_answer_of_the_model_in_memory(tmp_path, monkeypatch):
    graph = raybp.generate.potts(6, 3, spread=0.2)
    graph.add_factors([[0, 35], [3, 20]], raybp.kinds.Potts(0.3))
    expected = raybp.Engine(graph, method="mean-field", tolerance=1e-12).marginals(evidence={4: 1})
    raybp.save(graph, tmp_path / "m.raybp", parts=4)
    monkeypatch.setattr("raybp.store.model.SMALL_NODES", -1)
    options = {"method": "mean-field", "tolerance": 1e-12, "cluster": raybp.SimulatedCluster(3)}
    post = raybp.Engine(raybp.load(tmp_path / "m.raybp"), **options).marginals(evidence={4: 1})
    assert_allclose([*post.flat, post.log_z_lower_bound], [*expected.flat, expected.log_z], atol=1e-9)


def test_a_checkpoint_resumes_to_the_same_answer(tmp_path):
    grid, options = raybp.generate.ising(8), {"method": "mean-field", "checkpoint": tmp_path}
    assert not raybp.Engine(grid, callback=lambda now: now.rounds >= 3, **options).marginals().converged
    rounds = []
    resumed = raybp.Engine(grid, callback=lambda now: rounds.append(now.rounds), **options).marginals()
    assert rounds[0] == 4 and (resumed.flat == raybp.Engine(grid, method="mean-field").marginals().flat).all()


def test_what_mean_field_cannot_do_is_refused():
    grid = raybp.generate.ising(3)
    with pytest.raises(raybp.InputError, match="does not take schedule"):
        raybp.Engine(grid, method="mean-field", schedule="residual")
    with pytest.raises(raybp.InputError, match="MAP"):
        raybp.Engine(grid, method="mean-field").most_probable()


@pytest.mark.parametrize("shards", [1, 4])
def test_a_search_leaves_the_zeros_that_a_greedy_step_cannot(shards):
    """Each link of a chain must be equal, though its ends start apart."""
    graph = raybp.FactorGraph()
    x = graph.add_variables(8)
    graph.add_factors(np.c_[x[:-1], x[1:]], np.eye(2))
    graph.add_factors(x[:, None], [[9, 1]] * 4 + [[1, 9]] * 4)
    post = raybp.Engine(graph, method="mean-field", cluster=raybp.SimulatedCluster(shards)).marginals()
    assert post.converged and post.log_z == pytest.approx(4 * np.log(9))


def test_a_symmetric_model_does_not_stay_at_its_saddle_point():
    bound = raybp.Engine(raybp.generate.ising(6, coupling=2.0, field=0.0), method="mean-field").log_z()
    assert bound.value >= 120  # The score of one assignment.


def test_a_case_with_no_answer_leaves_the_others_theirs():
    graph = raybp.FactorGraph()
    graph.add_factors([graph.add_variables(2)], np.eye(2))
    batch = raybp.Engine(graph, method="mean-field").batch_marginals([{0: 0, 1: 1}, {0: 1}])
    assert batch.errors[0] and batch.errors[1] is None and batch.table[1].tolist() == [0, 1, 0, 1]


def test_a_kind_too_large_for_a_table_is_refused_by_the_plan():
    graph = raybp.FactorGraph()
    graph.add_factors([graph.add_variables(60)], raybp.kinds.Or())
    assert not raybp.Engine(graph, method="mean-field").plan().fits
