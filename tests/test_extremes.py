"""Hubs, long chains and huge energies, whose answers have closed forms. A quadratic step would never finish."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp

WAYS = [
    {},
    {"method": "bp"},
    {"method": "junction-tree"},
    {"schedule": "synchronous"},
    {"schedule": "residual"},
]


def star(log_odds, coupling):
    graph = raybp.FactorGraph()
    hub, leaves = graph.add_variables(()), graph.add_variables(len(log_odds))
    graph.add_factors([[hub]], [0.3, 0.7])
    graph.add_factors(leaves[:, None], log_tables=np.outer(log_odds, [-0.5, 0.5]))
    graph.add_factors(np.stack([np.full_like(leaves, hub), leaves], axis=1), log_tables=coupling * np.eye(2))
    return graph


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("strength", [1.3, 1e4])
def test_a_hub_with_50000_for_and_50000_against(options, strength):
    post = raybp.Engine(star(np.repeat([strength, -strength], 50_000), 2 * strength), **options).marginals()
    agrees, differs = (np.logaddexp((2 + sign / 2) * strength, -sign * strength / 2) for sign in (1, -1))
    assert post.converged
    assert_allclose(post.probabilities(0), [0.3, 0.7], atol=1e-6)
    assert_allclose(post.log_z, 50_000 * (agrees + differs), rtol=1e-10)
    follows = [math.exp(1.5 * strength - differs), math.exp(2.5 * strength - agrees)]
    assert_allclose(post[1][1], 0.3 * (1 - follows[0]) + 0.7 * follows[1], atol=1e-6)


@pytest.mark.parametrize("options", WAYS[:3], ids=str)
def test_a_long_chain(options):
    count, graph = 1_000_000 if options == {} else 100_000, raybp.FactorGraph()
    x = graph.add_variables(count)
    graph.add_factors(np.stack([x[:-1], x[1:]], axis=1), [[2 - 2e-6, 2e-6], [2e-6, 2 - 2e-6]])
    engine = raybp.Engine(graph, **options)
    post = engine.marginals(evidence={0: 1})
    assert post.exact
    assert_allclose(post.probabilities(x)[:, 1], 0.5 + 0.5 * (1 - 2e-6) ** x, atol=1e-9)
    assert_allclose(post.log_z, (count - 1) * math.log(2), rtol=1e-10)
    assert engine.most_probable(evidence={0: 1}).states(x).all()


def test_a_wheel_has_a_thin_tree_around_its_hub():
    graph = star(np.zeros(50_000), 0.0)
    graph.add_factors(np.stack([np.arange(1, 50_000), np.arange(2, 50_001)], axis=1), [[3, 1], [1, 3]])
    engine = raybp.Engine(graph)
    assert engine.plan().width == 2
    assert_allclose(engine.log_z().value, math.log(2) + 49_999 * math.log(4))


def test_elimination_reuses_the_memory_of_spent_messages():
    grid = raybp.generate.ising(16)
    eliminated, kept = (raybp.Engine(grid, method=method) for method in ("elimination", "junction-tree"))
    assert eliminated.plan([0]).memory < kept.plan([0]).memory / 5
    assert_allclose(eliminated.marginals([0]).probabilities(0), kept.marginals([0]).probabilities(0))
