"""Tells which combinations of a variable's parents a belief network rules out, from its zeros alone."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from raybp.arrays import Flags
from raybp.model.tables import LogTable, log_product

_MOST_ENTRIES = 2**22
_MOST_TABLES = 1000


def ruled_out(
    parents: tuple[int, ...], zeros: Mapping[int, LogTable], sizes: np.ndarray, wanted: Flags
) -> Flags:
    """Return which combinations of `parents` are proved to have probability 0.

    zeros: for each variable whose table has a zero, its scope and a table of -inf there and 0 elsewhere.
    wanted: the combinations in question. Twice as many ancestors are taken in until these are all ruled out,
    none is left, or the work is past its limit.
    """
    excluded = np.zeros_like(wanted)
    ancestors = [variable for variable in parents if variable in zeros]
    seen, count = set(parents), 0
    while (wanted & ~excluded).any() and count < min(len(ancestors), _MOST_TABLES):
        limit = 2 * count + len(parents)
        while count < min(limit, len(ancestors)):
            scope = zeros[ancestors[count]][0]
            ancestors += [variable for variable in scope if variable in zeros and variable not in seen]
            seen.update(scope)
            count += 1
        excluded |= _max_marginal([zeros[variable] for variable in ancestors[:count]], parents, sizes) < 0
    return excluded


def _max_marginal(tables: list[LogTable], kept: tuple[int, ...], sizes: np.ndarray) -> np.ndarray:
    """Maximise over all but the kept variables, smallest bucket first.

    A bucket that is too large is dropped, which can only make more combinations seem possible.
    """
    alive, buckets = dict(enumerate(tables)), defaultdict(set)
    for key, (scope, _) in alive.items():
        for variable in scope:
            buckets[variable].add(key)

    def scope_of(variable: int) -> tuple[int, ...]:
        return tuple({other for key in buckets[variable] & alive.keys() for other in alive[key][0]})

    def size_of(variable: int) -> int:
        return math.prod(sizes[list(scope_of(variable))].tolist())

    costs = {variable: size_of(variable) for variable in buckets.keys() - set(kept)}
    for key in range(len(tables), len(tables) + len(costs)):
        variable = min(costs, key=costs.__getitem__)
        scope = scope_of(variable)
        bucket = [alive.pop(each) for each in buckets[variable] & alive.keys()]
        rest = tuple(other for other in scope if other != variable)
        if costs.pop(variable) <= _MOST_ENTRIES and bucket:
            alive[key] = rest, log_product(bucket, scope, sizes).max(axis=scope.index(variable))
        for other in rest:
            buckets[other].add(key)
            if other in costs:
                costs[other] = size_of(other)
    return log_product(alive.values(), kept, sizes)
