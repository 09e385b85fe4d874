"""Arithmetic on whole tables of logs, for conversions and checks of small models."""

from collections.abc import Iterable, Sequence

import numpy as np

from raybp.arrays import Floats, log
from raybp.errors import InputError
from raybp.model.base import Model

LogTable = tuple[tuple[int, ...], Floats]  # Variable ids, and logs with an axis for each.


def checked_model(model: object) -> Model:
    """Return `model` if it is a complete model."""
    if not isinstance(model, Model):
        raise InputError(
            f"Expected a raybp BayesianNetwork, MarkovNetwork or FactorGraph, not {type(model).__name__}."
        )
    model.freeze()
    return model


def log_tables_of(model: Model) -> list[LogTable]:
    return [(tuple(map(model.id_of, factor.scope)), factor.log_table) for factor in model.factors()]


def log_product(tables: Iterable[LogTable], scope: Sequence[int], cardinalities: np.ndarray) -> Floats:
    """Return the log of the tables' product, with an axis per variable of `scope`."""
    total = np.zeros(cardinalities[list(scope)])
    for variables, log_table in tables:
        axes = [scope.index(variable) for variable in variables]
        padded = np.reshape(log_table, np.shape(log_table) + (1,) * (len(scope) - len(axes)))
        total += np.moveaxis(padded, range(len(axes)), axes)
    return total


def rescaled(table: LogTable) -> LogTable:
    """Return the table with a largest weight of 1. Where Z is not wanted, this saves other tables' digits."""
    scope, log_table = table
    peak = log_table.max()
    return scope, log_table - (peak if peak > -np.inf else 0)


def log_sum(log_table: Floats, axis: int) -> Floats:
    """Return log(sum(exp(log_table))) along an axis, which is kept with length 1."""
    peak = log_table.max(axis=axis, keepdims=True)
    peak[peak == -np.inf] = 0
    return peak + log(np.exp(log_table - peak).sum(axis=axis, keepdims=True))
