"""Laying a graph out in shards."""

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import kernel
from raybp._numba.lanes import prefetch
from raybp.arrays import Flags, Floats, Ints, ReadFloats, ReadInts, ReadLongs

_AHEAD = 8


@kernel
def add_unary(
    log_base: Floats, state_starts: ReadLongs, variables: ReadInts, log_rows: ReadFloats, size: int
) -> None:
    """Add a row of logs to each variable: its own, or the only one. Without `state_starts`, all have this size."""
    step = size if log_rows.size > size else 0
    for i in range(variables.size):
        first = state_starts[variables[i]] if state_starts.size else variables[i] * size
        for state in range(size):
            log_base[first + state] += log_rows[i * step + state]


@kernel
def count_ends(scopes: ReadInts, counts: NDArray[np.uint32]) -> None:
    for variable in scopes:
        counts[np.uint32(variable)] += 1


@kernel
def list_neighbours(scopes: ReadInts, arity: int, cursors: NDArray[np.uint32], neighbours: Ints) -> None:
    """Add the next variable of each scope to each variable's row. A ring joins a scope as well as a clique does."""
    for first in range(0, scopes.size, arity):
        for at in range(first, first + arity):
            prefetch(neighbours, np.int64(cursors[scopes[min(at + 2 * _AHEAD, scopes.size - 1)]]))
            variable = np.uint32(scopes[at])
            neighbours[cursors[variable]] = scopes[at + 1 if at + 1 < first + arity else first]
            cursors[variable] += 1


@kernel
def walk_breadth_first(
    starts: NDArray[np.uint32], neighbours: ReadInts, most_degree: int, widest: int, seen: Flags, order: Ints
) -> bool:
    """Fill `order`, without going on from hubs. Give up, and return False, if the front grows past `widest`."""
    end = root = 0
    for at in range(order.size):
        if at == end:
            while seen[root]:
                root += 1
            seen[root], order[end], end = True, root, end + 1
        if end - at > widest:
            return False
        prefetch(starts, np.int64(order[min(at + 2 * _AHEAD, end - 1)]))
        prefetch(neighbours, np.int64(starts[order[min(at + _AHEAD, end - 1)]]))
        first, last = np.int64(starts[order[at]]), np.int64(starts[order[at] + 1])
        for other in neighbours[first : last if last - first <= most_degree else first]:
            if not seen[other]:
                seen[other], order[end], end = True, other, end + 1
    return True
