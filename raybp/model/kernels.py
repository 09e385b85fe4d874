"""Loops over the factors of a large model. A small one does without them, and so without loading LLVM."""

import numpy as np

from raybp._numba.compiling import inlined, kernel
from raybp.arrays import Ints, Longs, ReadFloats, ReadInts

_SUMMED_APART = 1024  # Terms. Short sums keep rounding errors from growing with the model.


@inlined
def _log_sum(
    scopes: ReadInts,
    shape: ReadInts,
    values: ReadFloats,
    step: int,
    logarithmic: bool,
    states: ReadInts,
    arity: int,
) -> float:
    total, count, last = 0.0, scopes.size // arity, shape[arity - 1]
    for first in range(0, count, _SUMMED_APART):
        logs, product = 0.0, 1.0
        for factor in range(first, min(first + _SUMMED_APART, count)):
            entry, axis, at = factor * step, 0, np.uint64(factor * arity)
            while axis < arity - 1:  # A counted loop would be unrolled for far more axes than tables have.
                entry, axis = entry * shape[axis] + states[np.uint32(scopes[at + np.uint64(axis)])], axis + 1
            value = values[np.uint64(entry * last + states[np.uint32(scopes[at + np.uint64(arity - 1)])])]
            if logarithmic:
                logs += value
            elif 1e-300 < product * value < 1e300:
                product *= value
            else:
                logs, product = logs + np.log(product) + np.log(value), 1.0
        total += logs + np.log(product)
    return total


@kernel
def total_log_value(
    scopes: ReadInts, shape: ReadInts, values: ReadFloats, shared: bool, logarithmic: bool, states: ReadInts
) -> float:
    """Return the sum over rows f of `scopes` of log values[f, states[scopes[f]]]. Each table has this shape."""
    step = 0 if shared else 1
    if shape.size == 1:  # With a constant arity, the loop over axes is gone.
        return _log_sum(scopes, shape, values, step, logarithmic, states, 1)
    if shape.size == 2:
        return _log_sum(scopes, shape, values, step, logarithmic, states, 2)
    return _log_sum(scopes, shape, values, step, logarithmic, states, shape.size)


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
