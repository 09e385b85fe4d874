"""A Series or DataFrame given as a table goes by its labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from raybp import BayesianNetwork, FactorGraph, MarkovNetwork, ModelError, kinds

STATES = {"sky": ["sun", "rain", "snow"], "hose": ["no", "yes"], "wet": ["no", "yes"], "flag": ["1", "0"]}
WET = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.05, 0.95]], [[0.6, 0.4], [0.25, 0.75]]])
SCOPE = ["sky", "hose", "wet"]
LONG = pd.Series(WET.ravel(), pd.MultiIndex.from_product([STATES[name] for name in SCOPE], names=SCOPE))
BY_SKY = pd.DataFrame(WET[:, 0], STATES["sky"], STATES["wet"])


def model_of(kind):
    model = kind()
    for name, states in STATES.items():
        model.add_variable(name, states)
    return model


@pytest.mark.parametrize(
    "table",
    [
        LONG.sample(frac=1, random_state=0),
        LONG.reorder_levels(["wet", "sky", "hose"]).sort_index().to_frame(),
        LONG.unstack("wet").iloc[::-1, ::-1],
        LONG.unstack(["hose", "sky"]),
        LONG.rename_axis([None] * 3).iloc[::-1],
        [LONG[sky].unstack("hose").iloc[::-1] for sky in STATES["sky"]],
    ],
)
def test_every_layout_gives_the_same_table_in_every_method(table):
    net, field, graph = map(model_of, (BayesianNetwork, MarkovNetwork, FactorGraph))
    net.add_table("wet", table, ["sky", "hose"])
    field.add_factor(SCOPE, energy=table)
    graph.add_factors([[0, 1, 2]], log_tables=table)
    assert_allclose(net.table("wet"), WET)
    assert_array_equal(next(field.factors()).log_table, -WET)
    assert_array_equal(next(graph.factors()).log_table, WET)


@pytest.mark.parametrize(
    "table",
    [BY_SKY.sort_index(), BY_SKY.T.iloc[::-1], BY_SKY.reset_index(drop=True), pd.DataFrame(WET[:, 0])],
)
def test_unnamed_axes_go_by_their_labels_or_else_by_position(table):
    net = model_of(BayesianNetwork)
    net.add_table("wet", table, "sky")
    assert_allclose(net.table("wet"), WET[:, 0])


def test_counts_of_numbers_and_booleans():
    net = model_of(BayesianNetwork)
    net.add_variable("die", 3)
    net.add_table("die", pd.Series([2.0, 2, 2, 0, 1, 1]).value_counts(normalize=True))
    net.add_table("hose", pd.Series([True, True, True, False]).value_counts(normalize=True))
    assert_allclose(net.table("die"), [1 / 6, 2 / 6, 3 / 6])
    assert_allclose(net.table("hose"), [0.25, 0.75])


def test_a_table_for_each_variable_goes_by_the_variables_names():
    graph = model_of(FactorGraph)
    graph.add_factors([[1], [2]], pd.DataFrame({"yes": [1, 2], "no": [3, 4]}, ["wet", "hose"]))
    graph.add_factors([[1], [2]], pd.DataFrame({"yes": [1, 2], "no": [3, 4]}))
    assert [factor.table.tolist() for factor in graph.factors()] == [[4, 2], [3, 1], [3, 1], [4, 2]]


@pytest.mark.parametrize(
    ("scopes", "table", "cause"),
    [
        ([[0]], pd.Series({"sun": 1, "rain": 1, "hail": 1}), "no state 'hail'"),
        ([[0]], pd.Series({"sun": 1, "rain": 1}), "2 of 3 combinations"),
        ([[0]], pd.Series(1, ["sun", "rain", "rain"]), "2 of 3 combinations"),
        ([[3]], pd.Series([1, 2]), "positions or states of 'flag'"),
        ([[0, 2]], BY_SKY.rename_axis(columns="hose"), "named 'hose'"),
        ([[1, 2, 0]], LONG.rename_axis([None] * 3), "which axis is which"),
        ([[1], [3]], pd.Series({"yes": 1, "no": 2}), "differ in their states"),
        ([[1], [2]], pd.DataFrame({"yes": [1, 2], "no": [3, 4]}, ["wet", "sky"]), "first must name"),
        ([[1, 3, 2]], kinds.NoisyOr(pd.Series({"flag": 0.1, "hose": 0.9})), "NoisyOr cannot match"),
    ],
)
def test_labels_that_leave_doubt_are_refused(scopes, table, cause):
    graph = model_of(FactorGraph)
    with pytest.raises(ModelError, match=cause):
        graph.add_factors(scopes, table)
    assert graph.factor_count == 0
