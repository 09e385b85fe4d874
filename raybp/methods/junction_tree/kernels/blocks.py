"""Contract any number of operands, in weights or in logs, a block at a time.

The clique's last variables form a block that fits the cache, and an odometer runs over the others. A
table's level is the fastest digit it depends on. Partial products and partial sums are kept by level,
so a table is touched only when its entries change. Operands go by their positions in `used`.
"""

import numpy as np

from raybp._numba.arithmetic import Offsets, fill, largest_weight, log_add, total
from raybp._numba.compiling import helper, inlined
from raybp.arrays import Floats
from raybp.methods.junction_tree.kernels.operands import (
    Scratch,
    entries_here,
    find_strides,
    is_in_logs,
    list_offsets,
)
from raybp.methods.junction_tree.kernels.tables import Tables

BLOCK = 1024
_SHORTEST_VECTOR_RUN = 16


@helper
def multiply(out: Floats, source: Floats, entries: Floats, offsets: Offsets, run: int) -> None:
    if run == 1:
        for i in range(out.size):
            out[i] = source[i] * entries[offsets[i]]
        return
    length = abs(run)
    for r in range(out.size // length):
        to, by = out[r * length : (r + 1) * length], entries[offsets[r] :]
        weight = by[0]
        # The vectoriser gives up on arrays that overlap, so working in place is a loop of its own.
        if out.ctypes.data == source.ctypes.data:
            for i in range(length):
                to[i] *= by[i] if run > 0 else weight
        else:
            before = source[r * length :]
            for i in range(length):
                to[i] = before[i] * (by[i] if run > 0 else weight)


@helper
def add_logs(out: Floats, errors: Floats, entries: Floats, offsets: Offsets, are_logs: bool) -> None:
    """Rounding errors are carried, since thousands of large logs may nearly cancel."""
    for i in range(out.size):
        before, term = out[i], entries[offsets[i]] if are_logs else np.log(entries[offsets[i]])
        out[i] = before + term
        if out[i] > -np.inf:
            errors[i] += (min(before, term) - out[i]) + max(before, term)


@helper
def marginalise(
    entries: Floats, block: Floats, offsets: Offsets, run: int, maximise: bool, logarithmic: bool
) -> None:
    """entries[offsets[i]] += block[i], or takes the maximum: sum out the variables that the entries lack."""
    if run == 1:
        if maximise:
            for i in range(block.size):
                entries[offsets[i]] = max(entries[offsets[i]], block[i])
        elif logarithmic:
            for i in range(block.size):
                entries[offsets[i]] = log_add(entries[offsets[i]], block[i])
        else:
            for i in range(block.size):
                entries[offsets[i]] += block[i]
        return
    length = abs(run)
    for r in range(block.size // length):
        source, to = block[r * length : (r + 1) * length], entries[offsets[r] :]
        if run > 0:
            _accumulate(to, source, maximise, False)
        elif maximise:
            to[0] = max(to[0], largest_weight(source))
        else:
            to[0] += total(source)


@inlined
def _accumulate(out: Floats, block: Floats, maximise: bool, logarithmic: bool) -> None:
    if maximise:
        for i in range(block.size):
            out[i] = max(out[i], block[i])
    elif logarithmic:
        for i in range(block.size):
            out[i] = log_add(out[i], block[i])
    else:
        for i in range(block.size):
            out[i] += block[i]


@inlined
def _split_axes(scratch: Scratch, axes: int, operands: int) -> tuple[int, int]:
    """Return how many axes lie outside a block, and its size."""
    outer, size = axes, 1
    while outer > 0:
        grown = size * scratch.lengths[outer - 1]
        if (size > 1 and grown > BLOCK) or grown * operands > scratch.offsets.size:
            break
        outer, size = outer - 1, grown
    return outer, size


@inlined
def _map_operand(
    tables: Tables, scratch: Scratch, operand: int, axes: int, outer: int, size: int, use_runs: bool
) -> None:
    """Find an operand's level, and where each run of a block lies in it."""
    strides, level = scratch.strides, outer
    find_strides(tables, scratch, np.int64(scratch.used[operand]), axes, strides)
    while level and not strides[level - 1]:
        level -= 1
    scratch.levels[operand] = level

    last, length = axes, 1
    step = strides[axes - 1] if axes > outer else 0
    while use_runs and last > outer and step <= 1 and strides[last - 1] == step * length:
        last -= 1
        length *= scratch.lengths[last]
    if length < _SHORTEST_VECTOR_RUN:
        last, length, step = axes, 1, 1
    scratch.runs[operand] = length if step else -length
    list_offsets(scratch, -1 << outer, last, strides, scratch.offsets[operand * size :])


@inlined
def _sort_by_level(scratch: Scratch, inputs: int, operands: int, levels: int) -> None:
    """Group the inputs into rows 0 to levels - 1 of `by_level`, and the outputs into the next as many."""
    starts = scratch.level_starts
    for row in range(2 * levels + 2):
        starts[row] = 0
    for operand in range(operands):
        starts[scratch.levels[operand] + (levels if operand >= inputs else 0) + 2] += 1
    for row in range(2 * levels):
        starts[row + 2] += starts[row + 1]
    for operand in range(operands):
        row = scratch.levels[operand] + (levels if operand >= inputs else 0) + 1
        scratch.by_level[starts[row]] = operand
        starts[row] += 1


@inlined
def _multiply_level(
    tables: Tables, scratch: Scratch, level: int, out: Floats, source: Floats, logarithmic: bool
) -> bool:
    """Write source times this level's inputs. Return False if a zero rules out the whole block."""
    size = out.size
    errors = scratch.blocks[scratch.blocks.size - size :]
    if logarithmic:
        for i in range(size):
            out[i], errors[i] = source[i], 0.0
    for row in range(scratch.level_starts[level], scratch.level_starts[level + 1]):
        operand = scratch.by_level[row]
        used, offsets = np.int64(scratch.used[operand]), scratch.offsets[operand * size :]
        entries = entries_here(tables, scratch, used)
        if logarithmic:
            add_logs(out, errors, entries, offsets, is_in_logs(tables, scratch, used))
        elif scratch.runs[operand] == -size and entries[0] == 0.0:
            return False
        else:
            multiply(out, source, entries, offsets, scratch.runs[operand])
            source = out
    if logarithmic:
        for i in range(size):
            out[i] += errors[i]
    return True


@inlined
def contract_small(
    tables: Tables, scratch: Scratch, axes: int, inputs: int, operands: int, scale: float, maximise: bool
) -> None:
    """Contract weights on a clique so small that finding runs and levels would take longer than the arithmetic."""
    offsets, product = scratch.offsets, scratch.blocks
    for operand in range(operands):
        find_strides(tables, scratch, operand, axes, scratch.strides)
        size, entries = (
            list_offsets(scratch, -1, axes, scratch.strides, offsets),
            entries_here(tables, scratch, operand),
        )
        if not operand:
            fill(product[:size], scale)
        if operand < inputs:
            for i in range(size):
                product[i] *= entries[offsets[i]]
        else:
            marginalise(entries, product[:size], offsets, np.int32(1), maximise, False)


@inlined
def contract_in_blocks(
    tables: Tables,
    scratch: Scratch,
    axes: int,
    inputs: int,
    operands: int,
    scale: float,
    maximise: bool,
    logarithmic: bool,
) -> None:
    """Reduce scale times the product of the inputs into every output. The odometer overwrites the axes' marks."""
    states, starts, blocks = scratch.states, scratch.level_starts, scratch.blocks
    outer, size = _split_axes(scratch, axes, operands)
    levels = outer + 1
    for operand in range(operands):
        _map_operand(tables, scratch, operand, axes, outer, size, not logarithmic)
    _sort_by_level(scratch, inputs, operands, levels)
    nothing = -np.inf if logarithmic else 0.0
    for axis in range(outer):
        states[scratch.axes[axis]] = 0
    # Blocks 0 to outer are partial products, the next `outer` partial sums, and the last is the scale.
    fill(blocks[levels * size : (levels + outer) * size], nothing)
    unit = blocks[(levels + outer) * size : (levels + outer + 1) * size]
    fill(unit, 0.0 if logarithmic else scale)

    moved = 0
    while True:
        carried, carrying, depth = unit, True, outer
        for level in range(levels):
            if starts[level] < starts[level + 1]:
                product = blocks[level * size : (level + 1) * size]
                if level >= moved and not _multiply_level(
                    tables, scratch, level, product, carried, logarithmic
                ):
                    carrying, depth = False, level
                    break
                carried = product

        moved = depth  # The level of the digit that turns next; 0 at the end.
        while moved and states[scratch.axes[moved - 1]] + 1 == scratch.lengths[moved - 1]:
            moved -= 1

        partial = False
        for level in range(outer, -1, -1):
            if starts[levels + level] == starts[levels + level + 1]:
                continue
            if level < outer:
                sums = blocks[(levels + level) * size : (levels + level + 1) * size]
                if carrying:
                    _accumulate(sums, carried, maximise, logarithmic)
                if partial:
                    fill(carried, nothing)
                partial = False
                if level < moved:
                    break
                carried, carrying, partial = sums, True, True
            if carrying:
                for row in range(starts[levels + level], starts[levels + level + 1]):
                    operand = scratch.by_level[row]
                    entries = entries_here(tables, scratch, np.int64(scratch.used[operand]))
                    offsets = scratch.offsets[operand * size :]
                    marginalise(entries, carried, offsets, scratch.runs[operand], maximise, logarithmic)
        if partial:
            fill(carried, nothing)

        if not moved:
            break
        states[scratch.axes[moved - 1]] += 1
        for axis in range(moved, outer):
            states[scratch.axes[axis]] = 0
