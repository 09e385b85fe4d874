"""Loops over the factors of a large model. A small one does without them, and so without loading numba."""

import numpy as np

from raybp._numba.compiling import kernel
from raybp.arrays import Ints, Longs, ReadFloats, ReadInts

_SUMMED_APART = 1024  # Terms. Short sums keep rounding errors from growing with the model.


@kernel
def total_log_value(
    scopes: ReadInts, shape: ReadInts, values: ReadFloats, shared: bool, logarithmic: bool, states: ReadInts
) -> float:
    """Return the sum over rows f of `scopes` of log values[f, states[scopes[f]]]. Each table has this shape."""
    total, arity, count = 0.0, shape.size, scopes.size // shape.size
    for first in range(0, count, _SUMMED_APART):
        logs, product = 0.0, 1.0
        for factor in range(first, min(first + _SUMMED_APART, count)):
            entry, axis = 0 if shared else factor, 0
            while True:  # A counted loop would be unrolled for far more axes than tables have.
                variable = np.uint32(scopes[np.uint64(factor * arity + axis)])
                entry, axis = entry * shape[axis] + states[variable], axis + 1
                if axis == arity:
                    break
            value = values[np.uint64(entry)]
            if logarithmic:
                logs += value
            elif 1e-300 < product * value < 1e300:
                product *= value
            else:
                logs, product = logs + np.log(product) + np.log(value), 1.0
        total += logs + np.log(product)
    return total


@kernel
def count_acyclic(firsts: Longs, ends: Longs, parents: Ints, children: Ints, queue: Ints) -> int:
    """Remove variables without children until none is left, and return how many went. A cycle never does.

    Variable v has the parents[firsts[v]:ends[v]], and children[v] children. `queue` has room for all.
    """
    count = 0
    for variable in range(children.size):
        if not children[variable]:
            queue[count], count = variable, count + 1
    at = 0
    while at < count:
        child, at = queue[at], at + 1
        for i in range(firsts[child], ends[child]):
            children[parents[i]] -= 1
            if not children[parents[i]]:
                queue[count], count = parents[i], count + 1
    return count
