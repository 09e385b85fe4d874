"""Renumbering a graph so that neighbours lie close together in memory, and so with the same thread."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, inverse
from raybp.graph.incidence import positions_by_key
from raybp.methods.sharding import kernels
from raybp.methods.sharding.shard import GraphPart
from raybp.model import FactorGroup, FrozenModel

_CLASSES = 16  # Of sizes, and of degrees. Larger ones count as equal.


def is_scattered(groups: Iterable[FactorGroup]) -> bool:
    """Judge by a sample: how many variables lie far from the one in the same place of the factor before."""
    far, ends = 0.0, 0
    for group in (group for group in groups if group.arity > 1):
        rows = np.linspace(1, len(group) - 1, min(len(group) - 1, 256)).astype(np.int64)
        steps = abs(group.scopes[rows] - group.scopes[rows - 1])
        far += len(group) * np.count_nonzero(steps > tuning.NEAR_IDS) / max(rows.size, 1)
        ends += group.scopes.size
    return bool(4 * far > ends)


def locality_order(model: FrozenModel) -> Ints | None:
    """Return the variables in about breadth-first order. None if the ids are as good, as all are on a random graph."""
    if not is_scattered(model.groups):
        return None
    count, groups = model.variable_count, [group for group in model.groups if group.arity > 1]
    starts, order = np.zeros(count + 2, np.uint32), np.empty(count, np.int32)
    for group in groups:
        kernels.count_ends(group.scopes.ravel(), starts[2:])
    degrees = starts[2:].copy()
    neighbours = np.empty(np.cumsum(starts, out=starts)[-1], np.int32)
    for group in groups:
        kernels.list_neighbours(group.scopes.ravel(), group.arity, starts[1:], neighbours)
    limits = tuning.MOST_DEGREE_FOLLOWED, int(tuning.WIDEST_FRONT * count)
    if not kernels.walk_breadth_first(starts, neighbours, *limits, np.zeros(count, np.bool_), order):
        return None
    # Within each window, variables of one size and degree come together. They then share vectors and branches.
    keys = np.arange(count, dtype=np.int32) // tuning.VARIABLES_PER_WINDOW
    for values in (model.cardinalities, degrees):
        keys = keys * _CLASSES + np.minimum(values, _CLASSES - 1).astype(np.int8).take(order)
    return order.take(positions_by_key(keys, int(keys.max()) + 1)[1])


def renumbered(part: GraphPart, order: Ints) -> GraphPart:
    """Return the part with its variables in this order of the model's, and each group's factors following them."""
    if part.variable_ids.size < order.size:
        local = np.full(order.size, -1, np.int32)
        local[part.variable_ids] = np.arange(part.variable_ids.size)
        order = local.take(order)
        order = order[order >= 0]
    ranks = inverse(order)

    def following(group: FactorGroup) -> FactorGroup:
        group = replace(group, scopes=ranks.take(group.scopes))
        if not group.arity:
            return group
        return group.take(positions_by_key(np.maximum.reduce([*group.scopes.T]), order.size)[1])

    return GraphPart(
        part.variable_ids.take(order),
        part.cardinalities.take(order),
        part.is_home.take(order),
        [following(group) for group in part.groups],
        {peer: ranks[own] for peer, own in part.homes.items()},
        {peer: ranks[own] for peer, own in part.mirrors.items()},
        part.threads,
        ranks,
    )
