"""Sum-product and max-sum on a forest.

The only state is a block for each variable. After `collect` it holds the product of all below that variable,
and after `distribute` its marginal. A table has a row for each joint state of its factor's children, and a
column for each state of the parent. The passes do about `budget` table entries, and return how far they came.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raybp._numba.arithmetic import Offsets
from raybp._numba.compat import by_reference
from raybp._numba.compiling import helper, inlined, kernel
from raybp._numba.vectors import if_less, lane_sum, larger, load, store, with_lane, zeros
from raybp.arrays import Floats, Ints, ReadFloats, ReadInts
from raybp.methods.forest.kernels.blocks import (
    LANES,
    LOG_2,
    NOTHING,
    Blocks,
    are_plain,
    from_logs,
    from_weights,
    multiply,
    multiply_plain,
    padded,
    power_of_two,
    read_entry,
    read_lanes,
    rescale,
    split,
    start_of,
)
from raybp.methods.forest.kernels.order import SEVERAL, Bytes, Forest, read_step, scope_of

MESSAGE, JOINT = range(2)  # Each thread has these blocks of its own, numbered from `spare`.
FREE = -1
STEP_WORK = 32  # What a step costs beyond its table's entries.

_SUM, _MAXIMISE, _DIVIDE = range(3)
_HEADROOM = 2.0**200  # Keeps a tiny probability from underflowing when it is divided by a large message.


@by_reference
class Variables(NamedTuple):
    """These have one more entry, for the parent of all roots, which has one state."""

    sizes: Offsets
    states: Ints  # Observed, chosen or FREE.


@kernel
def write_tables(
    tables: Blocks,
    first: int,
    values: ReadFloats,
    shape: Ints,
    axes: Bytes,
    logarithmic: bool,
    scales: Floats,
) -> None:
    """Store a table of this shape for each of `axes`, with that axis last, and the log of what it was divided by.

    values: a table for each, or one for all. A table that was given no room is skipped.
    """
    size = 1
    for states in shape:
        size *= states
    for t in range(axes.size):
        columns, inner, at = np.int64(shape[axes[t]]), 1, start_of(tables, first + t)
        length = start_of(tables, first + t + 1) - at
        if not length:
            continue
        for axis in range(axes[t] + 1, shape.size):
            inner *= shape[axis]
        source = t * size if values.size > size else 0
        for outer in range(source, source + size, columns * inner):
            for row in range(outer, outer + inner):
                store(
                    tables.weights,
                    at + padded(columns) - LANES,
                    zeros(LANES) - (np.inf if logarithmic else 0),
                )
                for column in range(columns):
                    tables.weights[at + column] = values[row + column * inner]
                at += padded(columns)
        if logarithmic:
            scales[first + t] = from_logs(tables, first + t, length)
        else:
            scales[first + t] = from_weights(tables, first + t, length) * LOG_2


@kernel
def begin(variables: Variables, blocks: Blocks, first: int, last: int) -> None:
    """Give each of these variables weight 1 for each state that it may have."""
    numbers = zeros(LANES)
    for lane in range(LANES):
        numbers = with_lane(numbers, lane, lane)
    for v in range(max(first, 0), last):
        state, size, at = variables.states[v], np.int64(variables.sizes[v]), start_of(blocks, v)
        for i in range(0, size, LANES):
            store(blocks.weights, at + i, if_less(numbers, size - i, 1.0, 0.0))
        if state != FREE:
            for i in range(0, size, LANES):
                store(blocks.weights, at + i, zeros(LANES))
            blocks.weights[at + state] = 1.0


@kernel
def multiply_rows(
    variables: Variables,
    blocks: Blocks,
    spare: int,
    first: int,
    last: int,
    ids: ReadInts,
    values: ReadFloats,
    shared: bool,
    logarithmic: bool,
) -> float:
    """Multiply each of `ids` in range(first, last) by its row of `values`. Return the log of what was taken out."""
    bits, nats, end, row = 0.0, 0.0, 0, spare + MESSAGE
    for each in ids:
        v = np.uint32(each)
        size, start, wide = np.int64(variables.sizes[v]), 0 if shared else end, blocks.wide[v]
        end = start + size
        if not first <= v < last:
            continue
        # The last vector also reads some of the next row, which then meets only padding.
        plain = not (logarithmic or wide) and start + padded(size) <= values.size
        if (
            plain and size <= LANES and are_plain(load(values, start, LANES))
        ):  # With a constant, no loop is left.
            if not multiply_plain(blocks.weights, start_of(blocks, v), LANES, values, start):
                bits += rescale(blocks, np.int64(v), size)
            continue
        for i in range(0, size if plain else 0, LANES):
            plain &= are_plain(load(values, start + i, LANES))
        if plain:
            if not multiply_plain(blocks.weights, start_of(blocks, v), size, values, start):
                bits += rescale(blocks, np.int64(v), size)
            continue
        at = start_of(blocks, row)
        store(blocks.weights, at + padded(size) - LANES, zeros(LANES) - (np.inf if logarithmic else 0))
        for i in range(size):
            blocks.weights[at + i] = values[start + i]
        if logarithmic:
            nats += from_logs(blocks, row, size)
        else:
            bits += from_weights(blocks, row, size)
        bits += multiply(blocks, np.int64(v), size, row)
    return nats + bits * LOG_2


@helper
def _join_children(
    forest: Forest, variables: Variables, blocks: Blocks, joint: int, factor: int, parent: int
) -> tuple[int, float]:
    """Store the outer product of a factor's children. Return its size, and n where it was divided by 2**n."""
    first, size = start_of(blocks, joint), 1
    blocks.weights[first], blocks.exponents[first] = 1.0, 0.0
    start, end = scope_of(forest, factor)
    for i in range(end - 1, start - 1, -1):
        child = np.int64(forest.scopes[i])
        if child != parent:
            for state in range(variables.sizes[child] - 1, -1, -1):
                weight, exponent = read_entry(blocks, start_of(blocks, child) + state, blocks.wide[child])
                for at in range(first, first + size):
                    blocks.weights[at + state * size] = blocks.weights[at] * weight
                    blocks.exponents[at + state * size] = blocks.exponents[at] + exponent
            size *= variables.sizes[child]
    for at in range(first + size, first + padded(size)):
        blocks.weights[at] = blocks.exponents[at] = 0.0
    blocks.wide[joint] = True
    return size, rescale(blocks, joint, size)


