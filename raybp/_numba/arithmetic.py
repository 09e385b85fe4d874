"""Sums and maxima of weights and of logs, for every kernel."""

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import inlined, reduction
from raybp.arrays import Floats

LINEAR_RANGE = 690.0  # Weights whose logs span no more than this cannot underflow.
NEGLIGIBLE = -40.0  # exp of this is lost when added to 1.


Offsets = NDArray[np.uint32]


@inlined
def fill(values: Floats, value: float) -> None:
    for i in range(values.size):
        values[i] = value


@inlined
def log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    if low == -np.inf or low - high < NEGLIGIBLE:
        return high
    return high + np.log1p(np.exp(low - high))


@reduction
def total(values: Floats) -> float:
    result = 0.0
    for i in range(values.size):
        result += values[i]
    return result


@inlined
def largest_weight(weights: Floats) -> float:
    """Weights order as their bits do, and an integer maximum vectorises where a float one does not."""
    bits = weights.view(np.int64)
    high = 0
    for i in range(bits.size):
        high = max(high, bits[i])
    return np.int64(high).view(np.float64)
