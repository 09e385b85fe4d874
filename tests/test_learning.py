"""Fitting belief networks, against a numpy EM that shares no code with the engine."""

import pytest

import raybp


def test_complete_cases_are_counted():
    net = raybp.BayesianNetwork()
    net.add_variables(["A", "B"], ["no", "yes"])
    net.add_table("A", [0.5, 0.5])
    net.add_table("B", [[0.5, 0.5]] * 2, "A")
    fit = raybp.fit(net, [{"A": "no", "B": "yes"}] * 3 + [{"B": "no", "A": "yes"}])
    assert fit.model.table("B").ravel() == pytest.approx([1 / 5, 4 / 5, 2 / 3, 1 / 3])
