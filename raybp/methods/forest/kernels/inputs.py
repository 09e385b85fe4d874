"""What the passes start from: the tables, and each variable's product of its evidence and unary factors."""

from typing import NamedTuple

import numpy as np

from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import by_reference, helper, inlined, kernel
from raybp._numba.elementary import exp
from raybp._numba.lanes import prefetch
from raybp._numba.vectors import if_less, lane_max, load, store
from raybp.arrays import Flags, Floats, Ints, Longs, ReadFloats, ReadInts
from raybp.methods.forest.kernels.blocks import (
    LANES,
    LOG_2,
    NOTHING,
    Blocks,
    are_plain,
    are_plain_logs,
    lane_numbers,
    multiply,
    read_table,
    start_of,
)
from raybp.methods.forest.kernels.order import Bytes, Forest, read_step

MESSAGE, JOINT, TABLE = range(3)  # Each thread has these blocks of its own, numbered from `spare`.
ADDRESS, STEP, ROWS, COLUMNS, INNER, LOGARITHMIC, NARROW, SMALL_UNTIL, SOURCE = range(9)
FREE = -1
_ROWS_IN_CACHE = 512
_AHEAD = 256  # Floats. Left to itself, the processor waits for memory half of the time.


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
    one vector, NARROW is where it starts. The factors before SMALL_UNTIL have tables of their own whose rows
    and columns each fit a vector, and which are far enough from the end of their array to be read as such.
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
def place_blocks(sizes: Offsets, starts: Offsets) -> None:
    """Lay blocks of these sizes one after another, from starts[0]."""
    start = starts[0]
    for block in range(sizes.size):
        start += np.uint32((sizes[block] + LANES - 1) // LANES)
        starts[block + 1] = start


@kernel
def number_sources(axes: Bytes, first: int, numbers: Offsets) -> int:
    """Give each factor of a group its source, counted from `first`. Return a bit for each axis that is used."""
    used = 0
    for factor in range(axes.size):
        numbers[factor], used = first + axes[factor], used | 1 << np.int64(axes[factor])
    return used


@kernel
def write_shared(blocks: Blocks, tables: Tables, number: int) -> float:
    """Store a shared table, and return the log of what it was divided by."""
    return read_factor(blocks, tables.first + number, tables, number, np.int64(0))


@inlined
def is_row(variables: Variables, v: int) -> bool:
    return variables.states[v] != FREE and variables.is_leaf[v]


@kernel
def take_observed_leaves(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int
) -> int:
    """Do a run of steps of observed leaves before `begin`, which then need not write their parents' blocks.

    Return the first step that is not such, or is not small and plain.
    """
    weights, states, begun, is_leaf = blocks.weights, variables.states, variables.begun, variables.is_leaf
    pairs, sources, numbers, starts = forest.pairs, tables.sources, tables.numbers, blocks.starts
    while step < end:
        factor, parent, child = read_step(forest, step)
        if factor >= pairs:
            break
        at, state = sources[SOURCE * np.int64(numbers[factor]) + NARROW], states[child]
        if not at or states[parent] != FREE or state == FREE or not is_leaf[child]:
            break
        product, above = load(weights, at + LANES * state, LANES), LANES * np.int64(starts[parent])
        if begun[parent]:
            product = product * load(weights, above, LANES)
            if blocks.wide[parent] or not are_plain(product):
                break
        store(weights, above, product)
        begun[parent], step = True, step + 1
    return step


@inlined
def write_ones(weights: Floats, at: int, size: int, low: int, high: int) -> None:
    """Write a block with weight 1 for the states from `low` to before `high`."""
    numbers, end = lane_numbers(), at + size
    while True:
        store(weights, at, if_less(numbers, low, 0.0, if_less(numbers, high, 1.0, 0.0)))
        at, numbers = at + LANES, numbers + LANES
        if at >= end:
            break


@kernel
def begin(variables: Variables, blocks: Blocks, first: int, last: int) -> None:
    """Write the blocks that these variables need and do not yet have."""
    begun, sizes, states, is_leaf = variables.begun, variables.sizes, variables.states, variables.is_leaf
    for start in range(first, last, _ROWS_IN_CACHE):
        end, lacking = min(start + _ROWS_IN_CACHE, last), False
        for v in range(np.uint64(start), np.uint64(end)):  # Mostly none does, which vectors tell sooner.
            lacking |= ~(begun[v] | (is_leaf[v] & (states[v] != FREE)))
        for v in range(np.uint64(start), np.uint64(end if lacking else start)):
            state, size = np.int64(states[v]), np.int64(sizes[v])
            if not (begun[v] | (is_leaf[v] & (state != FREE))):
                begun[v], at = True, LANES * np.int64(blocks.starts[v])
                write_ones(blocks.weights, at, size, state, size if state == FREE else state + 1)


@helper
def _first_rows(
    variables: Variables,
    blocks: Blocks,
    ids: ReadInts,
    values: ReadFloats,
    shared: bool,
    logarithmic: bool,
    row: int,
    start: int,
) -> tuple[int, int, float]:
    """Most variables have one short and plain row, which then is their block. Store a run of those.

    Return the first row that is not such, where its values start, and the log of what was taken out.
    """
    numbers, padding, nats = lane_numbers(), -np.inf if logarithmic else 0.0, 0.0
    first, last = row, min(ids.size, row + _ROWS_IN_CACHE)
    while row < last and start + LANES <= values.size:
        v = np.uint32(ids[np.uint64(row)])
        size = np.int64(variables.sizes[v])
        if (size > LANES) | variables.begun[v] | (variables.states[v] != FREE):
            break
        weights, top = if_less(numbers, size, load(values, start, LANES), padding), 0.0
        if logarithmic:
            top = np.floor(lane_max(weights)) if lane_max(weights) > NOTHING else 0.0
            weights = weights - top
        if not (are_plain_logs(weights) if logarithmic else are_plain(weights)):
            break
        at = start_of(blocks, np.int64(v))
        prefetch(values, start + _AHEAD)
        prefetch(blocks.weights, at + _AHEAD)
        store(blocks.weights, at, weights)
        variables.begun[v], row, start, nats = True, row + 1, 0 if shared else start + size, nats + top
    # In a loop of their own, several are under way at once.
    for each in range(first, row if logarithmic else first):
        at = start_of(blocks, np.int64(np.uint32(ids[np.uint64(each)])))
        store(blocks.weights, at, exp(load(blocks.weights, at, LANES)))
    return row, start, nats


@kernel
def multiply_rows(
    variables: Variables,
    blocks: Blocks,
    spare: int,
    ids: ReadInts,
    values: ReadFloats,
    shared: bool,
    logarithmic: bool,
) -> float:
    """Multiply each of `ids` by its row of values. Return the log of what was taken out."""
    bits, nats, row, end = 0.0, 0.0, np.int64(0), np.int64(0)
    while row < ids.size:
        v = np.int64(np.uint32(ids[row]))
        size, start = np.int64(variables.sizes[v]), 0 if shared else end
        if size <= LANES:
            reached, end, taken = _first_rows(variables, blocks, ids, values, shared, logarithmic, row, start)
            if reached != row:
                row, nats = reached, nats + taken
                continue
        row, end, address = row + 1, start + size, np.int64(values.ctypes.data) + 8 * start
        if variables.states[v] != FREE:
            value = values[start + variables.states[v]]
            nats += value if logarithmic else np.log(value)
        elif not variables.begun[v]:
            variables.begun[v] = True
            nats += read_table(blocks, v, address, np.int64(1), size, np.int64(1), logarithmic)
        else:
            nats += read_table(blocks, spare + MESSAGE, address, np.int64(1), size, np.int64(1), logarithmic)
            bits += multiply(blocks, v, size, spare + MESSAGE)
    return nats + bits * LOG_2
