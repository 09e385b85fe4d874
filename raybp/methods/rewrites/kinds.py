"""A model with its factor kinds turned into small tables, for exact inference."""

import math
from dataclasses import replace

import numpy as np

from raybp.model.factors import FactorGroup, FrozenModel, merge_groups

_SMALL_TABLE = 64


def expanded(model: FrozenModel, *, maximise: bool = False, hidden: bool = True) -> FrozenModel:
    """Return a model of tables with the same distribution over the same ids, which come first.

    A kind with a decomposition gains hidden variables, and the factor's id stays with its last piece. In a
    belief network that is the child's table, so interventions mask it and leave the rest summing to 1.
    """
    groups, cardinalities = [], [model.cardinalities]
    table_of = [] if model.table_of is None else [model.table_of]
    variables, factors = model.variable_count, model.factor_count
    for group in model.groups:
        rule, count = group.rule, len(group)
        splits = (
            rule
            and hidden
            and math.prod(group.shape) > _SMALL_TABLE
            and not (maximise and rule.sums_hidden_states)
        )
        parts = rule.decompose(group.values, group.shape) if rule and splits else None
        if parts is None:
            groups.append(group.as_tables())
            continue
        sizes, pieces = parts
        added = np.arange(variables, variables + count * len(sizes), dtype=np.int32).reshape(
            len(sizes), count
        )
        columns = np.concatenate([group.scopes.T, added])
        ids = np.arange(factors, factors + count * (len(pieces) - 1), dtype=np.int32).reshape(-1, count)
        for piece, own in zip(pieces, [*ids, group.ids], strict=True):
            groups.append(
                FactorGroup(
                    own, columns[list(piece.positions)].T.copy(), np.ascontiguousarray(piece.log_tables), True
                )
            )
        cardinalities.append(np.repeat(np.array(sizes, np.int32), count))
        table_of.append(ids.ravel())
        variables, factors = variables + added.size, factors + ids.size
    # The names stay as they are, so that no query or table of cases can reach a hidden variable.
    result = replace(model, cardinalities=np.concatenate(cardinalities), groups=merge_groups(groups))
    if model.normalised is None:
        return result
    normalised = np.append(model.normalised, np.ones(variables - model.variable_count, np.bool_))
    return replace(result, table_of=np.concatenate(table_of), normalised=normalised)
