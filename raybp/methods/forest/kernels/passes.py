"""Sum-product and max-sum on a forest.

The only state is a block for each variable. After `collect` it holds the product of all below that variable,
and after `distribute` its marginal. A table has a row for each joint state of its factor's children, and a
column for each state of the parent. One that only a single factor has is read from the model as it is needed.
The passes do about `budget` table entries, and return how far they came.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raybp._numba.addresses import floats_at
from raybp._numba.compiling import helper, inlined, kernel
from raybp._numba.vectors import if_less, lane_max, lane_sum, larger, load, store, zeros
from raybp.arrays import Floats, Longs
from raybp.methods.forest.kernels.blocks import (
    LANES,
    LOG_2,
    NOTHING,
    Blocks,
    are_plain,
    combine,
    gather,
    lane_numbers,
    lane_sums,
    multiply,
    multiply_plain,
    padded,
    power_of_two,
    ratios_of,
    read_entry,
    read_lanes,
    rescale,
    split,
    start_of,
)
from raybp.methods.forest.kernels.inputs import (
    FREE,
    JOINT,
    MESSAGE,
    SOURCE,
    STEP,
    TABLE,
    Tables,
    Variables,
    is_row,
    read_factor,
    write_ones,
)
from raybp.methods.forest.kernels.order import SEVERAL, Forest, read_step, scope_of
from raybp.methods.forest.kernels.small import backtrack_small, collect_small, distribute_small

STEP_WORK = 32  # What a step costs beyond its table's entries.

_SUM, _MAXIMISE, _DIVIDE = range(3)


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
def _children(
    forest: Forest, variables: Variables, blocks: Blocks, spare: int, factor: int, parent: int, child: int
) -> tuple[int, int, float]:
    """Return the block of a step's children, and what `_join_children` does."""
    if child == SEVERAL:
        rows, bits = _join_children(forest, variables, blocks, spare + JOINT, factor, parent)
        return np.int64(np.uint32(spare + JOINT)), rows, bits
    return child, np.int64(variables.sizes[child]), 0.0


@inlined
def _table(blocks: Blocks, tables: Tables, spare: int, factor: int) -> tuple[int, float]:
    """Return the block that has a factor's table, and the log of what reading it took out."""
    number = np.int64(tables.numbers[factor])
    if tables.sources[SOURCE * number + STEP]:
        return np.int64(np.uint32(spare + TABLE)), read_factor(blocks, spare + TABLE, tables, number, factor)
    return np.int64(np.uint32(tables.first + number)), 0.0


def _plain_columns(lanes: int) -> Callable[..., bool]:
    @inlined
    def four_rows(weights: Floats, child: int, at: int, stride: int, maximise: bool) -> Any:
        a = load(weights, at, lanes) * weights[np.uint64(child)]
        b = load(weights, at + stride, lanes) * weights[np.uint64(child + 1)]
        c = load(weights, at + 2 * stride, lanes) * weights[np.uint64(child + 2)]
        d = load(weights, at + 3 * stride, lanes) * weights[np.uint64(child + 3)]
        return combine(combine(a, b, maximise), combine(c, d, maximise), maximise)

    @inlined
    def columns(
        weights: Floats,
        child: int,
        rows: int,
        at: int,
        stride: int,
        parent: int,
        out: int,
        use: int,
    ) -> bool:
        message, row = four_rows(weights, child, at, stride, use == _MAXIMISE), LANES
        while row < rows:
            more = four_rows(weights, child + row, at + row * stride, stride, use == _MAXIMISE)
            message, row = combine(message, more, use == _MAXIMISE), row + LANES
        own = load(weights, parent, lanes)
        result = ratios_of(own, message) if use == _DIVIDE else own * message
        store(weights, out, result)
        return are_plain(result)

    return columns


_few_columns, _many_columns = _plain_columns(LANES), _plain_columns(2 * LANES)


