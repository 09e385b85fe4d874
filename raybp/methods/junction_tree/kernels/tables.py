"""Tables in one float64 arena, and the arithmetic on runs of their entries.

A table is [log scale, range, entries...], the last variable fastest. Its largest entry has weight 1,
and its range is the log of the largest over the smallest weight that is not zero. Entries are weights
while the range is at most LINEAR_RANGE, and logs past it, so no entry ever underflows.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, fill, total
from raybp._numba.compiling import by_reference, helper, inlined, kernel, view
from raybp._numba.vectors import filled, if_less, lane_max, larger, load, smaller, zeros
from raybp.arrays import Floats, Ints, Longs, ReadFloats, ReadLongs

HEADER = 2
_LANES = 8


@by_reference
class Tables(NamedTuple):
    """Table t starts at arena[starts[t]], on variables[scope_starts[t]:scope_starts[t + 1]]."""

    arena: Floats
    starts: Longs
    scope_starts: Longs
    variables: Ints
    cardinalities: Ints


@inlined
def _size_of(tables: Tables, table: int) -> int:
    size = 1
    for i in range(tables.scope_starts[table], tables.scope_starts[table + 1]):
        size *= tables.cardinalities[tables.variables[i]]
    return size


@view
def entries_of(tables: Tables, table: int) -> Floats:
    first = tables.starts[table] + HEADER
    return tables.arena[first : first + _size_of(tables, table)]


@inlined
def holds_logs(tables: Tables, table: int) -> bool:
    return tables.arena[tables.starts[table] + 1] > LINEAR_RANGE


@inlined
def _extremes(weights: Floats) -> tuple[float, float]:
    """Return the largest weight, and the smallest that is not zero."""
    high, low, whole = 0.0, np.inf, weights.size - weights.size % _LANES
    if whole:
        highs, lows = zeros(_LANES), filled(zeros(_LANES), np.inf)
        for i in range(0, whole, _LANES):
            some = load(weights, i, _LANES)
            highs, lows = larger(highs, some), smaller(lows, if_less(0.0, some, some, np.inf))
        high, low = lane_max(highs), -lane_max(0.0 - lows)
    for weight in weights[whole:]:
        high, low = larger(high, weight), smaller(low, if_less(0.0, weight, weight, np.inf))
    return high, low


@helper
def normalise_table(header: Floats, entries: Floats, log_scale: float, logarithmic: bool) -> None:
    """Turn raw weights or logs, times exp(log_scale), into a table."""
    if logarithmic:
        log_high, log_low = -np.inf, np.inf
        for i in range(entries.size):
            if entries[i] > -np.inf:
                log_high, log_low = max(log_high, entries[i]), min(log_low, entries[i])
        log_range = log_high - log_low
        high = 1.0
    else:
        high, low = _extremes(entries)
        log_high = np.log(high)
        log_range = log_high - np.log(low)
    if log_high == -np.inf or log_scale == -np.inf:
        header[0], header[1] = -np.inf, 0.0
        fill(entries, 0.0)
        return
    header[0], header[1] = log_scale + log_high, log_range
    if log_range > LINEAR_RANGE:
        for i in range(entries.size):
            entries[i] = (entries[i] if logarithmic else np.log(entries[i])) - log_high
    elif logarithmic:
        for i in range(entries.size):
            entries[i] = np.exp(entries[i] - log_high)
    # Dividing is slower, and the largest must become 1.
    elif entries.size > 64 and high * (1.0 / high) == 1.0:
        for i in range(entries.size):
            entries[i] *= 1.0 / high
    else:
        for i in range(entries.size):
            entries[i] /= high


@inlined
def write_table(arena: Floats, start: int, row: ReadFloats, logarithmic: bool) -> None:
    entries = arena[start + HEADER : start + HEADER + row.size]
    for i in range(row.size):
        entries[i] = row[i] + 0.0  # Turns -0.0 into 0.0, whose bits order rightly.
    normalise_table(arena[start : start + HEADER], entries, 0.0, logarithmic)


@kernel
def write_tables(arena: Floats, starts: ReadLongs, rows: ReadFloats, logarithmic: bool) -> None:
    """Store equal rows of weights or logs as tables at `starts`."""
    size = rows.size // starts.size
    for t in range(starts.size):
        write_table(arena, starts[t], rows[t * size : (t + 1) * size], logarithmic)


@helper
def write_probabilities(entries: Floats, logarithmic: bool, out: Floats) -> None:
    """Write a table's entries normalised, or zeros if it has no weight at all."""
    for i in range(entries.size):
        out[i] = np.exp(entries[i]) if logarithmic else entries[i]
    mass = max(total(out[: entries.size]), 1.0)
    for i in range(entries.size):
        out[i] /= mass
