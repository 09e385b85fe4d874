"""Runs of steps on pairs of at most four states each, with the whole table in registers.

These are the steps of `passes`, which spends most of its time on such a pair in telling what kind of step it
has. Each function goes from `step` towards `end`, and returns the first step that is not small and plain.
"""

from typing import Any

import numpy as np

from raybp._numba.compiling import helper, inlined
from raybp._numba.vector_addresses import load_at
from raybp._numba.vectors import if_less, lane, lane_sum, larger, load, store, with_lane, zeros
from raybp.arrays import Floats
from raybp.methods.forest.kernels.blocks import (
    LANES,
    Blocks,
    are_plain,
    combine,
    lane_numbers,
    lane_sums,
    plain_exp,
    power_of_two,
    ratios_of,
    rescale,
)
from raybp.methods.forest.kernels.inputs import (
    ADDRESS,
    COLUMNS,
    FREE,
    INNER,
    LOGARITHMIC,
    NARROW,
    ROWS,
    SMALL_UNTIL,
    SOURCE,
    STEP,
    Tables,
    Variables,
    is_row,
)
from raybp.methods.forest.kernels.order import Forest, read_step

# In place of a state: this less a variable's best state for each of its parent's, in two bits each.
_CHOSEN = -2


@inlined
def _line(address: int, line: int, size: int, logarithmic: int) -> Any:
    """Return a row of a table as the model has it. This reads a whole vector, so up to three floats too many."""
    found = load_at(address + 8 * line * size, LANES)
    if logarithmic:
        return plain_exp(if_less(lane_numbers(), size, found, -np.inf))
    return if_less(lane_numbers(), size, found, 0.0)


@inlined
def _column(a: Any, b: Any, c: Any, d: Any, at: int) -> Any:
    firsts = with_lane(with_lane(a, lane(a, at), 0), lane(b, at), 1)
    return with_lane(with_lane(firsts, lane(c, at), 2), lane(d, at), 3)


@inlined
def _rows(
    weights: Floats, tables: Tables, source: int, factor: int, shared: bool
) -> tuple[bool, Any, Any, Any, Any]:
    """Return whether a pair's table is small and plain, and if so its rows. shared: accept no other kind."""
    sources = tables.sources
    at, rows = sources[source + NARROW], sources[source + ROWS]
    if shared or at:
        a, b = load(weights, at, LANES), load(weights, at + LANES, LANES)
        c, d = load(weights, at + 2 * LANES, LANES), load(weights, at + 3 * LANES, LANES)
        return (at != 0) & (rows <= LANES), a, b, c, d
    b = c = d = zeros(LANES)
    if factor >= sources[source + SMALL_UNTIL]:
        return False, c, c, c, c
    address, logarithmic = (
        sources[source + ADDRESS] + sources[source + STEP] * factor,
        sources[source + LOGARITHMIC],
    )
    is_turned, columns = sources[source + INNER] != 1, sources[source + COLUMNS]
    lines, size = (columns, rows) if is_turned else (rows, columns)
    a = _line(address, 0, size, logarithmic)
    fits = are_plain(a)
    if lines > 1:
        b = _line(address, 1, size, logarithmic)
        fits &= are_plain(b)
    if lines > 2:
        c = _line(address, 2, size, logarithmic)
        fits &= are_plain(c)
    if lines > 3:
        d = _line(address, 3, size, logarithmic)
        fits &= are_plain(d)
    if is_turned:
        return (
            fits,
            _column(a, b, c, d, 0),
            _column(a, b, c, d, 1),
            _column(a, b, c, d, 2),
            _column(a, b, c, d, 3),
        )
    return fits, a, b, c, d