@inlined
def _read_step(
    forest: Forest, variables: Variables, blocks: Blocks, spare: int, step: int
) -> tuple[int, int, int, int, float]:
    """Return a step's factor and parent, the block of its children, and what `_join_children` does."""
    factor, parent, child = read_step(forest, step)
    if child == SEVERAL:
        rows, bits = _join_children(forest, variables, blocks, spare + JOINT, factor, parent)
        return factor, parent, np.int64(np.uint32(spare + JOINT)), rows, bits
    return factor, parent, child, np.int64(variables.sizes[child]), 0.0


@inlined
def _combine(a: Any, b: Any, maximise: bool) -> Any:
    return larger(a, b) if maximise else a + b


@inlined
def _ratios(probabilities: Any, message: Any) -> Any:
    """Where a message is zero, so is the probability."""
    return probabilities * (_HEADROOM / larger(message, 2.0**-700))


def _plain_columns(lanes: int) -> Callable[..., bool]:
    @inlined
    def four_rows(weights: Floats, child: int, table: Floats, at: int, stride: int, maximise: bool) -> Any:
        a = load(table, at, lanes) * weights[np.uint64(child)]
        b = load(table, at + stride, lanes) * weights[np.uint64(child + 1)]
        c = load(table, at + 2 * stride, lanes) * weights[np.uint64(child + 2)]
        d = load(table, at + 3 * stride, lanes) * weights[np.uint64(child + 3)]
        return _combine(_combine(a, b, maximise), _combine(c, d, maximise), maximise)

    @inlined
    def columns(
        weights: Floats,
        child: int,
        rows: int,
        table: Floats,
        at: int,
        stride: int,
        parent: int,
        out: int,
        use: int,
    ) -> bool:
        message, row = four_rows(weights, child, table, at, stride, use == _MAXIMISE), LANES
        while row < rows:
            more = four_rows(weights, child + row, table, at + row * stride, stride, use == _MAXIMISE)
            message, row = _combine(message, more, use == _MAXIMISE), row + LANES
        own = load(weights, parent, lanes)
        result = _ratios(own, message) if use == _DIVIDE else own * message
        store(weights, out, result)
        return are_plain(result)

    return columns


