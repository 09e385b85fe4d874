"""Building a loopy shard's arrays."""

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import kernel
from raybp._numba.vectors import load, store
from raybp.arrays import Floats, ReadFloats, ReadInts
from raybp.methods.loopy.kernels.domains import to_log, to_weight
from raybp.methods.loopy.kernels.graph import LANES


@kernel
def scale_tables(logs: ReadFloats, size: int, out: Floats) -> tuple[float, float]:
    """Write tables of logs so that each peaks at 0. Return the sum of their peaks, and of their finite ranges."""
    peaks = ranges = 0.0
    for start in range(0, logs.size, size):
        table, high, low = logs[start : start + size], -np.inf, np.inf
        for entry in table:
            high, low = max(high, entry), min(low, entry if entry > -np.inf else np.inf)
        high, low = (high, low) if high > -np.inf else (0.0, 0.0)
        peaks, ranges = peaks + high, ranges + (high - low)
        for i in range(size):
            out[np.uint64(start + i)] = table[i] - high
    return peaks, ranges


@kernel
def to_weights(values: Floats) -> None:
    """Turn logs into stored weights."""
    whole = values.size - values.size % LANES
    for i in range(0, whole, LANES):
        store(values, i, to_weight(load(values, i, LANES)))
    for i in range(whole, values.size):
        values[i] = to_weight(values[i])


@kernel
def to_logs(values: Floats) -> None:
    """Undo `to_weights`."""
    whole = values.size - values.size % LANES
    for i in range(0, whole, LANES):
        store(values, i, to_log(load(values, i, LANES)))
    for i in range(whole, values.size):
        values[i] = to_log(values[i])


@kernel
def list_messages(
    targets: ReadInts,
    value: int,
    slot_starts: NDArray[np.uint32],
    cursors: NDArray[np.uint32],
    incoming: NDArray[np.uint32],
    slots: NDArray[np.int32],
) -> int:
    """Add messages that lie end to end from `value` to their variables' rows. Return where they end."""
    for message in range(targets.size):
        variable = np.uint32(targets[message])
        slot = slot_starts[variable]
        incoming[cursors[variable]], value = value, value + (slot_starts[variable + 1] - slot)
        cursors[variable] += 1
        if slots.size:
            slots[message] = slot
    return value
