"""Loops over the factors of a large model. A small one does without them, and so without loading LLVM."""

import numpy as np

from raybp._numba.compiling import inlined, kernel
from raybp._numba.vector_addresses import load_at
from raybp._numba.vectors import all_less, if_less, store
from raybp.arrays import Floats, Ints, Longs, ReadFloats, ReadInts, ReadLongs

_LARGEST = float(np.finfo(np.float64).max)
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


@kernel
def copy_consecutive(given: ReadLongs, ids: Ints, arity: int) -> bool:
    """Copy flat scopes, and return whether each is the one before it plus 1."""
    for i in range(arity):
        ids[i] = given[i]
    differences, later, out = 0, given[arity:], ids[arity:]
    for i in range(later.size):
        out[i] = later[i]
        differences |= later[i] - given[i] - 1
    return differences == 0


@kernel
def copy_rows(address: int, step: int, entries: int, copy: Floats, lowest: float, highest: float) -> bool:
    """Copy rows of `entries` floats, at least four, that start `step` bytes apart.

    Return whether all are from `lowest` to below `highest`. With a negative `lowest` they are logs, and may be -inf.
    """
    fits, too_low = True, -_LARGEST if lowest < 0.0 else -np.inf
    for row in range(copy.size // entries):
        given, at, first = address + row * step, 0, row * entries
        while at < entries:
            at = min(at, entries - 4)  # The last four may overlap those before.
            four = load_at(given + 8 * at, 4)
            store(copy, first + at, four)
            fits, at = fits & all_less(four, if_less(four, lowest, too_low, highest)), at + 4
    return fits
