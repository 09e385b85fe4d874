"""Puts a table that is a pandas Series or DataFrame in its variables' order, by its labels."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybp.arrays import Ints, Longs
from raybp.errors import ModelError, UnknownNameError
from raybp.model.names import Name, Names

BY_POSITION = "To go by position instead, pass .to_numpy()."


def pandas_parts(table: Any) -> list[Any]:
    """Return the Series and DataFrames that `table` is, or holds in nested lists."""
    if "pandas" not in sys.modules:  # Whoever has a DataFrame has imported it.
        return []
    import pandas  # Waits, if another thread is still importing it.

    if isinstance(table, list | tuple) and not all(map(np.isscalar, table)):
        return [part for each in table for part in pandas_parts(each)]
    return [table] if isinstance(table, pandas.Series | pandas.DataFrame) else []


def by_labels(table: Any, scopes: Ints, shape: tuple[int, ...], names: Names, what: str) -> Any:
    """Return `table` with each Series or DataFrame in it as an array, with its axes and states in order.

    Each level of an index, or of the columns, is an axis. A Series or DataFrame inside a list has the last
    axes. One axis more than the scope has, in front, gives a table for each of `scopes`.
    """
    if not pandas_parts(table):
        return table
    if isinstance(table, list | tuple):
        return [by_labels(each, scopes, shape, names, what) for each in table]
    if table.ndim == 2 and table.shape[1] == 1 and table.index.nlevels == len(shape):
        table = table.iloc[:, 0]
    # (labels, the axis of `table` that they run along)
    levels = [
        (each.get_level_values(n), axis) for axis, each in enumerate(table.axes) for n in range(each.nlevels)
    ]
    try:
        stacked = len(levels) > len(shape)
        places = {-1: _factor_places(levels[0][0], scopes, names)} if stacked else {}
        places |= _state_places([labels for labels, _ in levels[stacked:]], scopes, shape, names)
    except (ModelError, UnknownNameError) as error:
        raise ModelError(f"{what} is read by its labels. {error} {BY_POSITION}") from None
    # The keys of `places` are positions in the scope, in the order of the levels.
    sizes = [len(scopes) if position < 0 else shape[position] for position in places]
    indices = [
        each[:, None] if axis < table.ndim - 1 else each
        for each, (_, axis) in zip(places.values(), levels, strict=True)
    ]
    entries = np.ravel_multi_index(np.broadcast_arrays(*indices), sizes).ravel()
    if not entries.size == np.unique(entries).size == np.prod(sizes, dtype=float):
        raise ModelError(
            f"{what} is read by its labels, which must give each combination of states once. It has "
            f"{entries.size:,} entries for {np.unique(entries).size:,} of {np.prod(sizes, dtype=float):,.0f} "
            "combinations. For any that are missing, use .reindex(..., fill_value=0)."
        )
    return table.to_numpy().ravel()[entries.argsort()].reshape(sizes).transpose(np.argsort(list(places)))


def _is_default(labels: Any) -> bool:
    """Whether these are the numbers that pandas gives an axis without labels."""
    is_range = isinstance(labels, sys.modules["pandas"].RangeIndex)
    return is_range and labels.name is None and (labels.start, labels.step) == (0, 1)


def _factor_places(labels: Any, scopes: Ints, names: Names) -> Longs:
    """Return the factor that each label stands for: the one that ends in the variable of that name."""
    if _is_default(labels) and len(labels) == len(scopes):
        return np.arange(len(labels))
    rows: dict[int | None, int] = {
        variable: row for row, variable in enumerate(scopes[:, -1:].ravel().tolist())
    }
    found = [rows.get(names.find(label)) for label in labels]
    if None in found or len(rows) < len(scopes):
        raise ModelError(
            "It has more axes than variables, so its first must name each table's last variable."
        )
    return np.array(found, np.int64)


def _state_places(levels: list[Any], scopes: Ints, shape: tuple[int, ...], names: Names) -> dict[int, Longs]:
    """Return, for each level in turn, its variable's position in the scope and its labels' states."""
    if len(levels) > len(shape):
        raise ModelError(f"It has too many axes for {len(shape)} variables.")
    positions = range(len(shape) - len(levels), len(shape))
    states = {position: _common_states(scopes[:, position], shape[position], names) for position in positions}

    def find(labels: Any, position: int) -> Longs:
        return _find_states(labels, int(scopes[0, position]), states[position], names)

    def fits(labels: Any, position: int) -> bool:
        try:
            return np.unique(find(labels, position)).size == shape[position]
        except (ModelError, UnknownNameError):
            return False

    named = [_named_position(labels.name, scopes, positions, names) for labels in levels]
    free = [position for position in positions if position not in named]
    unnamed = [labels for labels, position in zip(levels, named, strict=True) if position is None]
    if len(free) != len(unnamed):
        raise ModelError("Two of its axes name the same variable.")
    if not all(map(fits, unnamed, free)):
        # The axes are in another order, which the labels may leave in no doubt.
        fitting = [[position for position in free if fits(labels, position)] for labels in unnamed]
        if sorted(fitting) == [[position] for position in free]:
            free = [position for (position,) in fitting]
        elif all(fitting):
            raise ModelError("They do not tell which axis is which variable: name the axes with rename_axis.")
    chosen = [free.pop(0) if position is None else position for position in named]
    return {position: find(labels, position) for labels, position in zip(levels, chosen, strict=True)}


def _named_position(title: object, scopes: Ints, positions: range, names: Names) -> int | None:
    """Return the position of the variable that an axis is named after, or None if it names no variable."""
    variable = None if title is None else names.find(title)
    if variable is None:
        return None
    for position in positions:
        if (scopes[:, position] == variable).all():
            return position
    raise ModelError(f"It has an axis named {title!r}, which is not one of its variables.")


def _common_states(variables: Ints, size: int, names: Names) -> Sequence[Name]:
    distinct = {
        names.states(variable, size)
        for variable in (variables if names.any_given else variables[:1]).tolist()
    }
    if len(distinct) > 1:
        raise ModelError(
            "Its variables differ in their states from scope to scope: add each in a call of its own."
        )
    return distinct.pop()


def _find_states(labels: Any, variable: int, states: Sequence[Name], names: Names) -> Longs:
    indices = {str(state): index for index, state in enumerate(states)}
    if _is_default(labels) and len(labels) == len(states):
        order = [indices.get(str(label)) for label in labels]
        if None not in order and order != list(labels):
            raise ModelError(
                f"Its default index could be positions or states of {names.variable(variable)!r}."
            )
        return np.arange(len(labels))
    codes, distinct = labels.factorize(use_na_sentinel=False)
    found = [
        indices[str(each)] if str(each) in indices else names.state_of(variable, len(states), each)
        for each in distinct
    ]
    return np.array(found, np.int64)[codes]
