"""What the writers share. They refuse a model with ModelError, to which `save` adds the file."""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from raybp.arrays import Floats
from raybp.errors import ModelError
from raybp.model import BayesianNetwork, FactorGroup, FrozenModel, Model

# Readers normalise the rows of a belief network. Six printed digits stay within this of 1.
PRINTED_ROUNDING = 1e-5
_SMALLEST_NORMAL = np.finfo(np.float64).tiny


def numbers_text(values: Iterable[object], separator: str = " ") -> str:
    """Join Python numbers with the fewest digits that read back exactly."""
    return separator.join(map(repr, values))


def weights_of(model: FrozenModel, group: FactorGroup) -> Floats:
    """Return a group's tables as plain weights, unless float64 would lose one."""
    group = group.as_tables()
    if not group.logarithmic:
        return group.values
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp(group.values)
    lost = np.isinf(weights) | ((weights < _SMALLEST_NORMAL) & np.isfinite(group.values))
    if lost.any():
        where = np.unravel_index(lost.argmax(), lost.shape)
        scope = ", ".join(str(model.names.variable(v)) for v in group.scopes[where[0]])
        raise ModelError(
            f"The factor on ({scope}) has the log-value {group.values[where]:g}, which would "
            f"{'overflow' if group.values[where] > 0 else 'underflow'} as a plain weight. "
            "Keep log-values between -708 and 709."
        )
    return weights


def table_texts(model: FrozenModel, render: Callable[[Floats], str]) -> list[str]:
    """Return each factor's weights as text, in the model's order. A shared table is rendered once."""
    texts = np.empty(model.factor_count, object)
    for group in model.groups:
        texts[group.ids] = np.array([render(table) for table in weights_of(model, group)], object)
    return texts.tolist()


def scope_lists(model: FrozenModel) -> Iterator[list[int]]:
    starts, variables = (array.tolist() for array in model.scopes)
    return (variables[starts[factor] : starts[factor + 1]] for factor in range(model.factor_count))


def belief_network(model: Model, unwritable: re.Pattern[str], rule: str) -> BayesianNetwork:
    """Return `model` if it is a complete, normalised belief network and no name matches `unwritable`."""
    if not isinstance(model, BayesianNetwork):
        raise ModelError(
            f"The format holds only belief networks, and a {type(model).__name__} is undirected. "
            "Write UAI or libDAI instead."
        )
    model.freeze()
    if not model.variable_count:
        raise ModelError("The network has no variables.")
    if model.name and unwritable.search(model.name):
        raise ModelError(f"The network's name {model.name!r} cannot be written: {rule}.")
    for variable in model.variables:
        for name in map(str, (variable, *model.states(variable))):
            if unwritable.search(name):
                raise ModelError(f"The name {name!r} in variable {variable!r} cannot be written: {rule}.")
        totals = model.table(variable).sum(axis=-1).ravel()
        worst = totals[np.abs(totals - 1).argmax()]
        if abs(worst - 1) > PRINTED_ROUNDING:
            raise ModelError(
                f"A row in the table of {variable} sums to {worst:.6g}, not 1. "
                "UAI and libDAI keep such tables as they are."
            )
    return model
