"""The contraction of one clique, against numpy, and that its quick ways are the ones taken."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal

import raybp
from raybp import tuning
from raybp.arrays import starts_of
from raybp.methods.junction_tree import parallel_contraction
from raybp.methods.junction_tree.kernels.contraction import ANY_WORK, contract_clique, new_scratch
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, write_tables

UNUSED = 12345


def contract(sizes, inputs, outputs, fixed, maximise=False, logarithmic=False, scale=1.0):
    """inputs: (scope, logs). Return each output's logs, the work, and whether blocks were used."""
    scopes = [scope for scope, _ in inputs] + outputs
    shapes = [[sizes[v] for v in scope] for scope in scopes]
    starts = starts_of(np.array([HEADER + np.prod(shape, dtype=int) for shape in shapes]))
    arena = np.full(starts[-1], -np.inf if logarithmic else 0.0)
    variables = np.array([v for scope in scopes for v in scope], np.int32)
    tables = Tables(arena, starts, starts_of(list(map(len, scopes))), variables, np.array(sizes, np.int32))
    for at, (_, logs) in enumerate(inputs):
        write_tables(arena, starts[at : at + 1], logs.ravel(), True)
    states = np.array([fixed.get(v, -1) for v in range(len(sizes))], np.int32)
    scratch = new_scratch(states.copy(), len(scopes), len(sizes), max(sizes))
    scratch.operands[: len(scopes)], scratch.addresses[: len(scopes)] = (
        range(len(scopes)),
        starts[:-1] + HEADER,
    )
    scratch.runs[:] = UNUSED
    every = np.arange(len(sizes), dtype=np.int32)
    work = contract_clique(
        tables, scratch, every, len(inputs), len(scopes), scale, maximise, logarithmic, ANY_WORK
    )
    assert (scratch.states == states).all()
    found = [
        arena[starts[at] + HEADER : starts[at + 1]].reshape(shapes[at])
        for at in range(len(inputs), len(scopes))
    ]
    with np.errstate(divide="ignore"):
        logs = [each if logarithmic else np.log(each) - np.log(scale) for each in found]
    return [each + arena[starts[: len(inputs)]].sum() for each in logs], work, scratch.runs[0] != UNUSED


def log_product(sizes, inputs, fixed):
    """The oracle's own enumeration is too slow for so many entries."""
    grids = np.indices(sizes, sparse=True)
    joint = sum((logs[tuple(grids[v] for v in scope)] for scope, logs in inputs), np.zeros(sizes))
    return sum((np.where(grids[v] == state, 0, -np.inf) for v, state in fixed.items()), joint)


def expected(joint, scope, maximise):
    others = tuple(v for v in range(joint.ndim) if v not in scope)
    reduced = (np.maximum if maximise else np.logaddexp).reduce(joint, others)
    return np.transpose(reduced, np.argsort(np.argsort(scope)))


def some_of(random, count, most):
    return random.permutation(count)[: random.integers(most + 1)].tolist()


def table_on(random, sizes, scope, spread, zeros=0.0):
    logs = np.asarray(spread * random.random([sizes[v] for v in scope]))
    return scope, np.where((random.random(logs.shape) < zeros) & (logs < logs.max()), -np.inf, logs)


@pytest.mark.parametrize("domain", ["weights", "scaled", "logs"])
@pytest.mark.parametrize("maximise", [False, True])
def test_any_operands_give_what_numpy_does(domain, maximise):
    random = np.random.default_rng([len(domain), maximise])
    for _ in range(60):
        sizes, count = random.integers(2, 7, 6).tolist(), random.choice([1, 2, 2, 3, 6, 40])
        spread = {"weights": 1.0, "scaled": min(1290 / count, 680), "logs": 2000.0}[domain]
        most, fixed = random.choice([2, 3, 5]), dict.fromkeys(some_of(random, 6, 1), 1)
        inputs = [
            table_on(random, sizes, some_of(random, 6, most), spread, 0.3 / count) for _ in range(count)
        ]
        outputs = [some_of(random, 6, random.choice([2, 5])) for _ in range(random.choice([1, 1, 3, 25]))]
        scale = 2.0**896 if domain == "scaled" else 1.0
        found, *_ = contract(sizes, inputs, outputs, fixed, maximise, domain == "logs", scale)
        joint = log_product(sizes, inputs, fixed)
        for scope, logs in zip(outputs, found, strict=True):
            assert_allclose(logs, expected(joint, scope, maximise), rtol=0, atol=1e-9)


