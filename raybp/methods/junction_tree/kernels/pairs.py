"""Contract two tables of weights into one, as a batch of matrix products.

out[batch, row, column] += the sum over inner of left[batch, row, inner] * right[batch, inner, column]

Each of these four indices stands for a set of axes, whose offsets are listed. A strip of `right` is copied together,
so that a row's sums stay in registers whatever the order of the axes. The clique's product is never stored.
"""

import numpy as np

from raybp._numba.arithmetic import Offsets
from raybp._numba.compiling import compact_helper, helper, inlined, view
from raybp._numba.vectors import larger, load, store, zeros
from raybp.arrays import Floats, Longs
from raybp.methods.junction_tree.kernels.operands import (
    Scratch,
    entries_here,
    find_strides,
    list_offsets,
    size_of_axes,
)
from raybp.methods.junction_tree.kernels.tables import Tables

LANES, LONGEST_INNER = 16, 2**10
_BLOCK_CYCLES = 3.5  # What an entry of the clique costs in blocks.


@inlined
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


@compact_helper
def contract_pair(
    tables: Tables, scratch: Scratch, axes: int, size: int, scale: float, maximise: bool
) -> bool:
    """Reduce scale times the product of used[0] and used[1] into used[2], unless blocks would be quicker.

    Return whether it was done.
    """
    left, right, out = np.int64(scratch.used[0]), np.int64(scratch.used[1]), np.int64(scratch.used[2])
    of_left, of_right, of_out = scratch.strides[:axes], scratch.strides[axes:], scratch.strides[2 * axes :]
    in_left = find_strides(tables, scratch, left, axes, of_left)
    in_right = find_strides(tables, scratch, right, axes, of_right)
    in_out, clique = find_strides(tables, scratch, out, axes, of_out), (1 << axes) - 1
    cycles = _cycles(scratch, clique, in_left, in_right, in_out)
    swapped = _cycles(scratch, clique, in_right, in_left, in_out)
    if min(cycles, swapped) > _BLOCK_CYCLES * size:
        return False
    if swapped < cycles:
        left, right, in_left, in_right, of_left, of_right = right, left, in_right, in_left, of_right, of_left

    offsets, at = scratch.offsets, 0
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
    return True


@view
def _both(
    scratch: Scratch, mask: int, axes: int, first: Longs, second: Longs, at: int
) -> tuple[int, tuple[Offsets, Offsets]]:
    """List the offsets of some axes under two operands' strides, from `at`. Return where they end, and both."""
    count = list_offsets(scratch, mask, axes, first, scratch.offsets[at:])
    list_offsets(scratch, mask, axes, second, scratch.offsets[at + count :])
    return at + 2 * count, (scratch.offsets[at : at + count], scratch.offsets[at + count : at + 2 * count])