_few_columns, _many_columns = _plain_columns(LANES), _plain_columns(3 * LANES)


@inlined
def _plain_message(
    weights: Floats,
    child: int,
    rows: int,
    table: Floats,
    at: int,
    stride: int,
    parent: int,
    out: int,
    use: int,
) -> bool:
    """Store at `out` the parent's weights times the message, or over it. Return whether they are plain.

    message[j] is the sum or maximum over rows i of child[i] * table[i, j]. Rows past the last meet only padding.
    """
    if stride == LANES and rows <= LANES:  # With constants, no loop is left.
        return _few_columns(weights, child, LANES, table, at, LANES, parent, out, use)
    plain, i = True, 0
    while i < stride:
        if i + 3 * LANES <= stride:
            plain &= _many_columns(weights, child, rows, table, at + i, stride, parent + i, out + i, use)
            i += 3 * LANES
        else:
            plain &= _few_columns(weights, child, rows, table, at + i, stride, parent + i, out + i, use)
            i += LANES
    return plain


@inlined
def _wide_terms(blocks: Blocks, child: int, row: int, tables: Blocks, table: int, at: int) -> tuple[Any, Any]:
    weight, exponent = read_entry(blocks, start_of(blocks, child) + row, blocks.wide[child])
    weights, exponents = read_lanes(tables, start_of(tables, table) + at, tables.wide[table])
    return weights * weight, exponents + exponent


@helper
def _wide_message(
    blocks: Blocks, child: int, rows: int, tables: Blocks, table: int, stride: int, out: int, maximise: bool
) -> None:
    for i in range(0, stride, LANES):
        total, top = _wide_terms(blocks, child, 0, tables, table, i)
        for row in range(1, rows):
            terms, exponents = _wide_terms(blocks, child, row, tables, table, row * stride + i)
            before, top = top, larger(top, exponents)
            total = _combine(
                total * power_of_two(before - top), terms * power_of_two(exponents - top), maximise
            )
        store(blocks.weights, start_of(blocks, out) + i, total)
        store(blocks.exponents, start_of(blocks, out) + i, top)
    blocks.wide[out] = True


@kernel
def collect(
    forest: Forest,
    variables: Variables,
    blocks: Blocks,
    tables: Blocks,
    table_of: Offsets,
    spare: int,
    step: int,
    end: int,
    budget: int,
    maximise: bool,
) -> tuple[int, float]:
    """Multiply each step's message into its parent. Also return the log of what was taken out."""
    bits = 0.0
    while step < end and budget > 0:
        factor, parent, child, rows, joined = _read_step(forest, variables, blocks, spare, step)
        stride, table = padded(variables.sizes[parent]), np.int64(table_of[factor])
        if blocks.wide[child] | blocks.wide[parent] | tables.wide[table]:
            _wide_message(blocks, child, rows, tables, table, stride, spare + MESSAGE, maximise)
            bits += multiply(blocks, parent, stride, spare + MESSAGE)
        else:
            weights, below, above = blocks.weights, start_of(blocks, child), start_of(blocks, parent)
            entries, at = tables.weights, start_of(tables, table)
            if maximise:
                plain = _plain_message(weights, below, rows, entries, at, stride, above, above, _MAXIMISE)
            else:
                plain = _plain_message(weights, below, rows, entries, at, stride, above, above, _SUM)
            if not plain:
                bits += rescale(blocks, parent, stride)
        step, budget, bits = step + 1, budget - rows * stride - STEP_WORK, bits + joined
    return step, bits * LOG_2


