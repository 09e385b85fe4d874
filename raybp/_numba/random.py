"""Random numbers for kernels, from a state that the caller keeps: splitmix64."""

import numpy as np

from raybp._numba.compiling import inlined
from raybp.arrays import Longs


@inlined
def mix(value: np.uint64) -> np.uint64:
    """Scramble 64 bits."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def random_bits(state: Longs) -> int:
    """Return 62 random bits."""
    bits = np.uint64(state[0]) + np.uint64(0x9E3779B97F4A7C15)
    state[0] = np.int64(bits)
    return np.int64(mix(bits) >> np.uint64(2))


@inlined
def random_share(state: Longs) -> float:
    """Return a number from 0 to 1."""
    return random_bits(state) * 2.0**-62
