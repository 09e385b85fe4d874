"""Groups of factors that are large enough for kernels are checked and scored as small ones are."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import raybp
from raybp import tuning
from raybp.model import FactorGroup


@pytest.mark.parametrize("shape", [(5,), (2, 3), (3, 2, 4)])
@pytest.mark.parametrize(("tables", "strength"), [(1, 1), (1001, 1), (1001, 150)])
def test_a_large_group_is_scored_as_its_factors_are(monkeypatch, shape, tables, strength):
    monkeypatch.setattr(tuning, "FACTORS_WORTH_A_KERNEL", 1)
    random, scopes = np.random.default_rng(0), np.arange(1001 * len(shape)).reshape(1001, -1)[::-1]
    states, logs = random.integers(shape, size=scopes.shape), random.normal(size=(tables, *shape)) * strength
    for _ in range(2):
        expected = math.fsum(
            logs[(row % tables, *states[scopes[row, 0] // len(shape)])] for row in range(1001)
        )
        for values in (logs, np.exp(logs)):
            found = FactorGroup(np.arange(1001), scopes, values, values is logs).log_total_at(states.ravel())
            assert_allclose(found, expected, rtol=1e-13)
        logs[-1] = -np.inf


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1], np.s_[:, ::-1], np.s_[:, :, :2], np.s_[:, 1:]])
def test_large_stacks_and_scopes_are_checked_as_small_ones_are(monkeypatch, view):
    monkeypatch.setattr(tuning, "FACTORS_WORTH_A_KERNEL", 8)
    whole = np.random.default_rng(0).random((20, 3, 3))
    tables, scopes = whole[view], np.c_[np.arange(20), np.arange(20, 40)]

    def added(scopes, last=tables.shape[2]):
        graph = raybp.FactorGraph()
        graph.add_variables(41, [tables.shape[1]] * 20 + [tables.shape[2]] * 19 + [last, 5])
        graph.add_factors(scopes, tables)
        return graph.groups[0]

    group = added(scopes)
    assert np.array_equal(group.values, tables) and np.array_equal(group.scopes, scopes)
    assert not np.shares_memory(group.values, whole)
    for wrong, cause in [
        (scopes - 1, "id -1"),
        (scopes + 2, "id 41"),
        (scopes + 2**32, "id 4,?294"),
        (scopes[:, [0, 0]], "repeats"),
        (np.where(scopes == 27, 7, scopes), "repeats"),
        (np.where(scopes == 27, 27 + 2**32, scopes), "id 4,?294"),
    ]:
        with pytest.raises(raybp.ModelError, match=cause):
            added(wrong)
    with pytest.raises(raybp.ModelError, match="differ in their numbers"):
        added(scopes, last=4)
    for place in [(0, 0, 0), (9, 1, 1), (-1, -1, -1)]:
        for value, cause in [
            (np.nan, "NaN"),
            (np.inf, "infinite"),
            (-np.inf, "negative"),
            (-0.5, "negative"),
        ]:
            tables[place] = value
            with pytest.raises(raybp.ModelError, match=cause):
                added(scopes)
        tables[place] = 0


def test_a_large_stack_of_logs_is_checked_as_it_is_copied(monkeypatch):
    monkeypatch.setattr(tuning, "FACTORS_WORTH_A_KERNEL", 8)
    logs, graph, field = (
        np.random.default_rng(0).normal(size=(21, 3)),
        raybp.FactorGraph(),
        raybp.MarkovNetwork(),
    )
    scopes, logs[3, 1] = graph.add_variables((21, 1), 3), -np.inf
    field.add_variables(21, 3)
    with pytest.raises(raybp.ModelError, match="infinite"):
        field.add_factors(scopes, energies=logs)
    for value, cause in [
        (np.nan, "NaN"),
        (np.inf, "infinite"),
        (2e100, "limit"),
        (-2e100, "limit"),
        (-1e308, "limit"),
    ]:
        with pytest.raises(raybp.ModelError, match=cause):
            graph.add_factors(scopes, log_tables=np.r_[logs[:-1], [[0, 0, value]]])
    monkeypatch.setattr("raybp.model.base.check_entries", None)
    graph.add_factors(scopes, log_tables=logs)
    assert np.array_equal(graph.groups[0].values, logs)


def test_a_large_network_in_any_order_is_checked_for_cycles_and_sums(monkeypatch):
    ids = np.random.default_rng(0).permutation(tuning.FACTORS_WORTH_A_KERNEL)

    def network(first, row=(0.2, 0.3, 0.5)):
        model, tables = raybp.BayesianNetwork(), np.tile([0.2, 0.3, 0.5], (ids.size - 1, 3, 1))
        model.add_variables(ids.size, 3)
        tables[77, 1] = row
        model.add_tables(np.c_[ids[:-1], ids[1:]], tables)
        model.add_tables([first], np.full([3] * len(first), 1 / 3))
        return model

    with pytest.raises(raybp.ModelError, match="cycle"):
        network(ids[[5, 0]]).freeze()
    with pytest.raises(raybp.ModelError, match=f"table of {ids[78]} sums to 0.9"):
        network(ids[:1], [0.3] * 3)
    monkeypatch.setattr("raybp.model.bayesian.find_cycle", None)
    assert_allclose(raybp.Engine(network(ids[:1], [0.333] * 3)).log_z().value, 0, atol=1e-10)