@inlined
def _normalise(weights: Floats, first: int, size: int, mass: float) -> None:
    for i in range(0, size, LANES):
        store(weights, first + i, load(weights, first + i, LANES) / mass + 0.0)  # Never -0.0.


@inlined
def _lane_sums(a: Any, b: Any, c: Any, d: Any) -> Any:
    sums = with_lane(with_lane(a, lane_sum(a), 0), lane_sum(b), 1)
    return with_lane(with_lane(sums, lane_sum(c), 2), lane_sum(d), 3)


@helper
def _wide_belief(
    blocks: Blocks, child: int, rows: int, tables: Blocks, table: int, stride: int, parent: int, message: int
) -> None:
    _wide_message(blocks, child, rows, tables, table, stride, message, False)
    mass, first = 0.0, start_of(blocks, message)
    for i in range(0, stride, LANES):
        own = load(blocks.weights, start_of(blocks, parent) + i, LANES)
        store(blocks.weights, first + i, _ratios(own, load(blocks.weights, first + i, LANES)))
    for row in range(rows):
        total = zeros(LANES)
        for i in range(0, stride, LANES):
            terms, exponents = _wide_terms(blocks, child, row, tables, table, row * stride + i)
            shares = terms * power_of_two(exponents - load(blocks.exponents, first + i, LANES))
            total = total + shares * load(blocks.weights, first + i, LANES)
        blocks.weights[start_of(blocks, child) + row] = lane_sum(total)
        mass += lane_sum(total)
    _normalise(blocks.weights, start_of(blocks, child), rows, mass)


@inlined
def _plain_belief(
    weights: Floats, child: int, rows: int, table: Floats, at: int, stride: int, parent: int, ratios: int
) -> None:
    _plain_message(weights, child, rows, table, at, stride, parent, ratios, _DIVIDE)
    mass = zeros(LANES)
    for row in range(0, rows, LANES):
        first = at + row * stride
        a = b = c = d = zeros(LANES)
        for i in range(0, stride, LANES):
            ratio = load(weights, ratios + i, LANES)
            a = load(table, first + i, LANES) * ratio + a
            b = load(table, first + stride + i, LANES) * ratio + b
            c = load(table, first + 2 * stride + i, LANES) * ratio + c
            d = load(table, first + 3 * stride + i, LANES) * ratio + d
        belief = load(weights, child + row, LANES) * _lane_sums(a, b, c, d)
        store(weights, child + row, belief)
        mass = mass + belief
    _normalise(weights, child, rows, lane_sum(mass))


@helper
def _marginalise(
    forest: Forest, variables: Variables, blocks: Blocks, joint: int, size: int, factor: int, parent: int
) -> None:
    """Give each of a factor's children its marginal of their joint belief, which this uses up."""
    weights, first = blocks.weights, start_of(blocks, joint)
    for i in range(*scope_of(forest, factor)):
        child = np.int64(forest.scopes[i])
        if child != parent:
            size //= variables.sizes[child]
            start, mass = start_of(blocks, child), 0.0
            for state in range(variables.sizes[child]):
                total = 0.0
                for at in range(first, first + size):
                    total += weights[at + state * size]
                    weights[at] += weights[at + state * size] if state else 0.0
                weights[start + state], mass = total, mass + total
            for at in range(start, start + variables.sizes[child]):
                weights[at] /= mass


