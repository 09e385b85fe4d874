"""Contract two tables of weights into one, as a batch of matrix products; and three, as two such batches.

out[batch, row, column] += the sum over inner of left[batch, row, inner] * right[batch, inner, column]

Each of these four indices stands for a set of axes, whose offsets are listed. A strip of `right` is copied together,
so that a row's sums stay in registers whatever the order of the axes. The clique's product is never stored.
"""

from typing import Any

import numpy as np

from raybp._numba.arithmetic import Offsets, fill
from raybp._numba.compiling import compact_helper, helper, inlined, view
from raybp._numba.vectors import larger, load, store, zeros
from raybp.arrays import Floats, Longs
from raybp.methods.junction_tree.kernels.operands import (
    GROUP,
    Scratch,
    entries_here,
    find_strides,
    list_offsets,
    size_of_axes,
)
from raybp.methods.junction_tree.kernels.tables import Tables

LANES, LONGEST_INNER = 16, 2**8
_QUADS = LANES // 4
_BLOCK_CYCLES = 1.2  # What an entry of the clique costs in blocks, for each operand.


@compact_helper
def _cycles(scratch: Scratch, clique: int, left: int, right: int, out: int) -> float:
    """Return about what the product of operands with these axes costs, or infinity if it does not fit."""
    batches, inner = size_of_axes(scratch, out & left & right), size_of_axes(scratch, clique & ~out)
    rows, columns = size_of_axes(scratch, out & ~right), size_of_axes(scratch, out & right & ~left)
    if 3 * batches + 2 * (rows + columns + inner) > scratch.offsets.size:
        return np.inf
    strips = (columns + LANES - 1) // LANES
    # The output's last axis is mostly the fastest in every table. As a column, it is moved in vectors.
    moving = 0.6 if out & right & ~left > out & ~(right & ~left) else 1.0
    copying, storing = (
        inner * (1.2 * moving * columns + 6 * strips),
        rows * (1.6 * moving * columns + 8 * strips),
    )
    return 300 + batches * (copying + storing + 4.5 * ((rows + 1) // 2) * strips * inner + 20 * strips)


@inlined
def _side_by_side(offsets: Offsets) -> int:
    """Return a mask with a bit for each four offsets that follow each other, and so can be one vector."""
    mask = 0
    for quad in range(_QUADS):
        if 4 * quad + 4 <= offsets.size:
            a, b, c, d = (
                offsets[4 * quad],
                offsets[4 * quad + 1],
                offsets[4 * quad + 2],
                offsets[4 * quad + 3],
            )
            mask |= ((b == a + 1) & (c == a + 2) & (d == a + 3)) << quad
    return mask


@inlined
def _gather(
    strip: Floats, at: int, source: Floats, start: int, offsets: Offsets, vectors: int, scale: float
) -> None:
    for quad in range(_QUADS):
        if vectors >> quad & 1:
            store(strip, at + 4 * quad, scale * load(source, start + offsets[4 * quad], 4))
        elif 4 * quad + 4 <= offsets.size:
            for j in range(4 * quad, 4 * quad + 4):
                strip[np.uint64(at + j)] = scale * source[np.uint64(start + offsets[j])]
        else:
            for j in range(4 * quad, 4 * quad + 3):
                if j < offsets.size:
                    strip[np.uint64(at + j)] = scale * source[np.uint64(start + offsets[j])]


@inlined
def _reduced(before: Any, term: Any, maximise: bool) -> Any:
    return larger(before, term) if maximise else before + term


@inlined
def _scatter(sums: Floats, out: Floats, start: int, offsets: Offsets, vectors: int, maximise: bool) -> None:
    for quad in range(_QUADS):
        if vectors >> quad & 1:
            at = start + offsets[4 * quad]
            store(out, at, _reduced(load(out, at, 4), load(sums, 4 * quad, 4), maximise))
        elif 4 * quad + 4 <= offsets.size:
            for j in range(4 * quad, 4 * quad + 4):
                to = np.uint64(start + offsets[j])
                out[to] = _reduced(out[to], sums[j], maximise)
        else:
            for j in range(4 * quad, 4 * quad + 3):
                if j < offsets.size:
                    to = np.uint64(start + offsets[j])
                    out[to] = _reduced(out[to], sums[j], maximise)


@inlined
def _multiply_strip(
    strip: Floats,
    out: Floats,
    left: Floats,
    rows: tuple[Offsets, Offsets],
    inner: Offsets,
    writes: Offsets,
    maximise: bool,
) -> None:
    """Rows go two at a time, since one has too few sums to keep the multipliers busy."""
    sums, vectors, count = strip[inner.size * LANES :], _side_by_side(writes), rows[0].size
    for row in range(0, count, 2):
        one, other = np.uint64(rows[0][row]), np.uint64(rows[0][min(row + 1, count - 1)])
        upper = lower = zeros(LANES)
        for k in range(inner.size):
            weights = load(strip, k * LANES, LANES)
            upper = _reduced(upper, left[one + inner[k]] * weights, maximise)
            lower = _reduced(lower, left[other + inner[k]] * weights, maximise)
        store(sums, 0, upper)
        store(sums, LANES, lower)
        for i in range(min(2, count - row)):
            _scatter(sums[i * LANES :], out, np.int64(rows[1][row + i]), writes, vectors, maximise)


@helper
def _multiply_matrices(
    strip: Floats,
    out: Floats,
    left: Floats,
    right: Floats,
    rows: tuple[Offsets, Offsets],
    columns: tuple[Offsets, Offsets],
    inner: tuple[Offsets, Offsets],
    scale: float,
    maximise: bool,
) -> None:
    """rows: offsets in `left` and `out`. columns: in `right` and `out`. inner: in `left` and `right`."""
    for first in range(0, columns[0].size, LANES):
        reads, writes = columns[0][first : first + LANES], columns[1][first : first + LANES]
        vectors = _side_by_side(reads)
        for k in range(inner[0].size):
            if reads.size < LANES:
                store(strip, k * LANES, zeros(LANES))  # Stale lanes might be subnormal, and so slow.
            _gather(strip, k * LANES, right, np.int64(inner[1][k]), reads, vectors, scale)
        if maximise:  # As a constant, it leaves no choice inside the loops.
            _multiply_strip(strip, out, left, rows, inner[0], writes, True)
        else:
            _multiply_strip(strip, out, left, rows, inner[0], writes, False)


@inlined
def _least_cycles(scratch: Scratch, clique: int, one: int, other: int, out: int) -> float:
    return min(_cycles(scratch, clique, one, other, out), _cycles(scratch, clique, other, one, out))


@compact_helper
def contract_in_pairs(
    tables: Tables,
    scratch: Scratch,
    axes: int,
    inputs: int,
    slot: int,
    address: int,
    scale: float,
    maximise: bool,
) -> bool:
    """Reduce scale times the product of two or three inputs into one output, unless blocks would be quicker.

    Return whether it was done. slot, address: of the next group, which can hold what the first two of three give.
    """
    used, masks, clique = scratch.used, scratch.masks, (1 << axes) - 1
    for operand in used[: inputs + 1]:
        masks[operand] = find_strides(tables, scratch, np.int64(operand), axes, scratch.strides)
    out, least = np.int64(used[inputs]), _BLOCK_CYCLES * (inputs + 1) * size_of_axes(scratch, clique)
    if inputs == 2:
        if _least_cycles(scratch, clique, masks[used[0]], masks[used[1]], masks[out]) > least:
            return False
        _contract_pair(
            tables, scratch, axes, clique, np.int64(used[0]), np.int64(used[1]), out, scale, maximise
        )
        return True

    last = -1
    for at in range(3):
        one, other, third = masks[used[(at + 1) % 3]], masks[used[(at + 2) % 3]], masks[used[at]]
        kept = (one | other) & (third | masks[out])
        cycles = _least_cycles(scratch, one | other, one, other, kept)
        cycles += _least_cycles(scratch, clique & ~(one | other) | kept, kept, third, masks[out])
        if cycles < least and address + size_of_axes(scratch, kept) <= scratch.groups.size:
            last, least, masks[slot] = at, cycles, kept
    if last < 0:
        return False
    one, other = np.int64(used[(last + 1) % 3]), np.int64(used[(last + 2) % 3])
    scratch.operands[slot], scratch.addresses[slot], both = GROUP, address, masks[one] | masks[other]
    fill(scratch.groups[address : address + size_of_axes(scratch, masks[slot])], 0.0)
    _contract_pair(tables, scratch, axes, both, one, other, slot, scale, maximise)
    rest = clique & ~both | masks[slot]
    _contract_pair(tables, scratch, axes, rest, slot, np.int64(used[last]), out, 1.0, maximise)
    return True


@compact_helper
def _contract_pair(
    tables: Tables,
    scratch: Scratch,
    axes: int,
    clique: int,
    left: int,
    right: int,
    out: int,
    scale: float,
    maximise: bool,
) -> None:
    in_left, in_right, in_out = scratch.masks[left], scratch.masks[right], scratch.masks[out]
    if _cycles(scratch, clique, in_right, in_left, in_out) < _cycles(
        scratch, clique, in_left, in_right, in_out
    ):
        left, right, in_left, in_right = right, left, in_right, in_left
    of_left, of_right, of_out = scratch.strides[:axes], scratch.strides[axes:], scratch.strides[2 * axes :]
    for operand, strides in ((left, of_left), (right, of_right), (out, of_out)):
        find_strides(tables, scratch, operand, axes, strides)

    offsets = scratch.offsets
    batch, row, column = in_out & in_left & in_right, in_out & ~in_right, in_out & in_right & ~in_left
    batches = list_offsets(scratch, batch, axes, of_left, offsets)
    list_offsets(scratch, batch, axes, of_right, offsets[batches:])
    list_offsets(scratch, batch, axes, of_out, offsets[2 * batches :])
    at, rows = _both(scratch, row, axes, of_left, of_out, 3 * batches)
    at, columns = _both(scratch, column, axes, of_right, of_out, at)
    at, inner = _both(scratch, clique & ~in_out, axes, of_left, of_right, at)
    lefts, rights = entries_here(tables, scratch, left), entries_here(tables, scratch, right)
    outs = entries_here(tables, scratch, out)
    for i in range(batches):
        here = outs[offsets[2 * batches + i] :], lefts[offsets[i] :], rights[offsets[batches + i] :]
        for k in range(0, inner[0].size, LONGEST_INNER):  # A strip must fit the scratch.
            some = inner[0][k : k + LONGEST_INNER], inner[1][k : k + LONGEST_INNER]
            _multiply_matrices(scratch.blocks, *here, rows, columns, some, scale, maximise)


@view
def _both(
    scratch: Scratch, mask: int, axes: int, first: Longs, second: Longs, at: int
) -> tuple[int, tuple[Offsets, Offsets]]:
    """List the offsets of some axes under two operands' strides, from `at`. Return where they end, and both."""
    count = list_offsets(scratch, mask, axes, first, scratch.offsets[at:])
    list_offsets(scratch, mask, axes, second, scratch.offsets[at + count :])
    return at + 2 * count, (scratch.offsets[at : at + count], scratch.offsets[at + count : at + 2 * count])
