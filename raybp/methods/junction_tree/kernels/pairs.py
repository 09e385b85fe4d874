"""Contract two tables of weights into one, as a batch of matrix products; and three, as two such batches.

out[batch, row, column] += the sum over inner of left[batch, row, inner] * right[batch, inner, column]

Each of these four indices stands for a set of axes, whose offsets are listed. A strip of `right` is copied together,
so that a row's sums stay in registers whatever the order of the axes. The clique's product is never stored.
"""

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

LANES, LONGEST_INNER = 16, 2**10
_BLOCK_CYCLES = 1.2  # What an entry of the clique costs in blocks, for each operand.


@compact_helper
def _cycles(scratch: Scratch, clique: int, left: int, right: int, out: int) -> float:
    """Return about what the product of operands with these axes costs, or infinity if it does not fit."""
    batches, inner = size_of_axes(scratch, out & left & right), size_of_axes(scratch, clique & ~out)
    rows, columns = size_of_axes(scratch, out & ~right), size_of_axes(scratch, out & right & ~left)
    if inner > LONGEST_INNER or 3 * batches + 2 * (rows + columns + inner) > scratch.offsets.size:
        return np.inf
    strips = (columns + LANES - 1) // LANES
    copying, storing = inner * (1.2 * columns + 6 * strips), rows * (1.6 * columns + 12 * strips)
    return 300 + batches * (copying + storing + 3.0 * rows * strips * inner + 20)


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
    sums = strip[inner[0].size * LANES :]
    for first in range(0, columns[0].size, LANES):
        reads, writes = columns[0][first : first + LANES], columns[1][first : first + LANES]
        for k in range(inner[0].size):
            store(strip, k * LANES, zeros(LANES))  # Stale lanes might be subnormal, and so slow.
            start, copy = np.uint64(inner[1][k]), np.uint64(k * LANES)
            for j in range(reads.size):
                strip[copy + np.uint64(j)] = scale * right[start + reads[j]]
        for row in range(rows[0].size):
            total, start = zeros(LANES), np.uint64(rows[0][row])
            if maximise:
                for k in range(inner[0].size):
                    total = larger(total, left[start + inner[0][k]] * load(strip, k * LANES, LANES))
            else:
                for k in range(inner[0].size):
                    total = total + left[start + inner[0][k]] * load(strip, k * LANES, LANES)
            store(sums, 0, total)
            start = np.uint64(rows[1][row])
            if maximise:
                for j in range(writes.size):
                    out[start + writes[j]] = larger(out[start + writes[j]], sums[j])
            elif writes.size == LANES:  # With a constant count, this loop is unrolled.
                for j in range(LANES):
                    out[start + writes[j]] += sums[j]
            else:
                for j in range(writes.size):
                    out[start + writes[j]] += sums[j]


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
        _multiply_matrices(scratch.blocks, *here, rows, columns, inner, scale, maximise)


@view
def _both(
    scratch: Scratch, mask: int, axes: int, first: Longs, second: Longs, at: int
) -> tuple[int, tuple[Offsets, Offsets]]:
    """List the offsets of some axes under two operands' strides, from `at`. Return where they end, and both."""
    count = list_offsets(scratch, mask, axes, first, scratch.offsets[at:])
    list_offsets(scratch, mask, axes, second, scratch.offsets[at + count :])
    return at + 2 * count, (scratch.offsets[at : at + count], scratch.offsets[at + count : at + 2 * count])
