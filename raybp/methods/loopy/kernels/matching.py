"""Finding kept factors among a shard's own."""

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import kernel
from raybp.arrays import Floats, ReadFloats, ReadLongs

Keys = NDArray[np.uint64]


@kernel
def copy_matches(known: Keys, rows: ReadLongs, keys: Keys, values: ReadFloats, messages: Floats) -> None:
    """For each of `keys` that is in sorted `known`, copy its row of `values` to that entry's row of `messages`.

    Keys mostly rise, so each search gallops on from the last.
    """
    width, low = messages.size // known.size, 0
    for i in range(keys.size):
        low, step = low if i and keys[i - 1] <= keys[i] else 0, 1
        while low + step < known.size and known[low + step] <= keys[i]:
            low, step = low + step, 2 * step
        while step > 1:
            step //= 2
            if low + step < known.size and known[low + step] <= keys[i]:
                low += step
        for column in range(width if known[low] == keys[i] else 0):
            messages[rows[low] * width + column] = values[i * width + column]
