"""Runs of steps on pairs of at most four states each, with the whole table in registers.

These are the steps of `passes`, which spends most of its time on such a pair in telling what kind of step it
has. Each function goes from `step` towards `end`, and returns the first step that is not small and plain.
"""

from typing import Any

import numpy as np

from raybp._numba.addresses import floats_at
from raybp._numba.compiling import helper, inlined
from raybp._numba.vectors import if_less, lane_sum, larger, load, store, zeros
from raybp.methods.forest.kernels.blocks import (
    LANES,
    Blocks,
    are_plain,
    combine,
    gather,
    lane_sums,
    plain_exp,
    ratios_of,
    start_of,
)
from raybp.methods.forest.kernels.inputs import (
    ADDRESS,
    COLUMNS,
    FREE,
    INNER,
    LOGARITHMIC,
    NARROW,
    ROWS,
    SOURCE,
    STEP,
    Tables,
    Variables,
    is_row,
)
from raybp.methods.forest.kernels.order import Forest, read_step

_CHOSEN = -2  # In place of a state: the variable's block now has its best state for each of its parent's.


@inlined
def _row(tables: Tables, source: int, factor: int, row: int) -> Any:
    sources = tables.sources
    values, inner = (
        floats_at(sources[source + ADDRESS] + sources[source + STEP] * factor),
        sources[source + INNER],
    )
    columns, logarithmic = sources[source + COLUMNS], sources[source + LOGARITHMIC]
    found = gather(
        values, row * (columns if inner == 1 else 1), inner, columns, -np.inf if logarithmic else 0.0
    )
    return plain_exp(found) if logarithmic else found


@inlined
def _rows(blocks: Blocks, tables: Tables, factor: int, child: int) -> tuple[bool, Any, Any, Any, Any]:
    """Return whether a pair is small and plain, and if so each row of its table times the child's weight."""
    sources, source, weights = tables.sources, SOURCE * np.int64(tables.numbers[factor]), blocks.weights
    at, rows, below = sources[source + NARROW], sources[source + ROWS], start_of(blocks, child)
    a = b = c = d = zeros(LANES)
    fits = rows <= LANES and not blocks.wide[child]
    if at:
        a, b = load(weights, at, LANES), load(weights, at + LANES, LANES)
        c, d = load(weights, at + 2 * LANES, LANES), load(weights, at + 3 * LANES, LANES)
    elif fits and sources[source + STEP] and sources[source + COLUMNS] <= LANES:
        a, b = _row(tables, source, factor, np.int64(0)), _row(tables, source, factor, min(1, rows - 1))
        if rows > 2:
            c = _row(tables, source, factor, np.int64(2))
        if rows > 3:
            d = _row(tables, source, factor, np.int64(3))
        fits = are_plain(a) & are_plain(b) & are_plain(c) & are_plain(d)
    else:
        fits = False
    a, b = a * weights[np.uint64(below)], b * weights[np.uint64(below + 1)]
    return fits, a, b, c * weights[np.uint64(below + 2)], d * weights[np.uint64(below + 3)]


@helper
def collect_small(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int, maximise: bool
) -> int:
    while step < end:
        factor, parent, child = read_step(forest, step)
        if factor >= forest.pairs or blocks.wide[parent]:
            break
        if is_row(variables, child):
            at = tables.sources[SOURCE * np.int64(tables.numbers[factor]) + NARROW]
            if not at:
                break
            message = choices = load(blocks.weights, at + LANES * variables.states[child], LANES)
        else:
            fits, a, b, c, d = _rows(blocks, tables, factor, child)
            if not fits:
                break
            message = combine(combine(a, b, maximise), combine(c, d, maximise), maximise)
            choices = if_less(larger(a, b), larger(c, d), if_less(c, d, 3.0, 2.0), if_less(a, b, 1.0, 0.0))
        product = load(blocks.weights, start_of(blocks, parent), LANES) * message
        if not are_plain(product):
            break
        store(blocks.weights, start_of(blocks, parent), product)
        if maximise and variables.states[child] == FREE:
            store(blocks.weights, start_of(blocks, child), choices)
            variables.states[child] = _CHOSEN
        step += 1
    return step


@helper
def distribute_small(
    forest: Forest, variables: Variables, blocks: Blocks, tables: Tables, step: int, end: int
) -> int:
    while step > end:
        factor, parent, child = read_step(forest, step)
        if factor >= forest.pairs:
            break
        if not is_row(variables, child):
            fits, a, b, c, d = _rows(blocks, tables, factor, child)
            if not fits:
                break
            ratios = ratios_of(load(blocks.weights, start_of(blocks, parent), LANES), (a + b) + (c + d))
            belief = lane_sums(a * ratios, b * ratios, c * ratios, d * ratios)
            store(blocks.weights, start_of(blocks, child), belief / lane_sum(belief) + 0.0)
        step -= 1
    return step


@helper
def backtrack_small(forest: Forest, variables: Variables, blocks: Blocks, step: int, end: int) -> int:
    while step > end:
        factor, parent, child = read_step(forest, step)
        if factor >= forest.pairs or variables.states[child] == FREE:
            break
        if variables.states[child] == _CHOSEN:
            variables.states[child] = blocks.weights[
                np.uint64(start_of(blocks, child) + variables.states[parent])
            ]
        step -= 1
    return step
