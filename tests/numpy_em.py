"""A numpy EM that shares no code with the engine, and random problems to check fitting against it."""

import itertools

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import raybp


def joint_of(scopes, tables, sizes):
    operands = [part for scope, table in zip(scopes, tables, strict=True) for part in (table, scope)]
    return np.einsum(*operands, range(len(sizes)))


def numpy_em(scopes, tables, rows, iterations, pseudocount=1.0, weights=None, ties=(), fixed=()):
    """Textbook EM on the whole joint. Table i is that of variable i; a row has -1 for unknown."""
    sizes, totals, starts = [table.shape[-1] for table in tables], [], tables
    for _ in range(iterations):
        joint, expected, total = joint_of(scopes, tables, sizes), np.zeros(sizes), 0.0
        for row, weight in zip(rows, np.ones(len(rows)) if weights is None else weights, strict=True):
            where = tuple(slice(None) if state < 0 else state for state in row)
            expected[where] += weight * joint[where] / joint[where].sum()
            total += weight * np.log(joint[where].sum())
        counts = [np.einsum(expected, range(len(sizes)), scope) for scope in scopes]
        for tie in ties:
            pooled = sum(counts[v] for v in tie)
            counts = [pooled if v in tie else own for v, own in enumerate(counts)]
        counts = [own + pseudocount for own in counts]
        counts = [
            own + start * ~own.any(-1, keepdims=True) for own, start in zip(counts, starts, strict=True)
        ]
        tables = [
            starts[v] if v in fixed else own / own.sum(-1, keepdims=True) for v, own in enumerate(counts)
        ]
        totals.append(total)
    return tables, totals


def network(scopes, tables):
    net = raybp.BayesianNetwork()
    for variable, table in enumerate(tables):
        net.add_variable(f"v{variable}", table.shape[-1])
    for scope, table in zip(scopes, tables, strict=True):
        net.add_tables([scope], table)
    return net


def random_tables(generator, scopes, sizes):
    return [generator.dirichlet(np.ones(sizes[s[-1]]), [sizes[v] for v in s[:-1]]) for s in scopes]


def draw(generator, scopes, tables, count, blank=0.0):
    joint = joint_of(scopes, tables, [table.shape[-1] for table in tables])
    rows = np.transpose(np.unravel_index(generator.choice(joint.size, count, p=joint.ravel()), joint.shape))
    return np.where(generator.random(rows.shape) < blank, -1, rows)


def frame(rows):
    """A variable that is never seen gets no column."""
    table = pd.DataFrame(np.where(rows < 0, np.nan, rows)).add_prefix("v")
    return table.dropna(axis=1, how="all")


def problem(seed, count=40):
    """A random network with loops, another one's tables to start from, and rows with blanks."""
    generator = np.random.default_rng(seed)
    sizes = generator.choice([1, 2, 2, 2, 3, 3, 4], generator.integers(2, 8))
    sizes[-1] = 2
    scopes = [[*generator.permutation(v)[: generator.integers(4)].tolist(), v] for v in range(sizes.size)]
    rows = draw(
        generator, scopes, random_tables(generator, scopes, sizes), count, generator.choice([0.1, 0.4, 0.7])
    )
    rows[:, 0] = -1 if seed % 3 == 0 else rows[:, 0]
    return scopes, random_tables(generator, scopes, sizes), rows


def assert_fitted(fit, expected):
    tables, totals = expected
    for variable, table in enumerate(tables):
        assert_allclose(fit.model.table(f"v{variable}"), table, atol=1e-10)
    assert_allclose(fit.log_likelihoods, totals, rtol=1e-10)
    assert_climbs(fit)


def assert_climbs(fit):
    assert not np.isnan(fit.objectives).any()
    assert all(b >= a - 1e-10 * abs(a) for a, b in itertools.pairwise(fit.objectives))


def check_against_numpy(seed, count=40, **options):
    scopes, start, rows = problem(seed, count)
    weights, pseudocount = (
        np.random.default_rng(seed).choice([0, 0.5, 1, 7], len(rows)),
        [0, 1, 0.3][seed % 4 % 3],
    )
    given = {"pseudocount": pseudocount, "weights": weights}
    cases = frame(np.where(weights[:, None] > 0, rows, -1))
    fit = raybp.fit(network(scopes, start), cases, max_iterations=4, tolerance=0, **given, **options)
    assert_fitted(fit, numpy_em(scopes, start, rows, 4, **given))
    return fit
