"""What the passes start from: the tables, and each variable's product of its evidence and unary factors."""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba.addresses import floats_at
from raybp._numba.arithmetic import Offsets
from raybp._numba.compat import by_reference
from raybp._numba.compiling import inlined, kernel
from raybp._numba.vectors import if_less, lane_max, store
from raybp.arrays import Flags, Ints, Longs, ReadInts
from raybp.methods.forest.kernels.blocks import (
    LANES,
    LOG_2,
    NOTHING,
    Blocks,
    are_plain,
    gather,
    lane_numbers,
    multiply,
    plain_exp,
    read_table,
    start_of,
)

MESSAGE, JOINT, TABLE = range(3)  # Each thread has these blocks of its own, numbered from `spare`.
ADDRESS, STEP, ROWS, COLUMNS, INNER, LOGARITHMIC, NARROW, SOURCE = range(8)
FREE = -1


@by_reference
class Variables(NamedTuple):
    """These have one more entry, for the parent of all roots, which has one state."""

    sizes: Offsets
    states: Ints  # Observed, chosen or FREE.
    is_leaf: Flags  # If such a variable is observed, its state picks a row of a table and it needs no block.
    begun: Flags  # Whether its block has been written.


@by_reference
class Tables(NamedTuple):
    """Factor f has source numbers[f], which is a group of factors with one of its axes as the parent's.

    A source has SOURCE numbers, mostly the arguments of `read_table`. The table of f is at ADDRESS + STEP * f.
    Where STEP is 0, it is shared, and kept in block `first` + its number. If that block is plain and a row is
    one vector, NARROW is where it starts.
    """

    numbers: Offsets
    sources: Longs
    first: int
    unit: int  # A block whose one weight is 1.


@inlined
def read_factor(blocks: Blocks, block: int, tables: Tables, number: int, factor: int) -> float:
    sources, at = tables.sources, np.uint32(SOURCE * number)
    address = sources[at + ADDRESS] + sources[at + STEP] * factor
    rows, columns, inner = sources[at + ROWS], sources[at + COLUMNS], sources[at + INNER]
    return read_table(blocks, block, address, rows, columns, inner, sources[at + LOGARITHMIC] != 0)


@kernel
def write_shared(blocks: Blocks, tables: Tables, number: int) -> float:
    """Store a shared table, and return the log of what it was divided by."""
    return read_factor(blocks, tables.first + number, tables, number, np.int64(0))


@inlined
def _allowed(variables: Variables, v: int, i: int) -> Any:
    """Return weight 1 for each state from i on that a variable may have."""
    state, numbers = variables.states[v], lane_numbers()
    if state == FREE:
        return if_less(numbers, variables.sizes[v] - i, 1.0, 0.0)
    return if_less(numbers, state - i, 0.0, if_less(state - i, numbers, 0.0, 1.0))


@inlined
def _begin(variables: Variables, blocks: Blocks, v: int) -> None:
    first, i = start_of(blocks, v), 0
    while i < variables.sizes[v]:
        store(blocks.weights, first + i, _allowed(variables, v, i))
        i += LANES
    variables.begun[v] = True


@inlined
def is_row(variables: Variables, v: int) -> bool:
    return variables.states[v] != FREE and variables.is_leaf[v]


@kernel
def begin(variables: Variables, blocks: Blocks, first: int, last: int, leaves_too: bool) -> None:
    """Write the blocks of those of these variables that `multiply_rows` has not."""
    for v in range(max(first, 0), last):
        if not variables.begun[v] and (leaves_too or not is_row(variables, v)):
            _begin(variables, blocks, v)


@kernel
def multiply_rows(
    variables: Variables,
    blocks: Blocks,
    spare: int,
    first: int,
    last: int,
    ids: ReadInts,
    address: int,
    shared: bool,
    logarithmic: bool,
) -> float:
    """Multiply each of `ids` in range(first, last) by its row of values. Return the log of what was taken out."""
    bits, nats, end, values, weights = 0.0, 0.0, 0, floats_at(address), blocks.weights
    for each in ids:
        v = np.int64(np.uint32(each))
        size, start, at = np.int64(variables.sizes[v]), 0 if shared else end, start_of(blocks, v)
        end = start + size
        if not first <= v < last:
            continue
        if variables.states[v] != FREE:
            value = values[start + variables.states[v]]
            nats += value if logarithmic else np.log(value)
            continue
        if not variables.begun[v]:  # Most variables have one row, which then is their block.
            variables.begun[v], plain, top = True, False, 0.0
            if size <= LANES:
                row = gather(values, start, 1, size, -np.inf if logarithmic else 0.0)
                if logarithmic:
                    top = np.floor(lane_max(row)) if lane_max(row) > NOTHING else 0.0
                    row = plain_exp(row - top)
                store(weights, at, row)
                plain = are_plain(row)
            nats += (
                top
                if plain
                else read_table(blocks, v, address + 8 * start, np.int64(1), size, np.int64(1), logarithmic)
            )
        else:
            nats += read_table(
                blocks, spare + MESSAGE, address + 8 * start, np.int64(1), size, np.int64(1), logarithmic
            )
            bits += multiply(blocks, v, size, spare + MESSAGE)
    return nats + bits * LOG_2
