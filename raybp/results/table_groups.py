"""Stacks of distributions, as methods return them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raybp.arrays import Floats, Ints, is_increasing


class TableGroup(NamedTuple):
    """Distributions of one shape, stacked."""

    factors: Ints  # (n,): the id of each one's factor, or else its number.
    variables: Ints  # (n, arity): positions in the model's `variables`.
    probabilities: Floats  # (n, *shape)


def by_shape(groups: Iterable[TableGroup]) -> list[TableGroup]:
    """Join groups of one shape, each in the order of its ids."""
    alike = defaultdict(list)
    for group in groups:
        alike[group.probabilities.shape[1:]].append(group)
    ordered = []
    for each in alike.values():
        group = TableGroup(*map(np.concatenate, zip(*each, strict=True))) if each[1:] else each[0]
        if not is_increasing(group.factors):
            order = np.argsort(group.factors, kind="stable")
            group = TableGroup._make(column[order] for column in group)
        ordered.append(group)
    return sorted(ordered, key=lambda group: group.factors[0])