@inlined
def _plain_message(
    weights: Floats,
    child: int,
    rows: int,
    at: int,
    stride: int,
    parent: int,
    out: int,
    use: int,
) -> bool:
    """Store at `out` the parent's weights times the message, or over it. Return whether they are plain.

    message[j] is the sum or maximum over rows i of child[i] * table[i, j]. Rows past the last meet only padding.
    """
    plain, i = True, 0
    while i < stride:
        if i + 2 * LANES <= stride:
            plain &= _many_columns(weights, child, rows, at + i, stride, parent + i, out + i, use)
            i += 2 * LANES
        else:
            plain &= _few_columns(weights, child, rows, at + i, stride, parent + i, out + i, use)
            i += LANES
    return plain


@inlined
def _wide_terms(blocks: Blocks, child: int, row: int, table: int, at: int) -> tuple[Any, Any]:
    weight, exponent = read_entry(blocks, start_of(blocks, child) + row, blocks.wide[child])
    weights, exponents = read_lanes(blocks, at, blocks.wide[table])
    return weights * weight, exponents + exponent


@helper
def _wide_message(
    blocks: Blocks, child: int, rows: int, table: int, at: int, stride: int, out: int, maximise: bool
) -> None:
    for i in range(0, stride, LANES):
        total, top = _wide_terms(blocks, child, 0, table, at + i)
        for row in range(1, rows):
            terms, exponents = _wide_terms(blocks, child, row, table, at + row * stride + i)
            before, top = top, larger(top, exponents)
            total = combine(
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
    tables: Tables,
    spare: int,
    step: int,
    end: int,
    budget: int,
    maximise: bool,
) -> tuple[int, float]:
    """Multiply each step's message into its parent. Also return the log of what was taken out."""
    bits, nats, weights = 0.0, 0.0, blocks.weights
    while step < end and budget > 0:
        factor, parent, only = read_step(forest, step)
        if variables.sizes[parent] <= LANES:
            last = min(end, step + budget // STEP_WORK + 1)
            reached, taken = collect_small(forest, variables, blocks, tables, step, last, maximise)
            if reached != step:
                step, budget, bits = reached, budget - (reached - step) * STEP_WORK, bits + taken
                continue
        child, rows, joined = _children(forest, variables, blocks, spare, factor, parent, only)
        table, scale = _table(blocks, tables, spare, factor)
        stride, at, above = padded(variables.sizes[parent]), start_of(blocks, table), start_of(blocks, parent)
        step, budget, bits, nats = step + 1, budget - rows * stride - STEP_WORK, bits + joined, nats + scale
        one_row = only != SEVERAL and is_row(variables, child)
        if one_row:
            at, child, rows = at + variables.states[child] * stride, np.int64(np.uint32(tables.unit)), 1
        if blocks.wide[child] | blocks.wide[parent] | blocks.wide[table]:
            _wide_message(blocks, child, rows, table, at, stride, spare + MESSAGE, maximise)
            bits += multiply(blocks, parent, stride, spare + MESSAGE)
            continue
        below = start_of(blocks, child)
        if one_row:
            plain = multiply_plain(weights, above, stride, at)
        elif maximise:
            plain = _plain_message(weights, below, rows, at, stride, above, above, _MAXIMISE)
        else:
            plain = _plain_message(weights, below, rows, at, stride, above, above, _SUM)
        if not plain:
            bits += rescale(blocks, parent, stride)
    return step, nats + bits * LOG_2


@inlined
def _normalise(weights: Floats, first: int, size: int, mass: float) -> None:
    for i in range(0, size, LANES):
        store(weights, first + i, load(weights, first + i, LANES) / mass + 0.0)  # Never -0.0.


@helper
def _wide_belief(
    blocks: Blocks, child: int, rows: int, table: int, stride: int, parent: int, message: int, joint: int
) -> None:
    """Unless `joint` is 0, that block gets the factor's belief, laid out as its table."""
    at = start_of(blocks, table)
    _wide_message(blocks, child, rows, table, at, stride, message, False)
    mass, first = 0.0, start_of(blocks, message)
    for i in range(0, stride, LANES):
        own = load(blocks.weights, start_of(blocks, parent) + i, LANES)
        store(blocks.weights, first + i, ratios_of(own, load(blocks.weights, first + i, LANES)))
    for row in range(rows):
        total = zeros(LANES)
        for i in range(0, stride, LANES):
            terms, exponents = _wide_terms(blocks, child, row, table, at + row * stride + i)
            shares = terms * power_of_two(exponents - load(blocks.exponents, first + i, LANES))
            belief = shares * load(blocks.weights, first + i, LANES)
            total = total + belief
            if joint:
                store(blocks.weights, start_of(blocks, joint) + row * stride + i, belief)
        blocks.weights[start_of(blocks, child) + row] = lane_sum(total)
        mass += lane_sum(total)
    _normalise(blocks.weights, start_of(blocks, child), rows, mass)
    if joint:
        _normalise(blocks.weights, start_of(blocks, joint), rows * stride, mass)


@helper
def _write_belief(
    forest: Forest,
    variables: Variables,
    weights: Floats,
    at: int,
    factor: int,
    rows: int,
    columns: int,
    address: int,
) -> None:
    """Copy a factor's belief to an address, with its axes in the order of its scope."""
    (start, end), out, inner = scope_of(forest, factor), floats_at(address), 1
    for i in range(start + forest.axes[factor] + 1, end):
        inner *= rows if factor < forest.pairs else variables.sizes[forest.scopes[i]]
    for row in range(rows):
        first = row // inner * inner * columns + row % inner
        for column in range(columns):
            out[first + column * inner] = weights[at + row * padded(columns) + column]


@inlined
def _plain_belief(
    weights: Floats, child: int, rows: int, at: int, stride: int, parent: int, ratios: int
) -> None:
    _plain_message(weights, child, rows, at, stride, parent, ratios, _DIVIDE)
    mass = zeros(LANES)
    for row in range(0, rows, LANES):
        first = at + row * stride
        a = b = c = d = zeros(LANES)
        for i in range(0, stride, LANES):
            ratio = load(weights, ratios + i, LANES)
            a = load(weights, first + i, LANES) * ratio + a
            b = load(weights, first + stride + i, LANES) * ratio + b
            c = load(weights, first + 2 * stride + i, LANES) * ratio + c
            d = load(weights, first + 3 * stride + i, LANES) * ratio + d
        belief = load(weights, child + row, LANES) * lane_sums(a, b, c, d)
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
    tables: Tables,
    spare: int,
    step: int,
    end: int,
    budget: int,
    beliefs: Longs,
) -> int:
    """From a step back to just after `end`: p(i) = child[i] * sum over j of table[i, j] * p(j) / message[j].

    That takes p(j) through a conditional distribution, so a probability that underflows can never matter later.
    beliefs: empty, or for each factor the address to write its belief to, which is 0 if it is not wanted.
    """
    weights, ratios = blocks.weights, start_of(blocks, spare + MESSAGE)
    while step > end and budget > 0:
        factor, parent, only = read_step(forest, step)
        if variables.sizes[parent] <= LANES and not beliefs.size:
            last = max(end, step - budget // STEP_WORK - 1)
            reached = distribute_small(forest, variables, blocks, tables, step, last)
            if reached != step:
                step, budget = reached, budget - (step - reached) * STEP_WORK
                continue
        step, budget = step - 1, budget - STEP_WORK
        if only != SEVERAL and is_row(variables, only):
            continue
        child, rows, _ = _children(forest, variables, blocks, spare, factor, parent, only)
        stride, (table, _) = padded(variables.sizes[parent]), _table(blocks, tables, spare, factor)
        below, above, at = start_of(blocks, child), start_of(blocks, parent), start_of(blocks, table)
        joint = spare + TABLE if factor < beliefs.size and beliefs[factor] else 0
        if blocks.wide[child] | blocks.wide[table] | (joint != 0):
            _wide_belief(blocks, child, rows, table, stride, parent, spare + MESSAGE, joint)
            if joint:
                at, columns = start_of(blocks, joint), np.int64(variables.sizes[parent])
                _write_belief(forest, variables, weights, at, factor, rows, columns, beliefs[factor])
        else:
            _plain_belief(weights, below, rows, at, stride, above, ratios)
        if only == SEVERAL:
            _marginalise(forest, variables, blocks, child, rows, factor, parent)
        budget -= 2 * rows * stride
    return step


@helper
def _wide_choice(blocks: Blocks, child: int, rows: int, table: int, stride: int, at: int) -> int:
    choice, best, top = 0, 0.0, NOTHING
    for row in range(rows):
        a, a_exponent = read_entry(blocks, start_of(blocks, child) + row, blocks.wide[child])
        b, b_exponent = read_entry(blocks, at + row * stride, blocks.wide[table])
        weight, exponent = split(a * b, a_exponent + b_exponent)
        if exponent > top or (exponent == top and weight > best):
            choice, best, top = row, weight, exponent
    return choice


@inlined
def _plain_choice(weights: Floats, child: int, rows: int, at: int, stride: int) -> int:
    best, choices, row = (
        load(weights, child, LANES) * gather(weights, at, stride, LANES, 0.0),
        zeros(LANES),
        LANES,
    )
    while row < rows:
        terms = load(weights, child + row, LANES) * gather(weights, at + row * stride, stride, LANES, 0.0)
        choices, best, row = if_less(best, terms, row, choices), larger(best, terms), row + LANES
    return -int(lane_max(if_less(best, lane_max(best), NOTHING, 0.0 - lane_numbers() - choices)))


@kernel
def backtrack(
    forest: Forest,
    variables: Variables,
    blocks: Blocks,
    tables: Tables,
    spare: int,
    step: int,
    end: int,
    budget: int,
) -> int:
    """From a step back to just after `end`, give the children the first i with the best child[i] * table[i, j]."""
    while step > end and budget > 0:
        factor, parent, only = read_step(forest, step)
        if variables.sizes[parent] <= LANES:
            last = max(end, step - budget // STEP_WORK - 1)
            reached = backtrack_small(forest, variables, step, last)
            if reached != step:
                step, budget = reached, budget - (step - reached) * STEP_WORK
                continue
        step, budget = step - 1, budget - STEP_WORK
        if only != SEVERAL and variables.states[only] != FREE:
            continue
        child, rows, _ = _children(forest, variables, blocks, spare, factor, parent, only)
        stride, (table, _) = padded(variables.sizes[parent]), _table(blocks, tables, spare, factor)
        below, at = start_of(blocks, child), start_of(blocks, table) + variables.states[parent]
        if blocks.wide[child] | blocks.wide[table]:
            choice = _wide_choice(blocks, child, rows, table, stride, at)
        else:
            choice = _plain_choice(blocks.weights, below, rows, at, stride)
        if only == SEVERAL:
            first, last = scope_of(forest, factor)
            for i in range(last - 1, first - 1, -1):
                v = forest.scopes[i]
                if v != parent:
                    choice, variables.states[v] = divmod(choice, variables.sizes[v])
        else:
            variables.states[child] = choice
        budget -= rows * stride
    return step


@kernel
def remove_padding(variables: Variables, blocks: Blocks, first: int, last: int, out: Floats, at: int) -> int:
    """Move these variables' weights to follow each other from out[at], and return where they end.

    out: the blocks' own weights, or zeros. An observed leaf, which has had no block, gets its marginal here.
    """
    weights, sizes, states = blocks.weights, variables.sizes, variables.states
    in_place = out.ctypes.data == weights.ctypes.data
    for v in range(np.uint64(first), np.uint64(last)):
        start, size, i = LANES * np.int64(blocks.starts[v]), np.int64(sizes[v]), 0
        if variables.begun[v]:
            while i < size and not (in_place and at == start):
                store(out, at + i, load(weights, start + i, LANES))
                i += LANES
        elif in_place:
            write_ones(out, at, size, states[v], states[v] + 1)
        else:  # Most of its pages then take no memory.
            store(out, at, zeros(LANES))
            out[at + states[v]] = 1.0
        at += size
    return at