def test_a_group_never_holds_a_product_that_underflows():
    inputs = [([0], np.array([0.0, -600.0]))] * 2 + [([1], np.zeros(300))] * 2
    (found,), *_ = contract([2, 300, 3], inputs, [[0]], {}, scale=2.0**896)
    assert_allclose(found, np.log(900) + np.array([0, -1200]))


@pytest.mark.parametrize("maximise", [False, True])
def test_a_bucket_is_a_matrix_product_once_its_small_tables_are_grouped(maximise):
    random, sizes = np.random.default_rng(0), [7, 5, 6, 7, 9, 3]
    inputs = [
        table_on(random, sizes, scope, 3, 0.2) for scope in ([0], [2, 0], [0, 5, 1, 2], [3, 5, 0, 4], [4])
    ]
    (found,), _, in_blocks = contract(sizes, inputs, [[1, 2, 3, 4, 5]], {}, maximise)
    assert_allclose(found, expected(log_product(sizes, inputs, {}), [1, 2, 3, 4, 5], maximise), atol=1e-12)
    assert not in_blocks


@pytest.mark.parametrize("maximise", [False, True])
@pytest.mark.parametrize("last", [3, 4, 7, 16, 21])
def test_columns_are_moved_in_vectors_or_one_by_one_to_the_same_end(last, maximise):
    random, sizes = np.random.default_rng(last), [9, 5, 7, 3, last]
    for right, out in (
        ([0, 1, 3, 4], [1, 2, 3, 4]),
        ([4, 3, 0, 1], [1, 3, 2, 4]),
        ([0, 3, 1, 4], [4, 1, 2, 3]),
    ):
        inputs = [table_on(random, sizes, scope, 3, 0.2) for scope in ([0, 1, 2], right)]
        (found,), _, in_blocks = contract(sizes, inputs, [out], {}, maximise)
        assert_allclose(found, expected(log_product(sizes, inputs, {}), out, maximise), atol=1e-12)
        assert not in_blocks


def test_a_long_sum_is_a_matrix_product_in_pieces():
    random, sizes = np.random.default_rng(0), [50, 31, 20]
    inputs = [table_on(random, sizes, scope, 3, 0.2) for scope in ([0, 1, 2], [0, 1])]
    (found,), _, in_blocks = contract(sizes, inputs, [[2]], {})
    assert_allclose(found, expected(log_product(sizes, inputs, {}), [2], False), atol=1e-12)
    assert not in_blocks


def test_three_large_inputs_are_two_matrix_products():
    random, sizes = np.random.default_rng(0), [7, 5, 6, 7, 9]
    inputs = [table_on(random, sizes, scope, 3, 0.2) for scope in ([0, 1, 3, 4], [2, 0, 1], [1, 2, 3, 4])]
    (found,), _, in_blocks = contract(sizes, inputs, [[2, 0]], {}, scale=2.0**896)
    assert_allclose(found, expected(log_product(sizes, inputs, {}), [2, 0], False), atol=1e-12)
    assert not in_blocks


@pytest.mark.parametrize("spread", [0.1, 50.0])
def test_a_dense_model_that_is_mostly_observed_costs_a_few_passes_over_what_is_left(spread, monkeypatch):
    random, sizes, works = np.random.default_rng(1), [6] * 25, []
    factors = [table_on(random, sizes, [a, b], spread) for a in range(25) for b in range(a)]
    seen = dict.fromkeys(range(6, 25), 2)
    left = [
        ([v for v in scope if v < 6], logs[tuple(seen.get(v, slice(None)) for v in scope)])
        for scope, logs in factors
    ]
    joint, engine = log_product(sizes[:6], left, {}), raybp.Engine(Spec(sizes, factors).build(), threads=2)
    monkeypatch.setattr(tuning, "TREE_WORK_FOR_THREADS", 6**6)
    monkeypatch.setattr(
        parallel_contraction, "contract_clique", lambda *given: works.append(contract_clique(*given))
    )
    assert engine.log_z(evidence=seen).value == pytest.approx(log_marginal(joint, []), abs=1e-9)
    assert 0 < sum(works) < 20 * 6**6
    works.clear()
    beliefs = engine.factor_beliefs(evidence=seen)
    assert_allclose(beliefs[0].table, marginal(joint, [1, 0]), atol=1e-9)
    assert 0 < sum(works) < 40 * 6**6