@kernel
def distribute(
    forest: Forest,
    variables: Variables,
    blocks: Blocks,
    tables: Blocks,
    table_of: Offsets,
    spare: int,
    step: int,
    end: int,
    budget: int,
) -> int:
    """From a step back to just after `end`: p(i) = child[i] * sum over j of table[i, j] * p(j) / message[j].

    That takes p(j) through a conditional distribution, so a probability that underflows can never matter later.
    """
    weights, ratios = blocks.weights, start_of(blocks, spare + MESSAGE)
    while step > end and budget > 0:
        factor, parent, child, rows, _ = _read_step(forest, variables, blocks, spare, step)
        stride, table = padded(variables.sizes[parent]), np.int64(table_of[factor])
        below, above, at = start_of(blocks, child), start_of(blocks, parent), start_of(tables, table)
        if blocks.wide[child] | tables.wide[table]:
            _wide_belief(blocks, child, rows, tables, table, stride, parent, spare + MESSAGE)
        elif stride == LANES and rows <= LANES:
            _plain_belief(weights, below, LANES, tables.weights, at, LANES, above, ratios)
        else:
            _plain_belief(weights, below, rows, tables.weights, at, stride, above, ratios)
        if child == spare + JOINT:
            _marginalise(forest, variables, blocks, child, rows, factor, parent)
        step, budget = step - 1, budget - 2 * rows * stride - STEP_WORK
    return step


@helper
def _wide_choice(
    blocks: Blocks, child: int, rows: int, tables: Blocks, table: int, stride: int, at: int
) -> int:
    choice, best, top = 0, 0.0, NOTHING
    for row in range(rows):
        a, a_exponent = read_entry(blocks, start_of(blocks, child) + row, blocks.wide[child])
        b, b_exponent = read_entry(tables, at + row * stride, tables.wide[table])
        weight, exponent = split(a * b, a_exponent + b_exponent)
        if exponent > top or (exponent == top and weight > best):
            choice, best, top = row, weight, exponent
    return choice


@inlined
def _plain_choice(weights: Floats, child: int, rows: int, table: Floats, at: int, stride: int) -> int:
    choice = best = 0.0
    for row in range(rows):
        weight = weights[np.uint64(child + row)] * table[np.uint64(at + row * stride)]
        choice, best = if_less(best, weight, row, choice), larger(best, weight)
    return int(choice)


@kernel
def backtrack(
    forest: Forest,
    variables: Variables,
    blocks: Blocks,
    tables: Blocks,
    table_of: Offsets,
    spare: int,
    step: int,
    end: int,
    budget: int,
) -> int:
    """From a step back to just after `end`, give the children the first i with the best child[i] * table[i, j]."""
    while step > end and budget > 0:
        factor, parent, child, rows, _ = _read_step(forest, variables, blocks, spare, step)
        stride, table = padded(variables.sizes[parent]), np.int64(table_of[factor])
        below, at = start_of(blocks, child), start_of(tables, table) + variables.states[parent]
        if blocks.wide[child] | tables.wide[table]:
            choice = _wide_choice(blocks, child, rows, tables, table, stride, at)
        elif rows <= LANES:
            choice = _plain_choice(blocks.weights, below, LANES, tables.weights, at, stride)
        else:
            choice = _plain_choice(blocks.weights, below, rows, tables.weights, at, stride)
        if child == spare + JOINT:
            first, last = scope_of(forest, factor)
            for i in range(last - 1, first - 1, -1):
                if forest.scopes[i] != parent:
                    choice, variables.states[forest.scopes[i]] = divmod(
                        choice, variables.sizes[forest.scopes[i]]
                    )
        else:
            variables.states[child] = choice
        step, budget = step - 1, budget - rows - STEP_WORK
    return step


@kernel
def remove_padding(variables: Variables, blocks: Blocks, first: int, last: int, at: int) -> int:
    """Move these variables' weights to follow each other from `at`, and return where they end."""
    for v in range(first, last):
        for i in range(start_of(blocks, v), start_of(blocks, v) + variables.sizes[v]):
            blocks.weights[np.uint64(at)], at = blocks.weights[np.uint64(i)], at + 1
    return at
