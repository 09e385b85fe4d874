"""Models that are hard for an exact method, and ways to force each method that then takes over."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, specs

import raybp
from raybp import tuning
from raybp.methods.junction_tree import search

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
