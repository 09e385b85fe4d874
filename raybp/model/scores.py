"""The score of an assignment on a large group of tables, without a log or a temporary array for each factor."""

import numpy as np

from raybp._numba.compiling import kernel
from raybp.arrays import ReadFloats, ReadInts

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
