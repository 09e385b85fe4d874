"""Private copies of a caller's ids and weights. A large array is checked while it is copied, and so read once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raybp import tuning
from raybp.allocation import aligned
from raybp.arrays import Floats, Ints, are_below, are_weights


def copy_ids(rows: np.ndarray, count: int) -> tuple[Ints | None, bool]:
    """Return a copy, or None unless all are from 0 to count - 1; and whether the rows were seen to be consecutive."""
    if len(rows) < tuning.FACTORS_WORTH_A_KERNEL or not rows.size:
        return (
            np.array(rows, np.int32, order="C") if not rows.size or are_below(rows, count) else None
        ), False
    from raybp.model.kernels import copy_consecutive

    ids, flat = np.empty(rows.shape, np.int32), np.ascontiguousarray(rows, np.int64).reshape(-1)
    flat = flat if flat.flags.aligned else flat.copy()
    consecutive = copy_consecutive(flat, ids.reshape(-1), rows.size // len(rows))
    return (ids if are_below(rows[:: len(rows) - 1] if consecutive else rows, count) else None), consecutive


def copy_values(
    values: Any, convert: Callable[[Any], Floats], largest_log: float = 0.0
) -> tuple[Floats, bool]:
    """Return a copy, and whether it is known to hold weights or, given a `largest_log`, logs within that.

    `convert` copies what is no large stack.
    """
    is_stack = type(values) is np.ndarray and values.ndim > 1 and len(values) >= tuning.FACTORS_WORTH_A_KERNEL
    if is_stack and values.dtype == np.float64 and values.flags.aligned:
        row = values if values.flags.c_contiguous else values[0]
        if row.flags.c_contiguous and row.size >= 4:
            from raybp.model.kernels import copy_rows

            (copy,) = aligned(np.float64, values.size)
            given = values.ctypes.data, values.strides[0], row.size
            return copy.reshape(values.shape), copy_rows(*given, copy, -largest_log, largest_log or np.inf)
    copy = convert(values)
    return copy, not largest_log and are_weights(copy)