@inlined
def _times(weights: Floats, at: int, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    """Multiply each row by the child's weight."""
    a, b = a * weights[np.uint64(at)], b * weights[np.uint64(at + 1)]
    return a, b, c * weights[np.uint64(at + 2)], d * weights[np.uint64(at + 3)]


@inlined
def _is_shared(forest: Forest, tables: Tables, step: int) -> bool:
    return not tables.sources[SOURCE * np.int64(tables.numbers[read_step(forest, step)[0]]) + STEP]


@inlined
def _collect(
    forest: Forest,
    variables: Variables,
    blocks: Blocks,
    tables: Tables,
    step: int,
    end: int,
    maximise: bool,
    shared: bool,
) -> tuple[int, float]:
    weights, starts, wide, states = blocks.weights, blocks.starts, blocks.wide, variables.states
    numbers, places, bits = tables.numbers, power_of_two(2 * lane_numbers()), 0.0
    # Along a chain, or its two halves in turn, each step would wait for a product to come back from memory.
    last = earlier = -1
    last_product = earlier_product = zeros(LANES)
    while step < end:
        factor, parent, child = read_step(forest, step)
        if factor >= forest.pairs or wide[parent]:
            break
        source, above, state = (
            SOURCE * np.int64(numbers[factor]),
            LANES * np.int64(starts[parent]),
            states[child],
        )
        if state != FREE and variables.is_leaf[child]:
            at = tables.sources[source + NARROW]
            if not at:
                break
            message = load(weights, at + LANES * state, LANES)
        else:
            fits, a, b, c, d = _rows(weights, tables, source, factor, shared)
            if not fits or wide[child]:
                break
            if child == last:
                own = last_product
            elif child == earlier:
                own = earlier_product
            else:
                own = load(weights, LANES * np.int64(starts[child]), LANES)
            a, b, c, d = a * lane(own, 0), b * lane(own, 1), c * lane(own, 2), d * lane(own, 3)
            message = combine(combine(a, b, maximise), combine(c, d, maximise), maximise)
            if maximise and state == FREE:
                high, low = if_less(c, d, 3 * places, 2 * places), if_less(a, b, places, 0.0)
                state = np.int32(_CHOSEN - np.int32(lane_sum(if_less(larger(a, b), larger(c, d), high, low))))
        product = load(weights, above, LANES) * message
        store(weights, above, product)
        if maximise:
            states[child] = state
        step, earlier, earlier_product, last, last_product = step + 1, last, last_product, parent, product
        if not are_plain(product):
            bits += rescale(blocks, parent, np.int64(LANES))
            last = earlier = -1
    return step, bits


@helper
def collect_small(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int, maximise: bool
) -> tuple[int, float]:
    """Also return n, where 2**n was taken out. Each call below is compiled with its constants."""
    if not _is_shared(forest, tables, step):
        if maximise:
            return _collect(forest, variables, blocks, tables, step, end, True, False)
        return _collect(forest, variables, blocks, tables, step, end, False, False)
    if maximise:
        return _collect(forest, variables, blocks, tables, step, end, True, True)
    return _collect(forest, variables, blocks, tables, step, end, False, True)


@inlined
def _distribute(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int, shared: bool
) -> int:
    weights, starts, wide, numbers = blocks.weights, blocks.starts, blocks.wide, tables.numbers
    while step > end:
        factor, parent, child = read_step(forest, step)
        if factor >= forest.pairs:
            break
        if not is_row(variables, child):
            below = LANES * np.int64(starts[child])
            fits, a, b, c, d = _rows(weights, tables, SOURCE * np.int64(numbers[factor]), factor, shared)
            if not fits or wide[child]:
                break
            a, b, c, d = _times(weights, below, a, b, c, d)
            ratios = ratios_of(load(weights, LANES * np.int64(starts[parent]), LANES), (a + b) + (c + d))
            belief = lane_sums(a * ratios, b * ratios, c * ratios, d * ratios)
            store(weights, below, belief / lane_sum(belief) + 0.0)
        step -= 1
    return step


@helper
def distribute_small(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int
) -> int:
    if _is_shared(forest, tables, step):
        return _distribute(forest, variables, blocks, tables, step, end, True)
    return _distribute(forest, variables, blocks, tables, step, end, False)


@helper
def backtrack_small(forest: Forest, variables: Variables, step: int, end: int) -> int:
    states, last, state = variables.states, -1, 0
    while step > end:
        factor, parent, child = read_step(forest, step)
        chosen = np.int64(states[child])
        if factor >= forest.pairs or chosen == FREE:
            break
        if parent != last:  # Along a chain, reading back what was just written would take most of the time.
            state = np.int64(states[parent])
        last, state = child, (_CHOSEN - chosen) >> 2 * state & 3 if chosen <= _CHOSEN else chosen
        states[child], step = state, step - 1
    return step
