"""Memory for large arrays that are filled at once."""

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE, _HUGE_PAGE = 64, 2**21  # Bytes.


def aligned(dtype: DTypeLike, *sizes: int) -> list[np.ndarray]:
    """Return empty arrays of these sizes, from one allocation that starts at a cache line or, if large, a huge page.

    Fresh memory takes six times as long to fault in by small pages, which the ends of an unaligned array get.
    """
    width = np.dtype(dtype).itemsize
    step = (_HUGE_PAGE if sum(sizes) * width >= 2 * _HUGE_PAGE else _CACHE_LINE) // width
    whole = np.empty(-(-sum(sizes) // step - 1) * step, dtype)
    starts = accumulate(sizes, initial=-(whole.ctypes.data // width) % step)
    return [whole[first:last] for first, last in pairwise(starts)]
